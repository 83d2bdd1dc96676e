"""A whole step as one call for each stage, on a float32 copy of the logits: "A whole step" in docs/stream.md.

This is the step of the `torch` and `xla` backends, which the fused ones are tested against. The others come here only
for an edit after a filter, or for an output that their own step lacks. Each call takes the rows whose next stage is
of its kind, and leaves the others as they were, so no request changes another's token.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rowseed import _backends
from rowseed._backends.protocol import Backend
from rowseed._backends.reference.operations import accept_drafts
from rowseed._backends.reference.rows import Entries, chunks, live_logits

from .batch import BLOCK, FILTERED, NO_TOKEN, RAW, SUMMARY_FIELDS, Batch, Column, Outputs, Penalties
from .constants import GREEDY_BELOW
from .requests import (
    BAN_NGRAMS,
    CUT,
    CUT_MIN_P,
    CUT_TOP_K,
    CUT_TOP_P,
    DRY,
    DYNAMIC_TEMPERATURE,
    FIRST_BIAS_TOKEN,
    FIRST_BIAS_VALUE,
    FIRST_END_TOKEN,
    FIRST_STAGE,
    INTEGER_COLUMNS,
    NARROWING_VALUES,
    PENALISE,
    REAL_COLUMNS,
    TEMPERED,
    Need,
    Requests,
)
from .settings import DEFAULTS, PENALTIES, SETTINGS
from .values import FLOAT32_MAX


class Prepared(NamedTuple):
    """Two batches with one position a row: row b * T + t is the step's row (b, t)."""

    given: Batch  # the logits and the mask as they came
    drawn_from: Batch  # the edited logits, under the mask that the stages leave, with the settings of the draw


def step(batch: Batch, requests: Requests, outputs: Outputs, backend: str) -> None:
    """As `Backend.step`, for any order of stages and any outputs."""
    given, drawn_from = prepare(batch, requests, backend)
    if batch.drafts is not None and outputs.tokens is not None and outputs.accepted is not None:
        _run(drawn_from, Outputs(outputs.tokens.view(-1)), backend)
        accept_drafts(batch.drafts.long(), outputs.tokens, outputs.accepted)
    elif outputs.logprobs is None or batch.mode == FILTERED or not requests.served:
        _run(drawn_from, outputs, backend)
    else:
        _run(drawn_from, Outputs(outputs.tokens), backend)
        _score(given if batch.mode == RAW else drawn_from._replace(allowed=given.allowed), outputs, backend)


def prepare(batch: Batch, requests: Requests, backend: str) -> Prepared:
    """Takes each row through the stages before its draw."""
    rows = _Rows(batch, requests, backend)
    given = rows.batch
    if requests.served & (Need.BIAS | Need.PENALTIES | Need.REPEATS):
        rows.add_bias()
    calls = {
        rows.penalise: requests.penalise_at,
        rows.penalise_repeats: requests.repeats_at,
        rows.cut: requests.cut_at,
        rows.narrow: requests.narrow_at,
    }
    for place in range(max(calls.values()).bit_length()):
        stages = rows.integers[:, FIRST_STAGE + place]
        tempered = stages >= TEMPERED
        temperature = torch.where(tempered, rows.batch.settings["temperature"], 1.0)
        for call, places in calls.items():
            if places >> place & 1:
                call(torch.where(tempered, stages - TEMPERED, stages), temperature)
    return Prepared(given, rows.batch)


def processed_logits(batch: Batch, requests: Requests, out: Tensor, backend: str) -> None:
    """Fills float32 [B, V]. A greedy row goes through no filter, since its kept set is one token."""
    given, drawn_from = prepare(batch, requests, backend)
    greedy = torch.as_tensor(drawn_from.settings["temperature"]) < GREEDY_BELOW
    settings = {name: torch.where(greedy, DEFAULTS[name], value) for name, value in drawn_from.settings.items()}
    if (allowed := drawn_from.allowed) is not None:
        allowed = torch.where(greedy[:, None, None], -1 if given.allowed is None else given.allowed, allowed)
    unscaled = drawn_from._replace(logits=drawn_from.logits.float(), settings={**settings}, allowed=allowed)
    _run(unscaled, Outputs(filtered=out), backend)
    dead = out == -torch.inf  # a kept token must not look dead because its quotient overflows
    out.div_(settings["temperature"][:, None]).clamp_(-FLOAT32_MAX, FLOAT32_MAX).masked_fill_(dead, -torch.inf)


def _run(batch: Batch, outputs: Outputs, backend: str) -> None:
    operation = next(name for name in ("margins", *Outputs._fields) if getattr(outputs, name) is not None)
    _backends.choose(backend, batch.logits.device, operation, batch.logits.dtype).run(batch, outputs)


def _score(batch: Batch, outputs: Outputs, backend: str) -> None:
    """Scores the drawn tokens in a mode that leaves the filters out, on other logits than they were drawn from."""
    tokens, logprobs, ranks = outputs.tokens, outputs.logprobs, outputs.ranks
    assert tokens is not None and logprobs is not None and ranks is not None and batch.index is not None
    settings = {**DEFAULTS, "temperature": batch.settings["temperature"], "top_k": 1}
    batch = batch._replace(settings=settings, index=torch.where(tokens < 0, -1, batch.index))
    _run(batch, outputs._replace(tokens=torch.empty_like(tokens)), backend)  # for the top tokens
    scores, summary = logprobs.new_empty(len(tokens), 1, 1), logprobs.new_empty(len(tokens), 1, SUMMARY_FIELDS)
    ids = tokens.clamp(min=0)[:, None]
    _run(batch._replace(scored=ids[:, None]), Outputs(scores=scores, summary=summary), backend)
    logprobs[:] = scores.flatten()
    for chunk in chunks(batch.logits):
        logits, own = live_logits(batch, chunk)[:, 0], ids[chunk[0]]
        drawn = logits.gather(1, own)
        earlier = (logits > drawn) | ((logits == drawn) & (torch.arange(logits.shape[1], device=ids.device) < own))
        ranks[chunk[0]] = torch.where(tokens[chunk[0]] < 0, NO_TOKEN, earlier.sum(1) + 1)


class _Rows:
    """The step's rows, each with its own copy of its slot's columns. `batch` is what the stages so far have left."""

    def __init__(self, batch: Batch, requests: Requests, backend: str) -> None:
        self.requests, self.backend, self.positions = requests, backend, batch.logits.shape[1]
        entries = Entries(batch.logits, batch.index, batch.slots, slice(None))
        self.slot = self._by_position(entries.entry)
        self.integers = self._by_position(entries.read(requests.integers, torch.int64))
        self.reals = self._by_position(entries.read(requests.reals, torch.float32))
        offset = entries.read(batch.settings["offset"], torch.int64, by_row=True)
        has_token = entries.exists
        if requests.prompt_lengths is not None:
            width = 0 if requests.slot_tokens is None else requests.slot_tokens.shape[1]
            prompt_length = entries.read(requests.prompt_lengths, torch.int64)
            has_token = has_token & (offset >= 0) & (offset <= width) & (prompt_length >= 0)
        has_token = self._by_position(has_token) & (self["needs"] & ~requests.served == 0)
        self.prompt, self.output = self._histories(batch, entries, offset)

        settings: dict[str, Column] = {name: self[name] for name in SETTINGS if name != "offset"}
        settings["offset"] = (offset[:, None] + torch.arange(self.positions, device=offset.device)).flatten()
        logits, allowed, scored = (
            None if tensor is None else tensor.flatten(0, 1)[:, None]
            for tensor in (batch.logits, batch.allowed, batch.scored)
        )
        assert logits is not None
        index = torch.where(has_token, torch.arange(len(logits), device=logits.device), -1)
        settings = {name: settings[name] for name in SETTINGS}
        self.batch = Batch(logits, settings, allowed, index, len(logits), mode=batch.mode, scored=scored)

    def __getitem__(self, name: str) -> Tensor:
        if name in REAL_COLUMNS:
            return self.reals[:, REAL_COLUMNS.index(name)]
        return self.integers[:, INTEGER_COLUMNS.index(name)]

    def _by_position(self, by_request: Tensor) -> Tensor:
        return by_request[:, None].expand(-1, self.positions, *by_request.shape[1:]).flatten(0, 1)

    def _histories(self, batch: Batch, entries: Entries, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's prompt and output, padded with -1. A position's output has the tokens of those before it."""
        requests, none = self.requests, offset.new_empty(len(offset), 0)
        if not requests.served & Need.HISTORY:
            return self._by_position(none), self._by_position(none)
        prompt, output = (
            none if ids is None else ids.long() for ids in (requests.prompt_tokens, requests.output_tokens)
        )
        if requests.slot_tokens is not None and requests.prompt_lengths is not None:
            places = torch.arange(requests.slot_tokens.shape[1], device=offset.device)
            tokens = entries.read(requests.slot_tokens, torch.int64).masked_fill(places >= offset[:, None], -1)
            in_prompt = places < entries.read(requests.prompt_lengths, torch.int64)[:, None]
            prompt, output = tokens.masked_fill(~in_prompt, -1), tokens.masked_fill(in_prompt, -1)
        output = self._by_position(output)
        if (later := batch.drafts if batch.scored is None else batch.scored[:, :-1, 0]) is not None:
            places = torch.arange(self.positions, device=offset.device)
            seen = torch.where(places[:-1] < places[:, None], later.long()[:, None], -1)
            output = torch.cat([output, seen.flatten(0, 1)], 1)
        return self._by_position(prompt), output

    def _backend(self, operation: str) -> Backend:
        return _backends.choose(self.backend, self.batch.logits.device, operation, self.batch.logits.dtype)

    def add_bias(self) -> None:
        """Makes the copy that the later edits change. An end token's -inf is listed last, so it counts."""
        source = self.batch.logits[:, 0]
        ends = self.integers[:, FIRST_END_TOKEN:FIRST_BIAS_TOKEN]
        too_soon = (self.output >= 0).sum(1, keepdim=True) < self["min_tokens"][:, None]
        ends = torch.where(too_soon & (ends < source.shape[1]), ends, -1)
        ids = torch.cat([self.integers[:, FIRST_BIAS_TOKEN:], ends], 1)
        values = torch.cat([self.reals[:, FIRST_BIAS_VALUE:], self.reals.new_full(ends.shape, -torch.inf)], 1)
        copy, none = source.new_empty(source.shape, dtype=torch.float32), ids[:, :0]
        off = {name: setting.default for name, setting in PENALTIES.items()}
        self._backend("penalties").apply_penalties(
            Penalties(copy, off, source, none, none, ids, values, None, len(ids))
        )
        self.batch = self.batch._replace(logits=copy[:, None])

    def penalise(self, stage: Tensor, temperature: Tensor) -> None:
        on, window = stage == PENALISE, self["penalty_last_n"][:, None]
        # All of a window counts as output.
        history = torch.cat([self.prompt, self.output], 1)
        counts = (history >= 0).long().cumsum(1)
        in_window = (window < 0) | (counts > counts[:, -1:] - window)
        in_output = torch.arange(history.shape[1], device=history.device) >= self.prompt.shape[1]
        output = torch.where(torch.where(window == 0, in_output, in_window), history, -1)
        prompt = torch.where(window == 0, self.prompt, -1)
        settings: dict[str, Column] = {
            "repetition": torch.where(on, self["repetition_penalty"], 1),
            "frequency": torch.where(on, self["frequency_penalty"] * _factor(temperature), 0),
            "presence": torch.where(on, self["presence_penalty"] * _factor(temperature), 0),
        }
        call = Penalties(self.batch.logits[:, 0], settings, None, prompt, output, None, None, None, len(on))
        self._backend("penalties").apply_penalties(call)

    def penalise_repeats(self, stage: Tensor, temperature: Tensor) -> None:
        """The ban on n-grams is an infinite penalty for continuing a repeat of n - 1 tokens."""
        history, dry = torch.cat([self.prompt, self.output], 1), stage == DRY
        if not history.numel():
            return
        multiplier = torch.where(stage == BAN_NGRAMS, torch.inf, 0)
        values = (
            torch.where(dry, self["dry_multiplier"] * _factor(temperature), multiplier),
            torch.where(dry, self["dry_base"], 1),
            torch.where(dry, self["dry_allowed_length"], self["no_repeat_ngram_size"] - 1).float(),
            torch.where(dry, self["dry_penalty_last_n"], -1).float(),
        )
        words = torch.arange(self.requests.breakers.shape[1], device=dry.device)
        unset = words >= torch.where(dry, self["breaker_words"], 0)[:, None]
        breakers = self.requests.breakers[self.slot].masked_fill_(unset, 0)
        rows = torch.arange(len(dry), device=dry.device)
        self._backend("repeats").penalise_repeats(
            self.batch.logits[:, 0], history, torch.stack(values, 1), breakers, rows
        )

    def cut(self, stage: Tensor, temperature: Tensor) -> None:
        part = self._part((stage >= CUT) & (stage < PENALISE), temperature)
        for name, bit in ("top_k", CUT_TOP_K), ("top_p", CUT_TOP_P), ("min_p", CUT_MIN_P):
            part.settings[name] = torch.where(stage & bit != 0, self[f"cut_{name}"], DEFAULTS[name])
        part.settings["filter_order"] = self["cut_filter_order"]
        mask = self._new_mask()
        self._backend("mask").run(part, Outputs(mask=mask))
        self._keep(part, mask)

    def narrow(self, stage: Tensor, temperature: Tensor) -> None:
        on = (stage >= 0) & (stage < CUT)
        values = self.reals.new_zeros(len(stage), 2)
        for kind, names in NARROWING_VALUES.items():
            values = torch.where(stage[:, None] == kind, torch.stack([self[names[0]], self[names[-1]]], 1), values)
        part, mask, dynamic = self._part(on, temperature), self._new_mask(), self.reals.new_empty(len(stage))
        stages = torch.cat([torch.where(on, stage, -1).float()[:, None], values], 1)
        self._backend("narrow").narrow(part, stages, mask, dynamic)
        self._keep(part, mask)
        temperature = torch.where(stage == DYNAMIC_TEMPERATURE, dynamic, self.batch.settings["temperature"])
        self.batch = self.batch._replace(settings={**self.batch.settings, "temperature": temperature})

    def _part(self, on: Tensor, temperature: Tensor) -> Batch:
        """A row that takes no part gets no entry, so the kernels pass over it."""
        batch = self.batch
        assert batch.index is not None
        settings = {**DEFAULTS, "seed": self["seed"], "offset": batch.settings["offset"], "temperature": temperature}
        return batch._replace(settings=settings, index=torch.where(on, batch.index, -1), scored=None)

    def _new_mask(self) -> Tensor:
        rows, _, vocab = self.batch.logits.shape
        return self.integers.new_empty((rows, (vocab + BLOCK - 1) // BLOCK), dtype=torch.int32)

    def _keep(self, part: Batch, mask: Tensor) -> None:
        assert part.index is not None
        mask = torch.where(part.index[:, None] < 0, -1, mask)[:, None]
        self.batch = self.batch._replace(allowed=mask if part.allowed is None else mask & part.allowed)


def _factor(temperature: Tensor) -> Tensor:
    """The logits are never divided by the temperature. So what is subtracted after it is multiplied by it."""
    return torch.where(temperature >= GREEDY_BELOW, temperature.clamp(max=2.0**24), 1)
