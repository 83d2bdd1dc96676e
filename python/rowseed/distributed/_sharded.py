"""A sharded call behind the operator layer: the collectives, between one backend's kernels for this rank's columns.

With a small top-k, each rank sends its first k tokens, and the kept set is among them. Otherwise a radix select over
the ranks' histograms finds the last kept logit, one digit a collective.
"""

from typing import Any

import torch
from torch import Tensor

from rowseed._backends.shard_protocol import CANDIDATES, NOTHING, STATE_FIELDS, TIES, TOP_K, TOP_P, choose_for_shard
from rowseed._core.batch import FILTERED, Batch, Outputs

from ._route import Route
from ._shard import VocabShard

# The widths of a level's digits. They cover the leading bits of a float32 that the dtype can set.
DIGITS = {torch.bfloat16: (6, 5, 5), torch.float16: (5, 5, 5, 4), torch.float32: (8, 8, 8, 8)}


class Sharded:
    def __init__(self, batch: Batch, shard: VocabShard, max_top_k: Any) -> None:
        self.shard, self.route = shard, Route(batch, shard, max_top_k)

    def run(self, batch: Batch, outputs: Outputs, backend: str) -> None:
        if outputs.tokens is not None:
            _Steps(batch._replace(mode=FILTERED), self.shard, self.route, backend).draw(outputs.tokens)
        else:
            _Steps(batch, self.shard, self.route, backend).score(outputs)


class _Steps:
    def __init__(self, batch: Batch, shard: VocabShard, route: Route, backend: str) -> None:
        self.logits, self.filtered, self.shard, self.route = batch.logits, batch.mode == FILTERED, shard, route
        self.rows = batch.logits.shape[0] * batch.logits.shape[1]
        self.local, self.state = choose_for_shard(backend, batch), self.empty(STATE_FIELDS)
        self.mode_and_promise = (batch.mode + 3 * (route.promise or 0)) % (1 << 63)

    def draw(self, tokens: Tensor) -> None:
        if self.route.candidates:
            self.local.pick(self.cut_among_candidates(), self.state, tokens)
            return
        if self.route.filters:
            self.cut_by_histograms()
        self.local.race(self.state if self.route.filters else None, own := self.empty(2))
        winners = self.shard._gather(own) if self.route.filters else self.agreed(own)
        self.local.pick(winners, None, tokens)

    def score(self, outputs: Outputs) -> None:
        assert outputs.scores is not None
        if self.filtered and self.route.candidates:
            self.cut_among_candidates()
        else:
            self.cut_by_histograms()
        self.local.weigh(
            self.state, sums := self.empty(1 + outputs.scores.shape[2] + (outputs.entropy is not None)).zero_()
        )
        self.local.score(self.state, self.shard._reduce(sums), self.shard.vocab_size, outputs)

    def cut_among_candidates(self) -> Tensor:
        candidates, totals = self.agreed(self.first_tokens(self.route.candidates)), None
        if self.route.joint:
            self.open_rows(candidates, TOP_P)
            totals = self.shard._reduce(self.histogram(0, 0, TOP_P))
        self.open_rows(candidates, CANDIDATES, totals)
        return candidates

    def cut_by_histograms(self) -> None:
        searches = [
            search for search, on in ((TOP_K, self.route.top_k), (TOP_P, self.route.top_p)) if on and self.filtered
        ]
        first = self.agreed(self.first_tokens(1), for_largest=True)
        self.open_rows(first, searches[0] if searches else NOTHING)
        digits = DIGITS[self.logits.dtype]
        for search, after in zip(searches, [*searches[1:], TIES], strict=False):
            for number, bits in enumerate(digits, 1):
                shift, then = 32 - sum(digits[:number]), search if number < len(digits) else after
                sums = self.shard._reduce(self.histogram(1 << bits, shift, search))
                self.local.descend(sums, shift, self.shard.vocab_size, search, then, self.state)
        if searches:
            self.local.break_ties(self.shard._gather(self.histogram(1, 0, TIES)), self.shard._place, self.state)

    def agreed(self, own: Tensor, for_largest: bool = False) -> Tensor:
        """The first collective: all ranks' entries, or the largest key. A row that the ranks differ on has none."""
        self.local.seal(own, self.mode_and_promise, for_largest, message := self.empty(own.shape[1] + 1))
        messages = self.shard._reduce(message, largest=True)[None] if for_largest else self.shard._gather(message)
        self.local.unseal(messages, for_largest, entries := own.new_empty((len(messages), *own.shape)))
        return entries

    def empty(self, width: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.logits.new_empty((self.rows, width), dtype=dtype)

    def first_tokens(self, count: int) -> Tensor:
        self.local.first_tokens(entries := self.empty(2 * count))
        return entries

    def open_rows(self, entries: Tensor, then: int, totals: Tensor | None = None) -> None:
        self.local.open_rows(entries, totals, self.route.promise or 0, self.shard.vocab_size, then, self.state)

    def histogram(self, bins: int, shift: int, search: int) -> Tensor:
        sums = self.empty(bins + 1, torch.int64 if search == TOP_P else torch.int32).zero_()
        self.local.histogram(self.state, shift, sums)
        return sums
