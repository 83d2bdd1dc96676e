"""The CPU backend's memory targets, and how its time and memory grow with the logits."""

from dataclasses import replace

import torch

from . import memory, workloads
from .cpu_speed import CPU, READ_TARGETS
from .report import Figure, at_most
from .session import TOP_5, Session, ratio
from .timing import READ, Contender
from .workloads import Workload

_BASE = Workload()
_TENFOLD = replace(_BASE, batch=10 * _BASE.batch), replace(_BASE, vocab=10 * _BASE.vocab)


def scratch(session: Session) -> None:
    session.begin(
        "memory",
        "The rise in a new process's peak resident memory, to within 256 KiB. "
        "Sampling runs every setting, the hard ones too. A gradient is as large as the logits.",
    )
    half = Workload(dtype=torch.bfloat16)
    kinds = [Workload(kind) for kind in ("normal", "peaked", "equal", "ascending")]
    cases: list[tuple[Workload, str, Contender, float | None]] = [
        *((workload, "sampling", memory.sample_every_way, 0.125) for workload in (*kinds, half)),
        (half, "logprobs, forward and backward", memory.rowseed_gradient, 1.1),
        (half, "torch's log_softmax, forward and backward", memory.torch_gradient, None),
    ]
    for wanted, name, work, limit in cases:
        workload = session.sized(wanted)
        session.progress(f"{workload}, {name}")
        peak = memory.cpu_peak(work, workload)
        share = at_most(peak / workload.nbytes, limit)
        session.add({**workload.describe(), "setting": name}, {"peak, KiB": peak >> 10, "peak / logits": share})


def scaling(session: Session) -> None:
    session.begin("scaling", "Time at ten times the batch and the vocabulary, over the time at 256 x 128,256.")
    (base,) = session.subjects([_BASE], CPU)
    for subject in session.subjects(_TENFOLD, CPU):
        for setting in (*READ_TARGETS, workloads.TOP_K):
            small = {"plain read, a tenth": base.read(), "rowseed, a tenth": base.rowseed(setting)}
            times = subject.time(setting, {"rowseed": subject.rowseed(setting), **small}, 0.8)
            figures = {
                "plain read": Figure(ratio(times, READ, "plain read, a tenth")),
                "rowseed": at_most(ratio(times, "rowseed", "rowseed, a tenth"), 10),
            }
            subject.add(setting, figures, times)

    session.begin("scaling-memory", "Peak scratch at those sizes, over the usual settings, to within 256 KiB.")
    base_peak = memory.cpu_peak(_sample_as_usual, session.sized(_BASE))
    session.add(session.sized(_BASE).describe(), {"peak, KiB": base_peak >> 10})
    for workload in map(session.sized, _TENFOLD):
        session.progress(f"{workload}, memory")
        peak = memory.cpu_peak(_sample_as_usual, workload)
        session.add(workload.describe(), {"peak, KiB": at_most(peak >> 10, 10 * (base_peak + memory.RESOLUTION) >> 10)})


def _sample_as_usual(logits: torch.Tensor) -> None:
    memory.sample_every_way(logits, settings=(*workloads.USUAL_SETTINGS, TOP_5))
