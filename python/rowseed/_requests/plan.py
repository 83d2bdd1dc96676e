"""Turns one request into what its slot holds: the stages that come before the draw, and a value for each column.

Top-k, top-p and min-p are left to the draw if they come last. Neighbours among them share one stage, since a
`filter_order` gives just what they would give one after another.
"""

from typing import Any, NamedTuple

from rowseed._core.batch import BLOCK
from rowseed._core.requests import BAN_NGRAMS, CUT, DRY, PENALISE, TEMPERED, Need
from rowseed._core.settings import DEFAULTS, MIN_P_FIRST, SETTINGS

from .samplers import ON_HISTORY, SAMPLERS, Fields, Kind, order_of

_CUTS = {name: sampler.stage for name, sampler in SAMPLERS.items() if sampler.kind is Kind.CUT}
_LONGEST_WINDOW = 1 << 24  # a longer one is as good as none, and this one is exact in float32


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
