"""The stage that times rowseed beside torch, FlashInfer and vLLM."""

import traceback
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import rowseed
from rowseed import SamplingBatch, SamplingParams

from .. import workloads
from ..overview import around
from ..peers import flashinfer, generators, vllm
from ..report import Figure, at_least
from ..session import Session, Subject, ratio
from ..timing import READ, Contender, Sampler
from ..workloads import TOP_K_TOP_P, USUAL_SETTINGS, Unavailable
from .candidates import Candidate
from .speed import BASE

# From the rows' settings, the device and the vocabulary's size, to a sampler, or to None if it has no such setting.
PEERS: dict[str, Callable[[list[SamplingParams], torch.device, int], Contender | None]] = {
    generators.NAME: lambda params, device, vocab: generators.contender(params, device),
    flashinfer.NAME: flashinfer.contender,
    flashinfer.CAKE_NAME: flashinfer.cake_contender,
    vllm.NAME: vllm.contender,
}
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


def peers(session: Session, candidates: list[Candidate]) -> None:
    """What has a target comes first, in case the time runs out."""
    batches = [replace(BASE, batch=batch) for batch in _BATCHES]
    for name, wanted, settings, graph in (
        ("batches-graph", batches, (TOP_K_TOP_P,), True),
        ("batches-eager", batches, (TOP_K_TOP_P,), False),
        ("workloads-graph", around(BASE), USUAL_SETTINGS, True),
        ("workloads-eager", around(BASE), USUAL_SETTINGS, False),
    ):
        how = "in a CUDA graph, where torch's Generators do not run" if graph else "in eager calls"
        session.begin(
            f"gpu-peers-{name}",
            f"Microseconds from logits to tokens, {how}. A speed-up is on the fastest of FlashInfer's and vLLM's "
            "samplers that ran, and has a target only if all of them did.",
        )
        for subject in session.subjects(session.few(wanted)):
            for setting in session.few(settings):
                _compare(subject, setting, candidates, graph, has_target=name == "batches-graph")


def _compare(subject: Subject, setting: str, candidates: list[Candidate], graph: bool, has_target: bool) -> None:
    own = {each.label: subject.rowseed(setting, each.backend, graph) for each in candidates}
    names = [name for name in PEERS if not (graph and name == generators.NAME)]
    others = {name: sampler for name in names if (sampler := _sampler(name, subject, setting, graph))}
    times = subject.time(setting, own | others, 0.05, graph)
    figures = {f"{name}, µs": Figure(times[name].median) for name in (READ, *own, *others)}
    if rivals := [name for name in others if name != generators.NAME]:
        for label in own:
            speedup = min(ratio(times, name, label) for name in rivals)
            judged = has_target and len(rivals) == len(PEERS) - 1
            figures[f"{label}, speed-up"] = at_least(speedup, 2) if judged else Figure(speedup)
    subject.add(setting, figures, times, graph)


def _sampler(name: str, subject: Subject, setting: str, graph: bool) -> Sampler | None:
    """A peer is timed only where its tokens show that it was called rightly."""
    session, workload = subject.session, subject.workload
    part = f"{name}, {setting}{', in a graph' if graph else ''}"
    if name in session.report.left_out or part in session.report.left_out:
        return None
    params = workloads.row_params(setting, workload.batch)
    try:
        if (contender := PEERS[name](params, session.device, workload.vocab)) is None:
            return None
        logits = subject.cold.next()
        if not plausible(logits, params, torch.as_tensor(contender(logits))):
            raise ValueError("it drew a token that the settings rule out")
        return subject.cold.sampler(contender, graph)
    except Unavailable as reason:
        session.leave_out(name, reason)
    except Exception as error:  # a peer's fault must not cost the others' times
        session.progress(traceback.format_exc())
        session.leave_out(part, f"from {workload} on: {type(error).__name__}: {str(error).partition(chr(10))[0]}")
    return None


def plausible(logits: Tensor, params: list[SamplingParams], tokens: Tensor) -> bool:
    """Whether each token is as likely as one that looser settings keep: samplers differ in ties and in rounding."""
    looser = [replace(row, top_k=row.top_k * 2, top_p=row.top_p + 0.05, min_p=row.min_p * 0.8) for row in params]
    settings = SamplingBatch(looser, logits.device, max_logit_bias=0).settings
    kept = rowseed.filter_logits(logits, **settings)  # type: ignore[arg-type]
    lowest = kept.masked_fill_(kept.isinf(), torch.inf).amin(-1)
    return bool((logits.gather(1, tokens.long()[:, None])[:, 0] >= lowest).all())
