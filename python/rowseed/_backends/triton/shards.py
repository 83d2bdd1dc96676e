"""The methods of `ShardBackend` as launches of kernels/shard*.py."""

import torch
from torch import Tensor

from rowseed._core.batch import BLOCK, Batch, Outputs
from rowseed.kernels import shard, shard_checksums, shard_search
from rowseed.kernels.arguments import address_of, addresses_of, table_of
from rowseed.kernels.scan import scan

from .launches import UNKNOWN, Rows, TritonBackend


class Shards:
    def __init__(self, whole_rows: TritonBackend, batch: Batch) -> None:
        self.rows, self.batch = Rows(whole_rows, batch, batch.first_id % BLOCK), batch

    def _step(self, kernel: object, *values: object) -> None:
        """A program for each row, which reads no logit, and so is compiled only once."""
        self.rows.launch(kernel, self.rows.count, self.rows.plan.row_warps, values)

    def first_tokens(self, entries: Tensor) -> None:
        self.rows.by_tile(scan, UNKNOWN)
        self.rows.by_row(shard.shard_first_tokens, entries.shape[1] // 2, entries)

    def seal(self, entries: Tensor, start: int, for_largest: bool, message: Tensor) -> None:
        lists = table_of(self.batch.allowed), table_of(self.batch.scored)
        values = entries, entries.shape[1], start, int(for_largest), message
        self._step(shard_checksums.shard_seal, self.rows.call, *lists, *values)

    def unseal(self, messages: Tensor, for_largest: bool, entries: Tensor) -> None:
        self._step(shard_checksums.shard_unseal, messages, len(messages), entries.shape[2], int(for_largest), entries)

    def open_rows(
        self, entries: Tensor, totals: Tensor | None, promise: int, vocab: int, then: int, state: Tensor
    ) -> None:
        gathered = entries, entries.shape[0], entries.shape[2] // 2
        values = address_of(totals), self.batch.mode, promise, vocab, then
        self._step(shard_search.shard_open_rows, self.rows.call, *gathered, *values, state)

    def histogram(self, state: Tensor, shift: int, sums: Tensor) -> None:
        by_weight = int(sums.dtype == torch.int64)
        self.rows.by_tile(shard.shard_histogram, state, shift, by_weight, sums.shape[1] - 1, sums.data_ptr())

    def descend(self, sums: Tensor, shift: int, vocab: int, search: int, then: int, state: Tensor) -> None:
        self._step(shard_search.shard_descend, self.rows.call, table_of(sums), shift, vocab, search, then, state)

    def break_ties(self, ties: Tensor, place: int, state: Tensor) -> None:
        self.rows.by_row(shard.shard_break_ties, ties, place, state)

    def race(self, state: Tensor | None, entries: Tensor) -> None:
        if state is None:
            self.rows.by_tile(scan, UNKNOWN)
        self.rows.by_row(shard.shard_race, address_of(state), entries)

    def pick(self, entries: Tensor, state: Tensor | None, tokens: Tensor) -> None:
        self._step(shard_search.shard_pick, entries, len(entries), entries.shape[2] // 2, address_of(state), tokens)

    def weigh(self, state: Tensor, sums: Tensor) -> None:
        scored = table_of(self.batch.scored)
        self.rows.by_tile(shard.shard_weigh, scored, state, sums.shape[1] - 1 - scored.length, sums)

    def score(self, state: Tensor, sums: Tensor, vocab: int, outputs: Outputs) -> None:
        scored = table_of(self.batch.scored)
        self._step(shard_search.shard_score, self.rows.call, scored, state, sums, vocab, addresses_of(outputs))
