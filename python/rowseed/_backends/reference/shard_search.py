"""The methods of `ShardBackend` that read no logit, in plain tensor operations. Values by row are [B, T, 1]."""

import math

import torch
from torch import Tensor

from rowseed._backends.shard_protocol import (
    CANDIDATES,
    CUT,
    FIRST,
    FLOOR,
    IN_TOTAL,
    KEPT,
    LEVEL,
    LOW,
    SCALE,
    TIES,
    TOP_K,
    TOP_P,
    WANTED,
)
from rowseed._core import constants
from rowseed._core.batch import FILTERED, MAX_VOCAB, RAW, Batch, Outputs
from rowseed._core.settings import JOINT, MIN_P_FIRST

from . import stream
from .order import KEEP_ALL, KEEP_NONE, LAST_ID, LOWEST_LEVEL, NO_KEY, id_of, key_at, level_of, logit_at, logit_of
from .rows import Rows

Fields = tuple[Tensor, ...]  # views of a state's


def softmax_of(fields: Fields) -> tuple[Tensor, Tensor]:
    return logit_of(fields[FIRST]), fields[SCALE].int().view(torch.float32)


def _weight_at(fields: Fields, levels: Tensor) -> Tensor:
    max_logit, scale = softmax_of(fields)
    return stream.weight(stream.gap(max_logit, logit_at(levels), scale))  # type: ignore[no-any-return]


def _weight_cut(fields: Fields, least: Tensor) -> Tensor:
    """The cut that keeps the tokens of at least this weight, which is at most 2^40."""
    low, high = torch.full_like(fields[FIRST], KEEP_ALL >> 32), fields[FIRST] >> 32
    for _ in range(32):
        middle = (low + high) >> 1
        heavy = _weight_at(fields, middle) >= least
        low, high = torch.where(heavy, low, middle + 1), torch.where(heavy, middle, high)
    return key_at(high, LAST_ID)


def _begin(fields: Fields, rows: Rows, vocab: int, search: int, dropped_ties: Tensor | int = 0) -> None:
    filtered = (fields[CUT] != KEEP_NONE) & (fields[CUT] != fields[FIRST])
    fields[LOW].fill_(LOWEST_LEVEL)
    if search == TOP_K:
        fields[FLOOR].copy_(torch.where(filtered & (rows.top_k > 0), KEEP_ALL, KEEP_NONE) >> 32)
    elif search == TOP_P:
        # The histograms take top-k's last level whole, so the ties that it drops come off the total.
        by_floor = torch.where(rows.filter_order == MIN_P_FIRST, fields[CUT], KEEP_ALL)
        binds = (rows.filter_order != JOINT) & (fields[LEVEL] << 32 >= by_floor)
        in_total = torch.where(binds, fields[LEVEL] << 32, by_floor)
        fields[WANTED].copy_(binds * dropped_ties * _weight_at(fields, fields[LEVEL]))
        fields[IN_TOTAL].copy_(torch.where(filtered & (rows.top_p < 1), in_total, KEEP_NONE))
        # The total is at least 2^40, so top-p drops more than all tokens lighter than this weigh. They need no bins.
        light = (((1 << 20) - (rows.top_p * 2.0**20).long()) << 20) // vocab
        fields[FLOOR].copy_(fields[IN_TOTAL].maximum(_weight_cut(fields, light)) >> 32)
    elif search == TIES:
        fields[FLOOR].copy_(torch.where(fields[KEPT] > 0, fields[LEVEL], KEEP_NONE >> 32))
        fields[LOW].copy_(fields[LEVEL])


class Search:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def by_row(self, values: Tensor) -> Tensor:
        return values.view(*self.batch.logits.shape[:2], -1)

    def fields(self, state: Tensor) -> Fields:
        return tuple(self.by_row(state).split(1, -1))

    def _entries(self, gathered: Tensor) -> tuple[Tensor, Tensor]:
        """All ranks' scores and keys, side by side in the order of the keys."""
        scores, keys = (self.by_row(half.transpose(0, 1).flatten(1).contiguous()) for half in gathered.chunk(2, -1))
        keys, order = keys.sort(descending=True)
        return scores.gather(-1, order), keys

    def _rows(self, keys: Tensor) -> Rows:
        """The call's settings, on rows that hold only the tokens with these keys."""
        return Rows(self.batch._replace(logits=logit_of(keys), allowed=None), (slice(None), slice(None)))

    def open_rows(
        self, entries: Tensor, totals: Tensor | None, promise: int, vocab: int, then: int, state: Tensor
    ) -> None:
        keys, fields = self._entries(entries)[1], self.fields(state)
        rows, mode = self._rows(keys), self.batch.mode
        if promise:
            rows.has_token &= rows.greedy | ((rows.top_k >= 1) & (rows.top_k <= promise))
        state.zero_()
        fields[FIRST].copy_(torch.where(rows.has_token, keys[..., :1], KEEP_ALL))
        scale = torch.full_like(rows.scale, constants.UNITS_PER_NAT) if mode == RAW else rows.scale
        fields[SCALE].copy_(level_of(scale))  # a positive float's level is its bits
        fields[IN_TOTAL].fill_(KEEP_NONE)
        fields[LEVEL].fill_(KEEP_ALL >> 32)
        if mode != FILTERED:
            cut = torch.full_like(fields[CUT], KEEP_ALL)
        elif then == CANDIDATES:
            seen = rows.weights(rows.logits, rows.scale).sum(-1, keepdim=True)
            count = rows.count_given(0 if totals is None else self.by_row(totals) - seen)
            cut = keys.gather(-1, (count - 1).clamp(min=0))
        else:
            cut = torch.where(rows.greedy, fields[FIRST], _weight_cut(fields, rows.least_weight))
        fields[CUT].copy_(torch.where(rows.has_token, cut, KEEP_NONE))
        _begin(fields, rows, vocab, then)

    def descend(self, sums: Tensor, shift: int, vocab: int, search: int, then: int, state: Tensor) -> None:
        fields = self.fields(state)
        rows, (bins, total) = self._rows(fields[FIRST]), self.by_row(sums.long()).tensor_split([-1], -1)
        binned, wanted = bins.sum(-1, keepdim=True), fields[WANTED]
        if bins.shape[-1] << shift == 1 << 32:  # the first digit
            by_top_p = rows.top_p_threshold(total - wanted).clamp(min=1)
            wanted = rows.top_k.minimum(binned) if search == TOP_K else by_top_p
        above = binned - bins.cumsum(-1)
        digit = (above[..., :-1] >= wanted).sum(-1, keepdim=True)
        fields[WANTED].copy_(wanted - above.gather(-1, digit))
        fields[LOW].add_(digit << shift)
        fields[IN_TOTAL].fill_(KEEP_NONE)
        if then == search:
            return
        on = fields[FLOOR] < KEEP_NONE >> 32
        # A negative logit's unused bits are ones in its level.
        level = torch.where(on, fields[LOW] + (fields[LOW] < 0) * ((1 << shift) - 1), fields[FIRST] >> 32)
        each = _weight_at(fields, level) if search == TOP_P else 1
        kept = (fields[WANTED] + each - 1) // each
        tighter = (level > fields[LEVEL]) | ((level == fields[LEVEL]) & ((kept < fields[KEPT]) | (fields[KEPT] == 0)))
        for field, value in (LEVEL, level), (KEPT, kept):
            fields[field].copy_(torch.where(on & tighter, value, fields[field]))
        _begin(fields, rows, vocab, then, on * (bins.gather(-1, digit) - kept))

    def pick(self, entries: Tensor, state: Tensor | None, tokens: Tensor) -> None:
        scores, keys = self._entries(entries)
        kept = keys >= (KEEP_ALL if state is None else self.fields(state)[CUT])
        best = kept & (scores == torch.where(kept, scores, NO_KEY).amax(-1, keepdim=True))
        tokens.copy_(id_of(torch.where(best, keys & LAST_ID, 0).amax(-1)).flatten())

    def score(self, state: Tensor, sums: Tensor, vocab: int, outputs: Outputs) -> None:
        assert self.batch.scored is not None and outputs.scores is not None and outputs.summary is not None
        fields, tokens = self.fields(state), self.batch.scored.long()
        (max_logit, scale), cut = softmax_of(fields), fields[CUT]
        total, rises, moment = self.by_row(sums).tensor_split([1, 1 + tokens.shape[-1]], -1)
        moment = moment.sum(-1, keepdim=True)  # 0 if it has no column
        total, has_token = total.clamp(min=1), cut != KEEP_NONE
        logits = torch.where(rises > 0, logit_at(rises + LOWEST_LEVEL), max_logit)
        values = torch.where(rises > 0, stream.logprob(max_logit, logits, scale, total), -math.inf)
        outputs.scores.copy_(torch.where(tokens < 0, 0, torch.where(has_token & (tokens < vocab), values, math.nan)))
        softmax = (torch.where(has_token, value, 0) for value in (max_logit, scale))
        cut_id = (LAST_ID - (cut & LAST_ID)).clamp(max=MAX_VOCAB)
        mean_gap = stream.mean_gap(total, moment).float()
        outputs.summary.copy_(torch.cat([*softmax, total.float(), logit_of(cut), cut_id.float(), mean_gap], -1))
        if outputs.entropy is not None:
            outputs.entropy.copy_(torch.where(has_token, stream.entropy(total, moment), math.nan)[..., 0])
