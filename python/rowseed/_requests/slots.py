"""The slots of a batch: tables on a device, with a row of named columns for each request.

The kernels read a row as it stands, and do what it says. The tables are only ever written in place, so a captured
CUDA graph serves whichever request a slot holds at a replay. The host keeps only what kinds of work the slots have.
"""

import collections
import functools
import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowseed._core.batch import BLOCK
from rowseed._core.requests import (
    BAN_NGRAMS,
    CUT,
    DRY,
    FIRST_BIAS_TOKEN,
    FIRST_BIAS_VALUE,
    FIRST_END_TOKEN,
    FIRST_STAGE,
    INTEGER_COLUMNS,
    PENALISE,
    REAL_COLUMNS,
    TEMPERED,
    Need,
    Requests,
)
from rowseed._core.settings import DEFAULTS, MIN_P_FIRST, SETTINGS

from .history import NO_HISTORY, History
from .samplers import ON_HISTORY, SAMPLERS, SWITCHES, Fields, Kind, order_of

_CUTS = {name: sampler.stage for name, sampler in SAMPLERS.items() if sampler.kind is Kind.CUT}
_LONGEST_WINDOW = 1 << 24  # a longer one is as good as none, and this one is exact in float32
# Room for any id of the largest vocabularies in use, which have 2^18 tokens and a few hundred special ones.
_LEAST_BREAKER_WORDS = (1 << 13) + 128


class Work(NamedTuple):
    """What a step has to do for one request, or for several. The fields are those of `Requests`."""

    needs: int = 0
    penalise_at: int = 0
    repeats_at: int = 0
    cut_at: int = 0
    narrow_at: int = 0


class Plan(NamedTuple):
    stages: list[int]
    columns: dict[str, Any]
    work: Work


def plan_of(params: Fields) -> Plan:
    """What a request's slot holds: the stages that come before the draw, and a value for each column.

    Top-k, top-p and min-p are left to the draw if they come last. Neighbours among them share one stage, since a
    `filter_order` gives just what they would give one after another.
    """
    if params.min_tokens and not params.end_tokens:
        raise ValueError("min_tokens needs end_tokens: the ids that it holds back")
    order = order_of(params)
    stages, drawn_with, tempered = list[int](), list[str](), 0
    columns = {**vars(params), **{name: SETTINGS[name].check(name, vars(params)[name]) for name in ("seed", *_CUTS)}}
    filter_order = SETTINGS["filter_order"].check("filter_order", params.filter_order)
    for name in order:
        # A greedy row keeps only its first token, which has to be settled before the logits change.
        settles = tempered and name in ON_HISTORY
        if settles or (drawn_with and (name not in _CUTS or (name == "top_k" and "top_p" in drawn_with))):
            stages.append(CUT + sum(_CUTS[each] for each in drawn_with) + tempered)
            drawn_with = []
        if name == "temperature":
            tempered = TEMPERED
        if name in _CUTS:
            if name == "top_p" and "min_p" in drawn_with:
                filter_order = MIN_P_FIRST
            drawn_with.append(name)
        elif name != "temperature" or params.dynatemp_range:
            stages.append(SAMPLERS[name].stage + tempered)

    for name in _CUTS:
        columns[f"cut_{name}"] = columns[name]
        if name in order and name not in drawn_with:
            columns[name] = DEFAULTS[name]
    edit_count = next((place for place, stage in enumerate(stages) if not PENALISE <= stage < TEMPERED), len(stages))
    work = _work(params, stages, edit_count)
    columns.update(
        filter_order=filter_order,
        cut_filter_order=filter_order,
        needs=work.needs,
        stage_count=len(stages),
        edit_count=edit_count,
        bias_count=len(params.logit_bias),
        end_count=len(params.end_tokens) if params.min_tokens else 0,
        penalty_last_n=_window(params.penalty_last_n or 0),
        dry_penalty_last_n=_window(params.dry_penalty_last_n),
        breaker_words=params.dry_breakers[-1] // BLOCK + 1 if params.dry_breakers and "dry" in order else 0,
    )
    return Plan(stages, columns, work)


def _work(params: Fields, stages: list[int], edit_count: int) -> Work:
    def places(first: int, last: int) -> int:
        return sum(1 << place for place, stage in enumerate(stages) if first <= stage % TEMPERED <= last)

    penalise_at, repeats_at = places(PENALISE, PENALISE), places(DRY, BAN_NGRAMS)
    needed = {
        Need.BIAS: params.logit_bias or params.min_tokens,
        Need.PENALTIES: penalise_at,
        Need.REPEATS: repeats_at,
        Need.FILTERS: edit_count < len(stages),
        Need.LATE_EDITS: (penalise_at | repeats_at) >> edit_count,
        Need.HISTORY: penalise_at or repeats_at or params.min_tokens,
    }
    needs = sum(need for need, holds in needed.items() if holds)
    return Work(needs, penalise_at, repeats_at, places(CUT, PENALISE - 1), places(0, CUT - 1))


def _window(length: int) -> int:
    return length if length <= _LONGEST_WINDOW else -1


# A graph cannot know the requests of its replays, so it does the work of any. An edit can add a stage before it.
_HISTORY, _LATE_EDITS = int(Need.HISTORY), int(Need.LATE_EDITS)
_ANY_EDIT, _ANY_EARLY_STAGE = (1 << len(ON_HISTORY)) - 1, (1 << len(SWITCHES)) - 1
_ANY_STAGE = (1 << len(SWITCHES) + len(ON_HISTORY)) - 1
_ANY_EARLY_WORK = Work(sum(Need) - _LATE_EDITS, _ANY_EDIT, _ANY_EDIT, _ANY_EARLY_STAGE, _ANY_EARLY_STAGE)
_ANY_WORK = Work(sum(Need), _ANY_STAGE, _ANY_STAGE, _ANY_STAGE, _ANY_STAGE)


class Slots:
    def __init__(self, params: Sequence[Any], device: torch.device | str, bias_room: int) -> None:
        self.params, self.bias_room = list(params), bias_room
        plans = [plan_of(each) for each in params]
        self._lock = threading.Lock()
        self._works = [plan.work for plan in plans]
        self._work_counts = collections.Counter(self._works)
        self._work = _joined(self._work_counts)
        self._held_late_edits = bool(self._work.needs & _LATE_EDITS)
        self._captured = _ANY_WORK.needs  # what every graph so far serves
        words = max([_LEAST_BREAKER_WORDS, *(plan.columns["breaker_words"] for plan in plans)])
        # Slots must stay writable outside the inference mode that an engine may have made them in.
        with torch.inference_mode(False):
            self.integers, self.reals = (table.to(device) for table in self._rows(plans))
            self.breakers = self.integers.new_empty((len(plans), words), dtype=torch.int32)
            self.columns = {name: self.integers[:, place] for place, name in enumerate(INTEGER_COLUMNS)}
            self.columns |= {name: self.reals[:, place] for place, name in enumerate(REAL_COLUMNS)}
        self.device = self.integers.device
        self._on_gpu = self.device.type == "cuda"
        for slot, plan in enumerate(plans):
            self._write_breakers(slot, plan)

    def assign(self, slot: int, params: Any) -> None:
        """Changes nothing if it raises."""
        plan = plan_of(params)
        if len(params.logit_bias) > self.bias_room:
            raise ValueError(
                f"logit_bias has {len(params.logit_bias)} tokens, but this batch has room for {self.bias_room}: "
                "make it with a larger max_logit_bias"
            )
        integers, reals = self._rows([plan])
        with self._lock:
            self._refuse_what_a_graph_lacks(plan.work.needs & ~self._captured)
            self._make_room_for_breakers(plan.columns["breaker_words"])
            self._write_breakers(slot, plan)
            self.integers[slot].copy_(integers[0], non_blocking=True)
            self.reals[slot].copy_(reals[0], non_blocking=True)
            self._work_counts[plan.work] += 1
            self._work_counts -= collections.Counter([self._works[slot]])
            self.params[slot], self._works[slot], self._work = params, plan.work, _joined(self._work_counts)
            self._held_late_edits |= bool(plan.work.needs & _LATE_EDITS)

    def first_that_needs(self, needs: int = -1) -> int | None:
        """The first slot with any of these bits of `Need`."""
        if not self._work.needs & needs:
            return None
        return next((slot for slot, work in enumerate(self._works) if work.needs & needs), None)

    def requests(self, history: History | None, rows: int) -> Requests:
        """For one step."""
        if history is None:
            if (slot := self.first_that_needs(_HISTORY)) is not None:
                raise ValueError(
                    f"slot {slot} has a penalty, DRY, a ban on n-grams or min_tokens, which read the tokens so far: "
                    "pass history=, a rowseed.History"
                )
        elif not isinstance(history, History):
            raise TypeError(f"history must be a rowseed.History, got {type(history).__name__}")
        tokens = NO_HISTORY if history is None else history._checked(rows, len(self.params), self.device)
        work, lacking = self._work, _HISTORY if history is None else 0
        # Compiled code may be captured later, and this function would not run then.
        if self._on_gpu and (torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()):
            work = _ANY_WORK if self._held_late_edits else _ANY_EARLY_WORK
            if not torch.compiler.is_compiling():
                self._captured &= work.needs & ~lacking
        return Requests(self.integers, self.reals, self.breakers, work.needs & ~lacking, *tokens, *work[1:])

    def _refuse_what_a_graph_lacks(self, needs: int) -> None:
        if needs & _HISTORY:
            raise ValueError("this request reads its history, but a step of this batch was captured without history=")
        if needs:
            raise ValueError(
                "this request has a penalty, DRY or a ban on n-grams after its temperature or a filter, and the "
                "captured step lacks that order: put such a request in the batch before you capture it"
            )

    def _make_room_for_breakers(self, words: int) -> None:
        if (missing := words - self.breakers.shape[1]) <= 0:
            return
        if self._on_gpu:  # a graph may hold the table's address
            raise ValueError(
                f"dry_breakers has an id past {self.breakers.shape[1] * BLOCK - 1}, the last that this batch has room "
                "for: make the batch with such a request in a slot"
            )
        with torch.inference_mode(False):
            self.breakers = torch.nn.functional.pad(self.breakers, (0, missing))

    def _write_breakers(self, slot: int, plan: Plan) -> None:
        if words := plan.columns["breaker_words"]:
            flags = np.zeros(words * BLOCK, bool)
            flags[list(plan.columns["dry_breakers"])] = True
            bits = torch.from_numpy(np.packbits(flags, bitorder="little").view("<i4"))
            self.breakers[slot, :words].copy_(bits, non_blocking=True)

    def _rows(self, plans: Sequence[Plan]) -> tuple[Tensor, Tensor]:
        """The requests' rows of the two tables, on the CPU. Lists of ids are padded with -1."""
        integers = np.full((len(plans), FIRST_BIAS_TOKEN + self.bias_room), -1, np.int64)
        reals = np.zeros((len(plans), FIRST_BIAS_VALUE + self.bias_room), np.float32)
        for row, (stages, columns, _) in enumerate(plans):
            integers[row, : FIRST_STAGE + len(stages)] = [*(columns[name] for name in INTEGER_COLUMNS), *stages]
            end_tokens, bias = columns["end_tokens"][: columns["end_count"]], columns["logit_bias"]
            integers[row, FIRST_END_TOKEN:][: len(end_tokens)] = end_tokens
            integers[row, FIRST_BIAS_TOKEN:][: len(bias)] = [token for token, _ in bias]
            values = [*(columns[name] for name in REAL_COLUMNS), *(value for _, value in bias)]
            reals[row, : len(values)] = values
        return torch.from_numpy(integers), torch.from_numpy(reals)


def _joined(works: Iterable[Work]) -> Work:
    return Work(*(functools.reduce(operator.or_, field) for field in zip(*works, strict=True)))
