"""The samplers beyond the fused ones, through `SamplingBatch.step`; and the audit."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

import rowseed
from rowseed import SamplingBatch, SamplingParams

from . import workloads
from .peers import llama_cpp
from .report import Figure, at_least, at_most
from .session import Session, Subject, ratio
from .timing import Sampler
from .workloads import Unavailable, Workload

CPU = torch.device("cpu")
_HISTORY, _PEER_ROWS = 512, 12
_WORKLOADS = [Workload(kind, dtype=dtype) for dtype in workloads.DTYPES[::-1] for kind in ("normal", "peaked", "real")]
_ALONE: dict[str, dict[str, Any]] = {
    "typical 0.9": {"typical_p": 0.9},
    "epsilon 3e-4": {"epsilon_cutoff": 3e-4},
    "eta 3e-4": {"eta_cutoff": 3e-4},
    "top-h 0.4": {"top_h": 0.4},
    "top-n-sigma 1": {"top_n_sigma": 1},
    "XTC 0.5, 0.1": {"xtc_probability": 0.5},
    "dynamic temperature 1 ± 0.5": {"dynatemp_range": 0.5},
    "DRY 0.8": {"dry_multiplier": 0.8},
    "no-repeat 3-gram": {"no_repeat_ngram_size": 3},
    "repetition 1.1, last 64": {"repetition_penalty": 1.1, "penalty_last_n": 64},
}
_READS = {
    **{"typical 0.9": 8, "epsilon 3e-4": 2.5, "eta 3e-4": 5, "top-h 0.4": 5, "top-n-sigma 1": 3, "XTC 0.5, 0.1": 2.5},
    **{"dynamic temperature 1 ± 0.5": 5, "DRY 0.8": 2.3, "no-repeat 3-gram": 2.3, "repetition 1.1, last 64": 2.3},
}


def samplers(session: Session) -> None:
    _alone(session)
    _chain(session)
    _long_repeats(session)


def _history(rows: int) -> Tensor:
    """From so few ids that it has repeats."""
    return torch.randint(40, (1, _HISTORY), generator=torch.Generator().manual_seed(0)).expand(rows, -1).contiguous()


def _step(subject: Subject, params: SamplingParams, history: Tensor) -> Sampler:
    batch, offsets = SamplingBatch(params.split(len(history)), CPU), itertools.count()
    return subject.cold.sampler(lambda logits: batch.step(logits, history[:, :0], history, next(offsets)))


def _alone(session: Session) -> None:
    session.begin("samplers", f"A whole step with one sampler and a history of {_HISTORY} tokens; and audit_tokens.")
    for subject in session.subjects(_WORKLOADS, CPU):
        history, judged = _history(subject.workload.batch), subject.workload.dtype is torch.float32
        cases = {
            name: (_step(subject, SamplingParams(seed=0, **own), history), _READS[name]) for name, own in _ALONE.items()
        }
        for setting in workloads.TEMPERATURE, workloads.TOP_K_TOP_P, workloads.TOP_P:
            keywords = workloads.arguments(setting, len(history))
            drawn = rowseed.sample(subject.cold.next(), **{**keywords, "seed": 1})  # as with a wrong seed
            audit = functools.partial(rowseed.audit_tokens, tokens=drawn, **keywords)
            cases[f"audit, {setting}"] = subject.cold.sampler(audit), 3
        for name, (sampler, target) in cases.items():
            times = subject.time(name, {"rowseed": sampler}, 0.3)
            subject.add(name, {"reads": at_most(ratio(times, "rowseed"), target if judged else None)}, times)


def _chain(session: Session) -> None:
    session.begin("chain", f"llama.cpp's default chain with XTC and DRY on. It is timed on {_PEER_ROWS} rows.")
    try:
        llama = llama_cpp.Llama()
    except Unavailable as reason:
        session.leave_out(llama_cpp.NAME, reason)
        llama = None
    params = SamplingParams.from_llama_cpp({"xtc_probability": 0.5, "dry_multiplier": 0.8}, seed=0, dry_breakers=[7])
    for subject in session.subjects(_WORKLOADS, CPU):
        history = _history(subject.workload.batch)
        contenders = {"rowseed": _step(subject, params, history)}
        judged = subject.workload.dtype is torch.float32
        if llama and judged:
            session.report.environment["versions"][llama_cpp.NAME] = llama.version
            rows = params.split(len(history))
            contenders[llama_cpp.NAME] = llama.sampler(subject.cold, rows, _PEER_ROWS, history[0].tolist())
        times = subject.time("the chain", contenders, 1.5)
        figures = {f"{name}, reads": Figure(ratio(times, name)) for name in contenders}
        figures["rowseed, reads"] = at_most(ratio(times, "rowseed"), 2.5 if judged else None)
        if llama_cpp.NAME in times:
            figures["speed-up"] = at_least(ratio(times, llama_cpp.NAME, "rowseed"), 6)
        subject.add("the chain", figures, times)


def _long_repeats(session: Session) -> None:
    session.begin("repeats", "DRY on one token, repeated. Linear time gives a growth of at most 10, and quadratic 100.")
    params = SamplingParams(seed=0, dry_multiplier=0.8)
    for subject in session.subjects([Workload(batch=8, vocab=32_000)], CPU):
        histories = {f"{n:,} tokens": torch.full((subject.workload.batch, n), 7) for n in (10_000, 100_000)}
        times = subject.time("DRY", {name: _step(subject, params, own) for name, own in histories.items()}, 1.0)
        short, long = histories
        figures = {f"{name}, µs a row": Figure(times[name].median / subject.workload.batch) for name in histories}
        subject.add("DRY", {**figures, "growth": at_most(ratio(times, long, short), 15)}, times)
