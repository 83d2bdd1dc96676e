"""What a backend does for one slice of the vocabulary, and the choice of that backend.

Between two collectives a rank makes at most three launches, and one more to check the first. So all that a row's search
has learnt stays on the device, in its state, and a kernel takes it from one step to the next. distributed/_sharded.py
has the steps' order.
"""

import importlib
from typing import Protocol

import torch
from torch import Tensor

from rowseed._core.batch import Batch, Outputs
from rowseed._core.settings import SETTINGS

from . import choose, resolve

MAX_FIRST_TOKENS = 128  # from one rank
MAX_CANDIDATES = 1024  # from all ranks; past this, histograms move far fewer bytes
MAX_BINS = 256
# The odd numbers that a row's checksum multiplies its arguments by.
_POWERS = [pow(0x9E3779B97F4A7C15, power, 1 << 63) for power in range(1, len(SETTINGS) + 3)]
*SETTING_FACTORS, MASK_FACTOR, SCORED_FACTOR = _POWERS

# What a row's state is made ready for. TOP_K and TOP_P search for the level where that filter ends, one digit at a
# time, and TIES counts the tokens at the higher of the two. CANDIDATES needs no more collectives.
NOTHING, TOP_K, TOP_P, TIES, CANDIDATES = range(5)

# The int64 fields of a row's state. Keys, levels and cuts are those of reference/order.py.
STATE_FIELDS = 9
(
    FIRST,  # the key of the whole row's first token, or KEEP_ALL if the row has no token
    SCALE,  # the bits of the mode's float32 scale
    CUT,  # of the filters that are settled, on this rank. It is FIRST in a greedy row, and KEEP_NONE with no token.
    IN_TOTAL,  # the cut of the tokens whose weight the next histogram adds up
    FLOOR,  # the lowest level that it puts in a bin. That of KEEP_NONE stands for a row with nothing to search for.
    LOW,  # the level where its bin 0 starts
    WANTED,  # the count or weight left to find. Before top-p's first digit: the weight of the ties that top-k drops.
    LEVEL,  # the searches so far keep each token above this level,
    KEPT,  # and the first this many at it, over all ranks; 0 if none has ended
) = range(STATE_FIELDS)


class ShardBackend(Protocol):
    """For one call. Its batch holds the columns from `first_id` on, is not empty, and has R = B * T rows.

    Tensors are contiguous and int64, unless a method says otherwise. `state` is [R, STATE_FIELDS]. `entries` are
    [R, 2 * n], or [ranks, R, 2 * n] once gathered: n scores and then n keys, with NO_KEY in both for no token.
    A method fills or updates its last tensor, in one launch that never waits for the device. The first method that is
    called also scans the slice: `first_tokens`, or `race` with no state.
    """

    def first_tokens(self, entries: Tensor) -> object:
        """The first n live tokens, in order. A score is height plus noise. Bad settings may count as no token."""

    def seal(self, entries: Tensor, start: int, for_largest: bool, message: Tensor) -> object:
        """The first collective's message, [R, 2 * n + 1]: the entries, and then a checksum of the row's arguments.

        The checksum is that of reference/checksums.py from `start` on, or 0 for a row with no entry. For a collective
        that takes the largest, a row is its checksum, its one key, and the checksum's complement: the largest checksum
        is also the least only where all are equal.
        """

    def unseal(self, messages: Tensor, for_largest: bool, entries: Tensor) -> object:
        """The gathered entries, all NO_KEY in a row whose checksums differ. The host never learns which those are."""

    def open_rows(
        self, entries: Tensor, totals: Tensor | None, promise: int, vocab: int, then: int, state: Tensor
    ) -> object:
        """Starts each row's state from gathered entries that hold its first token, and makes it ready for `then`.

        With a `promise`, a row that is not greedy has no token unless its top-k is from 1 to that. Only the filtered
        mode has filters. For CANDIDATES the entries hold all that top-k keeps, and `totals` is the summed histogram
        of TOP_P's state, if any row can be in the joint order.
        """

    def histogram(self, state: Tensor, shift: int, sums: Tensor) -> object:
        """Adds each token from FLOOR up to bin `(level - LOW) >> shift`, if there is one. `sums` comes zeroed.

        It is [R, bins + 1]: int32 for counts, or int64 for weights, with the weight within IN_TOTAL last. Counts may
        leave out tokens below a level that `top_k` of the slice's tokens reach.
        """

    def descend(self, sums: Tensor, shift: int, vocab: int, search: int, then: int, state: Tensor) -> object:
        """Takes a digit of the search's level from all ranks' histogram. If `then` is not `search`, it was the last."""

    def break_ties(self, ties: Tensor, place: int, state: Tensor) -> object:
        """Makes LEVEL and KEPT part of CUT. `ties` is the gathered histograms of TIES, with this rank's at `place`."""

    def race(self, state: Tensor | None, entries: Tensor) -> object:
        """The winner among the tokens within CUT, with its height plus its noise.

        If the slice on its own is a greedy row, the winner is the first token, and its score is its level, plus its
        height unless the temperature is cold. So the best score of all slices belongs to the token of the whole row,
        greedy or not.
        """

    def pick(self, entries: Tensor, state: Tensor | None, tokens: Tensor) -> object:
        """The id of the gathered entry with the best score, and then the lowest id. With a state, within CUT."""

    def weigh(self, state: Tensor, sums: Tensor) -> object:
        """Fills a zeroed [R, 1 + n] with the weight within CUT; then, for each scored token that is here and within
        CUT, how far its level is above LOWEST_LEVEL. So one sum over the ranks brings both Z and the scored logits.
        One more column, if it is there, gets the moment within CUT."""

    def score(self, state: Tensor, sums: Tensor, vocab: int, outputs: Outputs) -> object:
        """Fills `scores`, `summary` and any `entropy` from that sum."""


def choose_for_shard(name: str, batch: Batch) -> ShardBackend:
    device: torch.device = batch.logits.device
    whole_rows, resolved = choose(name, device, "shards"), resolve(name, device, "shards")
    module = "reference.shards" if resolved == "torch" else "cpu.shards" if "cpu" in resolved else "triton.shards"
    backend: ShardBackend = importlib.import_module(f"{__package__}.{module}").Shards(whole_rows, batch)
    return backend
