"""The stages that time rowseed alone, in replays of CUDA graphs."""

import functools
from dataclasses import replace

import torch

import rowseed

from .. import memory, workloads
from ..report import Figure, at_most
from ..session import LOGPROB, TOP_5, Session, Subject, ratio
from ..timing import READ
from ..workloads import GREEDY, MIN_P, MIXED, TEMPERATURE, TOP_K, TOP_K_TOP_P, TOP_P, Workload
from .candidates import Candidate
from .checks import FAULTS

BASE = Workload("peaked", dtype=torch.bfloat16)
_READ_TARGETS = {
    **dict.fromkeys((TOP_K_TOP_P, GREEDY, TEMPERATURE, MIN_P), 1.5),
    **dict.fromkeys((TOP_P, LOGPROB, TOP_5), 2.5),
    **dict.fromkeys((TOP_K, MIXED), None),
}


def targets(session: Session, candidates: list[Candidate]) -> None:
    def measure(subject: Subject, setting: str, reads: float | None = None, microseconds: float | None = None) -> None:
        samplers = {each.label: subject.rowseed(setting, each.backend, graph=True) for each in candidates}
        times = subject.time(setting, samplers, 0.1, graph=True)
        figures = {
            "plain read, µs": Figure(times[READ].median),
            "plain read, GB/s": Figure(subject.workload.nbytes / times[READ].median / 1e3),
        }
        for name in samplers:
            figures[f"{name}, µs"] = at_most(times[name].median, microseconds)
            figures[f"{name}, reads"] = at_most(ratio(times, name), reads)
        subject.add(setting, figures, times, graph=True)

    session.begin("gpu-latency", "One row, in a CUDA graph.")
    for subject in session.subjects([replace(BASE, batch=1)]):
        for setting in session.few(list(_READ_TARGETS)):
            measure(subject, setting, microseconds=9 if setting == TOP_K_TOP_P else None)

    session.begin("gpu-reads", "Time in plain reads, in a CUDA graph.")
    for subject in session.subjects([BASE]):
        for setting in session.few(list(_READ_TARGETS)):
            measure(subject, setting, _READ_TARGETS[setting])

    session.begin("gpu-memory", "Peak scratch over every setting, the hard ones too.")
    if session.device.type == "cuda":
        logits = BASE.logits(session.device)
        for each in candidates:
            peak = memory.gpu_peak(functools.partial(memory.sample_every_way, backend=each.backend), logits)
            figures = {"peak, KiB": Figure(peak >> 10), "peak / logits": at_most(peak / logits.nbytes, 0.125)}
            session.add({**BASE.describe(), "backend": each.label}, figures)
    else:
        session.leave_out("gpu-memory", "torch counts peak memory only on a GPU")

    session.begin("gpu-worst", "Inputs built to defeat pruning, in a CUDA graph.")
    for subject in session.subjects([replace(BASE, kind=kind) for kind in session.few(workloads.HARD_KINDS)]):
        for setting in session.few((TOP_P, TEMPERATURE, TOP_K_TOP_P, TOP_K, *workloads.HARD_SETTINGS)):
            measure(subject, setting, 8)


def sweep(session: Session, candidates: list[Candidate]) -> None:
    for candidate in candidates:
        session.begin(
            f"gpu-sweep-{candidate.label}",
            f"Microseconds in a CUDA graph under each launch setting of the {candidate.label} backend. "
            "A fault is a setting whose tokens are not the cpu backend's.",
        )
        variants = {variant.label: variant.backend for variant in candidate.variants()}
        for subject in session.subjects([replace(BASE, batch=batch) for batch in session.few(workloads.BATCHES)]):
            for setting in session.few((TOP_K_TOP_P, TEMPERATURE, TOP_P)):
                wrong = _wrong_variants(subject, setting, variants)
                samplers = {label: subject.rowseed(setting, name, graph=True) for label, name in variants.items()}
                times = subject.time(setting, samplers, 0.1, graph=True)
                medians = {label: times[label].median for label in variants}
                best = min(medians, key=medians.__getitem__)
                checked = {FAULTS: at_most(len(wrong), 0), "wrong": ", ".join(wrong)}
                subject.add(setting, {**medians, "fastest": best, **checked}, times, graph=True)  # type: ignore[dict-item]


def _wrong_variants(subject: Subject, setting: str, variants: dict[str, str]) -> list[str]:
    def tokens(logits: torch.Tensor, backend: str) -> list[int]:
        keywords = workloads.arguments(setting, len(logits), logits.device)
        return rowseed.sample(logits, backend=backend, **keywords).tolist()

    logits = subject.cold.next()
    expected = tokens(logits.cpu(), "cpu")
    return [label for label, backend in variants.items() if tokens(logits, backend) != expected]
