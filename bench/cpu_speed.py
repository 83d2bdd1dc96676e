"""The CPU backend's speed targets, on one thread unless a suite says otherwise."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch

import rowseed
from rowseed import _backends
from rowseed._backends import BackendName

from . import memory, timing, workloads
from .peers import generators, llama_cpp
from .report import Figure, at_least, at_most
from .session import LOGPROB, TOP_5, Session, Subject, ratio
from .timing import READ, ColdLogits, Sampler
from .workloads import GREEDY, MIN_P, MIXED, TEMPERATURE, TOP_K, TOP_K_TOP_P, TOP_P, Unavailable, Workload

CPU = torch.device("cpu")
_AT_THE_LIMIT = 1.3
_HALF_READ = f"{READ}, bfloat16"
READ_TARGETS = {
    **dict.fromkeys((GREEDY, TEMPERATURE, MIN_P, TOP_K_TOP_P), _AT_THE_LIMIT),
    TOP_P: 2.0,
    LOGPROB: 3.0,
}
_PEER_TARGETS = {llama_cpp.NAME: 8, generators.NAME: 100}
_PEER_ROWS = 2 * len(workloads.SETTINGS)
_VARIANT_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "portable": "portable"}


def _usual_subjects(session: Session) -> Iterator[Subject]:
    return session.subjects([Workload(kind) for kind in ("normal", "peaked", "real")], CPU)


def _variants(session: Session) -> dict[str, BackendName]:
    """The backend of each instruction set that runs here. `auto` takes the first."""
    runnable = {}
    for variant in _backends.CPU_VARIANTS:
        if reason := _backends.why_not(f"_cpu_{variant}", CPU):
            session.leave_out(_VARIANT_NAMES[variant], reason)
        else:
            runnable[_VARIANT_NAMES[variant]] = cast(BackendName, f"_cpu_{variant}")
    if not runnable:
        raise Unavailable("the cpu backend does not run here")
    return runnable


def _reads(
    times: dict[str, timing.Timing], variants: dict[str, BackendName], target: float | None
) -> dict[str, Figure]:
    best, *others = variants
    return {
        "plain read, µs": Figure(times[READ].median),
        f"{best}, reads": at_most(ratio(times, best), target),
        **{f"{name}, reads": Figure(ratio(times, name)) for name in others},
    }


def reads(session: Session) -> None:
    session.begin("reads", "Time in plain reads for each instruction set, and 16-bit logits' time over float32's.")
    variants = _variants(session)
    best = next(iter(variants))
    for subject in _usual_subjects(session):
        halves = {
            name: replace(subject, cold=ColdLogits(subject.cold.next().to(dtype)))
            for name, dtype in (("bfloat16", torch.bfloat16), ("float16", torch.float16))
        }
        for setting in (*READ_TARGETS, TOP_K, MIXED):
            samplers = {name: subject.rowseed(setting, backend) for name, backend in variants.items()}
            samplers |= {name: half.rowseed(setting) for name, half in halves.items()}
            times = subject.time(setting, {**samplers, _HALF_READ: halves["bfloat16"].read()}, 1.2)
            limit = 1 if setting in READ_TARGETS else None
            narrow = {f"{name} / float32": at_most(ratio(times, name, best), limit) for name in halves}
            narrow["bfloat16, its own reads"] = Figure(ratio(times, "bfloat16", _HALF_READ))
            subject.add(setting, _reads(times, variants, READ_TARGETS.get(setting)) | narrow, times)


def worst(session: Session) -> None:
    session.begin("worst", "Inputs built to defeat pruning. Narrow logits are N(10, 0.001²); sorted ones are flat.")
    variants = dict(itertools.islice(_variants(session).items(), 2))
    for subject in session.subjects([Workload(kind) for kind in ("normal", *workloads.HARD_KINDS)], CPU):
        for setting in (TEMPERATURE, TOP_K_TOP_P, TOP_P, TOP_K, *workloads.HARD_SETTINGS):
            times = subject.time(setting, {name: subject.rowseed(setting, b) for name, b in variants.items()}, 0.2)
            subject.add(setting, _reads(times, variants, 25), times)


def peers(session: Session) -> None:
    session.begin(
        "peers",
        f"How many times as fast rowseed is. Peers are timed on {_PEER_ROWS} rows of the batch, and scaled to all of "
        "them. torch has a Generator for each row. llama.cpp's time leaves out copying the logits into its candidates.",
    )
    makers = {generators.NAME: generators.sampler}
    try:
        llama = llama_cpp.Llama()
        makers[llama_cpp.NAME] = llama.sampler
        session.report.environment["versions"][llama_cpp.NAME] = llama.version
    except Unavailable as reason:
        session.leave_out(llama_cpp.NAME, reason)
    for subject in _usual_subjects(session):
        for setting in (TEMPERATURE, MIN_P, TOP_K_TOP_P, TOP_P, TOP_K, MIXED):
            params = workloads.row_params(setting, subject.workload.batch)
            others = {name: make(subject.cold, params, _PEER_ROWS) for name, make in makers.items()}
            times = subject.time(setting, {"rowseed": subject.rowseed(setting), **others}, 1.2)
            own = ratio(times, "rowseed")
            figures = {"rowseed, reads": Figure(own)}
            for name in others:
                speedup, target = ratio(times, name, "rowseed"), _PEER_TARGETS[name]
                met = speedup >= target or own <= _AT_THE_LIMIT
                figures[f"{name}, reads"] = Figure(ratio(times, name))
                figures[f"speed-up on {name}"] = Figure(speedup, f">= {target}, or {_AT_THE_LIMIT} reads", met)
            subject.add(setting, figures, times)


def logprobs(session: Session) -> None:
    session.begin("logprobs", "Beside torch's float32 log_softmax and gather, which draw no token and find no top 5.")

    def compare(subject: Subject, setting: str, own: Sampler, peer: timing.Contender, target: float | None) -> None:
        times = subject.time(setting, {"rowseed": own, "torch": subject.cold.sampler(peer)}, 1.0)
        figures = {
            "rowseed, µs": Figure(times["rowseed"].median),
            "rowseed, reads": at_most(ratio(times, "rowseed"), target),
            "speed-up on torch": at_least(ratio(times, "torch", "rowseed"), 2),
        }
        subject.add(setting, figures, times)

    for subject in _usual_subjects(session):
        compare(subject, TOP_5, subject.rowseed(TOP_5), lambda x: memory.torch_logprobs(x, torch.arange(len(x))), 8)
    for subject in session.subjects([Workload(dtype=torch.bfloat16)], CPU):
        own = subject.cold.sampler(memory.rowseed_gradient)
        compare(subject, "forward and backward", own, memory.torch_gradient, None)


def latency(session: Session) -> None:
    session.begin("latency", "The whole Python call on one row, with seed and offset as integers and as tensors.")
    rows = [Workload(kind, 1, 32_000, dtype) for dtype in workloads.DTYPES[::-1] for kind in ("normal", "peaked")]
    for subject in session.subjects(rows, CPU):
        for setting in (GREEDY, TEMPERATURE, MIN_P, TOP_K_TOP_P, TOP_P):
            own = {"integers": subject.cold.sampler(_with_integers(setting)), "tensors": subject.rowseed(setting)}
            times = subject.time(setting, {"argmax": subject.cold.sampler(lambda x: x.argmax(-1)), **own}, 0.4)
            figures = {f"{name}, µs": Figure(times[name].median) for name in ("argmax", *own)}
            figures |= {f"{name} / argmax": at_most(ratio(times, name, "argmax"), 0.9) for name in own}
            subject.add(setting, figures, times)


def _with_integers(setting: str) -> timing.Contender:
    offsets, settings = itertools.count(), workloads.SETTINGS[setting]
    return lambda logits: rowseed.sample(logits, 1234, next(offsets), **settings)


def threads(session: Session) -> None:
    if (os.cpu_count() or 1) < 2:
        raise Unavailable("this machine has one core")
    session.begin("threads", "The speed-up from a second thread.")
    for subject in session.subjects([Workload()], CPU):
        for setting in READ_TARGETS:
            own = subject.rowseed(setting)
            with timing.threads(2):
                read = subject.read()
            paired = {"plain read, 2 threads": _on_two_threads(read), "rowseed, 2 threads": _on_two_threads(own)}
            times = subject.time(setting, {"rowseed": own, **paired}, 1.0)
            read_gain = ratio(times, READ, "plain read, 2 threads")
            gain = ratio(times, "rowseed", "rowseed, 2 threads")
            figures = {"plain read": Figure(read_gain), "rowseed": Figure(gain, ">= the read's", gain >= read_gain)}
            subject.add(setting, figures, times)


def _on_two_threads(sampler: Sampler) -> Sampler:
    def sample() -> float:
        with timing.threads(2):
            return sampler()

    return sample
