"""The steps of "From a row to its token" in docs/stream.md, for a chunk of rows at once."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from rowseed._core import constants
from rowseed._core.batch import FILTERED, NO_TOKEN, RAW, Batch, Column
from rowseed._core.bitmasks import unpack_bits
from rowseed._core.settings import DEFAULTS, JOINT, MIN_P_FIRST, SETTINGS
from rowseed._core.values import FLOAT32_MAX

from . import stream

Chunk = tuple[slice, slice]
MAX_UPLOAD = 1 << 16


def chunk_logits(device: torch.device) -> int:
    """A chunk holds a few dozen int64 values for each logit. A CPU wants it in cache, an accelerator few launches."""
    return 1 << (17 if device.type == "cpu" else 23)


def chunks(logits: Tensor) -> Iterator[Chunk]:
    requests, positions, vocab = logits.shape
    # On XLA, chunks would share one graph and save no memory.
    rows = max(1, requests * positions if logits.device.type == "xla" else chunk_logits(logits.device) // vocab)
    request_step = max(1, rows // positions)
    for b in range(0, requests, request_step):
        for t in range(0, positions, rows):
            yield slice(b, b + request_step), slice(t, t + rows)


def numbers_of(chunk: Chunk, logits: Tensor) -> slice:
    """A chunk is whole requests or a part of one, so its rows' numbers are a range."""
    first = chunk[0].start * logits.shape[1] + chunk[1].start
    return slice(first, first + logits[chunk].shape[:2].numel())


def may_hold(flags: Tensor) -> bool:
    """Whether any may be set. Only a CPU can tell without waiting for the device."""
    return not flags.is_cpu or bool(flags.any())


class Entries:
    """Looks up the settings of some requests."""

    def __init__(self, logits: Tensor, index: Tensor | None, slots: int, requests: slice) -> None:
        self.own = torch.arange(logits.shape[0], device=logits.device)[requests]
        entry = self.own if index is None else index[requests].long()
        self.exists = (entry >= 0) & (entry < slots)
        self.entry = torch.where(self.exists, entry, 0)
        self.rows = logits.shape[0]
        self.table_length = self.rows if index is None else slots

    def read(self, column: Column, dtype: torch.dtype, by_row: bool = False) -> Tensor:
        if not isinstance(column, Tensor):
            if self.own.device.type != "xla":
                return torch.full_like(self.own, column, dtype=dtype)
            # As the table that it stands for, a scalar gives the same graph as a tensor does.
            by_row = by_row or self.table_length > MAX_UPLOAD
            column = stream.uploaded(column, self.rows if by_row else self.table_length, dtype, self.own.device)
        if column.dim() == 0:
            return column.to(dtype).expand(self.own.shape)
        if column.shape[0] == 0:
            return self.own.new_zeros((*self.own.shape, *column.shape[1:]), dtype=dtype)
        return column.to(dtype)[self.own if by_row else self.entry]


def live_logits(batch: Batch, chunk: Chunk) -> Tensor:
    """float32, with -inf for each dead token, and no +inf or -0."""
    logits = batch.logits[chunk].float()
    live = logits > -math.inf
    if batch.allowed is not None:
        live = live & unpack_bits(batch.allowed[chunk])[..., batch.first_id : batch.first_id + logits.shape[-1]]
    return torch.where(live, torch.where(logits == 0, 0, logits.clamp(max=FLOAT32_MAX)), -math.inf)


class Rows:
    """Tensors here are [b, t, V], or broadcast to that. Rows with no token compute harmless values, masked last."""

    def __init__(self, batch: Batch, chunk: Chunk) -> None:
        requests, positions = chunk
        entries = Entries(batch.logits, batch.index, batch.slots, requests)
        self.logits = live_logits(batch, chunk)
        self.live = self.logits > -math.inf
        self.places = torch.arange(self.logits.shape[-1], device=self.logits.device)
        position = torch.arange(batch.logits.shape[1], device=self.logits.device)[positions, None]
        self.settings, self.valid = {}, entries.exists[:, None, None]
        for name, setting in SETTINGS.items():
            value = entries.read(batch.settings[name], setting.dtype, by_row=name == "offset")[:, None, None]
            if setting.low > -math.inf:
                in_range = (value >= setting.low) & (value <= setting.high)
                self.valid, value = self.valid & in_range, torch.where(in_range, value, DEFAULTS[name])
            self.settings[name] = value
        self.seed, self.offset = self.settings["seed"], self.settings["offset"] + position
        self.top_k, self.top_p = self.settings["top_k"], self.settings["top_p"].clamp(max=1)
        self.filter_order, temperature = self.settings["filter_order"], self.settings["temperature"]

        self.has_token = self.valid & self.live.any(-1, keepdim=True)
        self.cold = temperature < constants.GREEDY_BELOW
        self.scale = stream.scale(torch.where(self.cold, 1, temperature))
        self.max_logit = self.logits.amax(-1, keepdim=True).clamp(min=-FLOAT32_MAX)

    @cached_property
    def order(self) -> Tensor:
        """The ids in the stream's order, then those of the dead tokens."""
        return self.logits.sort(dim=-1, descending=True, stable=True).indices

    @cached_property
    def rank(self) -> Tensor:
        """Each token's place in the order, from 0."""
        return torch.empty_like(self.order).scatter(-1, self.order, self.places.expand_as(self.order))

    def first_tokens(self, count: int) -> Tensor:
        return self.order[..., :count]

    def rank_from_one(self, ids: Tensor) -> Tensor:
        return self.rank.gather(-1, ids) + 1

    def weights(self, logits: Tensor, scale: Tensor) -> Tensor:
        return stream.weight(stream.gap(self.max_logit, logits, scale))

    @cached_property
    def greedy(self) -> Tensor:
        return self.cold | (stream.height(self.max_logit, self.scale).abs() == constants.LIMIT)

    @cached_property
    def least_weight(self) -> Tensor:
        """The floor on a kept token's weight: min-p's."""
        least = (self.settings["min_p"] * 2.0**40).long()
        lean: Tensor = stream.right(least, 20)
        return least - lean

    def top_p_threshold(self, total: Tensor) -> Tensor:
        """Top-p keeps the first token, and each one with less weight than this before it."""
        step: Tensor = stream.right(total, 20)
        return step * ((self.top_p * 2.0**20).long() - 1)

    def count_given(self, unseen: Tensor | int) -> Tensor:
        """The length of the kept prefix of the order, if tokens of weight `unseen` follow those here."""
        ordered = self.logits.gather(-1, self.order)
        weights = self.weights(ordered, self.scale)
        by_top_k = (self.top_k <= 0) | (self.places < self.top_k)
        by_min_p = weights >= self.least_weight

        joint = self.filter_order == JOINT
        in_total = (by_top_k | joint) & (by_min_p | (self.filter_order != MIN_P_FIRST))
        threshold = self.top_p_threshold((weights * in_total).sum(-1, keepdim=True) + joint * unseen)
        by_top_p = (self.top_p >= 1) | (self.places == 0) | (weights.cumsum(-1) - weights < threshold)

        count = ((ordered > -math.inf) & by_top_k & by_min_p & by_top_p).sum(-1, keepdim=True)
        return torch.where(self.has_token, torch.where(self.greedy, 1, count), 0)

    @cached_property
    def count(self) -> Tensor:
        return self.count_given(0)

    @cached_property
    def kept(self) -> Tensor:
        return self.rank < self.count

    @cached_property
    def noise(self) -> Tensor:
        return stream.noise(self.seed, self.offset, 0, self.logits.shape[-1])

    @cached_property
    def token(self) -> Tensor:
        vocab = self.logits.shape[-1]
        scores = torch.where(self.kept, stream.height(self.logits, self.scale) + self.noise, -constants.LIMIT)
        winner = torch.where(scores == scores.amax(-1, keepdim=True), self.places, vocab).amin(-1, keepdim=True)
        return torch.where(self.has_token, winner, NO_TOKEN)


class Distribution:
    """The log-probabilities of some rows in one mode."""

    def __init__(self, rows: Rows, mode: int) -> None:
        self.rows = rows
        self.scale = torch.full_like(rows.scale, constants.UNITS_PER_NAT) if mode == RAW else rows.scale
        self.counted = rows.kept if mode == FILTERED else rows.live & rows.has_token
        self.total = (rows.weights(rows.logits, self.scale) * self.counted).sum(-1, keepdim=True).clamp(min=1)

    @cached_property
    def moment(self) -> Tensor:
        gaps = stream.gap(self.rows.max_logit, self.rows.logits, self.scale)
        return (stream.moment(gaps) * self.counted).sum(-1, keepdim=True)

    def logprobs(self, ids: Tensor) -> Tensor:
        values = stream.logprob(self.rows.max_logit, self.rows.logits.gather(-1, ids), self.scale, self.total)
        return torch.where(self.rows.has_token, torch.where(self.counted.gather(-1, ids), values, -math.inf), math.nan)
