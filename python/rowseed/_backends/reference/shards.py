"""The methods of `ShardBackend` that pass over the slice, in plain tensor operations."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rowseed._backends.protocol import Backend
from rowseed._backends.shard_protocol import CUT, FLOOR, IN_TOTAL, KEPT, LEVEL, LOW
from rowseed._core.batch import Batch

from . import stream
from .checksums import Checksums
from .order import KEEP_ALL, LAST_ID, LOWEST_LEVEL, NO_KEY, key_at, level_of, logit_of
from .rows import Chunk, Rows, chunks, live_logits
from .shard_search import Fields, Search, softmax_of


def _keys(batch: Batch, chunk: Chunk) -> Tensor:
    logits = live_logits(batch, chunk)
    keys = key_at(level_of(logits), batch.first_id + torch.arange(logits.shape[-1], device=logits.device))
    return torch.where(keys >= KEEP_ALL, keys, NO_KEY)


def _scores(batch: Batch, rows: Rows) -> Tensor:
    noise = stream.noise(rows.seed, rows.offset, batch.first_id, batch.first_id + rows.logits.shape[-1])
    return stream.height(rows.logits, rows.scale) + noise


def _gaps(keys: Tensor, counted: Tensor, fields: Fields) -> Tensor:
    max_logit, scale = softmax_of(fields)
    return stream.gap(max_logit, torch.where(counted, logit_of(keys), -torch.inf), scale)


def _weights(keys: Tensor, counted: Tensor, fields: Fields) -> Tensor:
    return stream.weight(_gaps(keys, counted, fields))


class Shards(Search, Checksums):
    def __init__(self, whole_rows: Backend, batch: Batch) -> None:
        super().__init__(batch)

    def _passes(self, state: Tensor) -> Iterator[tuple[Chunk, Tensor, Fields]]:
        for chunk in chunks(self.batch.logits):
            yield chunk, _keys(self.batch, chunk), tuple(field[chunk] for field in self.fields(state))

    def first_tokens(self, entries: Tensor) -> None:
        scores, keys = self.by_row(entries.fill_(NO_KEY)).chunk(2, -1)
        count = min(keys.shape[-1], self.batch.logits.shape[-1])
        for chunk in chunks(self.batch.logits):
            first, columns = _keys(self.batch, chunk).topk(count)
            own = _scores(self.batch, Rows(self.batch, chunk)).gather(-1, columns)
            scores[chunk][..., :count], keys[chunk][..., :count] = torch.where(first == NO_KEY, NO_KEY, own), first

    def histogram(self, state: Tensor, shift: int, sums: Tensor) -> None:
        for chunk, keys, fields in self._passes(state):
            own, bins = self.by_row(sums)[chunk], ((keys >> 32) - fields[LOW]) >> shift
            counted = (keys >> 32 >= fields[FLOOR]) & (bins >= 0) & (bins < sums.shape[-1] - 1)
            if sums.dtype == torch.int32:
                own.scatter_add_(-1, bins * counted, counted.int())
            else:
                own.scatter_add_(-1, bins * counted, _weights(keys, counted, fields))
                own[..., -1] = _weights(keys, keys >= fields[IN_TOTAL], fields).sum(-1)

    def break_ties(self, ties: Tensor, place: int, state: Tensor) -> None:
        earlier = self.by_row(ties[:place, :, 0].sum(0))
        for chunk, keys, fields in self._passes(state):
            tied, own = keys >> 32 == fields[LEVEL], fields[KEPT] - earlier[chunk]
            last = (keys * (tied & (tied.long().cumsum(-1) == own))).sum(-1, keepdim=True)
            # A rank that keeps none of its ties comes after another's, so its ids are above 0.
            cut = torch.where(own > 0, last, key_at(fields[LEVEL], 0))
            cut = torch.where(own >= tied.sum(-1, keepdim=True), key_at(fields[LEVEL], LAST_ID), cut)
            fields[CUT].copy_(torch.where(fields[KEPT] > 0, fields[CUT].maximum(cut), fields[CUT]))

    def race(self, state: Tensor | None, entries: Tensor) -> None:
        for chunk in chunks(self.batch.logits):
            rows, keys = Rows(self.batch, chunk), _keys(self.batch, chunk)
            kept = rows.valid & (keys >= (KEEP_ALL if state is None else self.fields(state)[CUT][chunk]))
            by_order = level_of(rows.logits) + torch.where(rows.cold, 0, stream.height(rows.max_logit, rows.scale))
            scores = torch.where(rows.greedy, by_order, _scores(self.batch, rows))
            best, column = torch.where(kept, scores, NO_KEY).max(-1, keepdim=True)
            self.by_row(entries)[chunk] = torch.cat([best, torch.where(kept, keys, NO_KEY).gather(-1, column)], -1)

    def weigh(self, state: Tensor, sums: Tensor) -> None:
        assert self.batch.scored is not None
        for chunk, keys, fields in self._passes(state):
            columns = self.batch.scored[chunk].long() - self.batch.first_id
            here = (columns >= 0) & (columns < keys.shape[-1])
            scored = keys.gather(-1, columns * here)
            rises = ((scored >> 32) - LOWEST_LEVEL) * (here & (scored >= fields[CUT]))
            gaps = _gaps(keys, keys >= fields[CUT], fields)
            total, moment = (term(gaps).sum(-1, keepdim=True) for term in (stream.weight, stream.moment))
            self.by_row(sums)[chunk] = torch.cat([total, rises, moment], -1)[..., : sums.shape[1]]
