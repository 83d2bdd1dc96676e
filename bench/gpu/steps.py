"""The stage that times a request's whole step: captured and eager, and beside peers that apply the same penalties."""

import functools
import traceback
from dataclasses import replace

import torch
from torch import Tensor

import rowseed
from rowseed import SamplingParams

from .. import memory, timing
from ..peers import flashinfer, vllm
from ..report import Figure, at_least, at_most
from ..session import Session, Subject, ratio
from ..steps import (
    ABOUT,
    DRY_AND_XTC,
    PENALISED,
    PLAIN,
    PROMPT,
    REQUESTS,
    WITH_LOGPROBS,
    params,
    step_call,
    tokens_so_far,
)
from ..timing import Contender, Sampler
from .candidates import Candidate
from .speed import BASE

_SECONDS = 0.1  # of samples, for each figure
# The targets, for `cuda` on an H100. Those in reads are for BASE's 256 rows.
_READS = {PLAIN: 1.3, PENALISED: 1.7, WITH_LOGPROBS: 2.3, DRY_AND_XTC: 2.5}
_MICROSECONDS_FOR_ONE_ROW = {PENALISED: 12}
_SPEED_UP = 3  # on the fastest peer


def steps(session: Session, candidate: Candidate) -> None:
    session.begin(
        f"steps-{candidate.label}",
        f"A whole step. {ABOUT} A captured step is ready for any later request. The host's time includes the launch.",
    )
    judged = candidate.label == "cuda"
    for subject in session.subjects([replace(BASE, batch=batch) for batch in session.few((BASE.batch, 1))]):
        logits = subject.cold.next()
        tokens, alone = tokens_so_far(logits), len(logits) == 1
        for request in session.few((PENALISED, PLAIN, WITH_LOGPROBS, DRY_AND_XTC)):
            call = step_call(request, logits, tokens, candidate.backend)
            captured = subject.time(request, {"captured": subject.cold.sampler(call, True)}, _SECONDS, True)
            own = {"eager": subject.cold.sampler(call), "host": timing.enqueued(functools.partial(call, logits))}
            eager = session.alternate(own, _SECONDS)
            limit = _MICROSECONDS_FOR_ONE_ROW.get(request) if judged and alone else None
            figures = {
                "captured, µs": at_most(captured["captured"].median, limit),
                "reads": at_most(ratio(captured, "captured"), _READS[request] if judged and not alone else None),
                **{f"{name}, µs": Figure(eager[name].median) for name in own},
                "scratch / logits": Figure(memory.gpu_peak(call, logits) / logits.nbytes),
            }
            subject.add(request, figures, captured | eager, graph=True)


def beside_peers(session: Session, candidate: Candidate) -> None:
    session.begin(
        f"step-peers-{candidate.label}",
        "Microseconds in a CUDA graph, with a bias and penalties. Each peer draws after vLLM's kernels for those, "
        "whose counts of the history are made beforehand. The speed-up, on the fastest, is judged if both ran.",
    )
    for subject in session.subjects([replace(BASE, batch=batch) for batch in session.few((BASE.batch, 32, 1))]):
        logits = subject.cold.next()
        tokens = tokens_so_far(logits)
        own = subject.cold.sampler(step_call(PENALISED, logits, tokens, candidate.backend), True)
        others = {name: it for name in (vllm.NAME, flashinfer.NAME) if (it := _peer(name, subject, logits, tokens))}
        times = subject.time(PENALISED, {candidate.label: own, **others}, _SECONDS, True)
        figures = {name: Figure(times[name].median) for name in (candidate.label, *others)}
        if others:
            speed_up = min(ratio(times, name, candidate.label) for name in others)
            judged = len(others) == 2 and candidate.label == "cuda"
            figures["speed-up"] = at_least(speed_up, _SPEED_UP) if judged else Figure(speed_up)
        subject.add(PENALISED, figures, times, True)


def _peer(name: str, subject: Subject, logits: Tensor, tokens: Tensor) -> Sampler | None:
    requests, device, vocab = params(PENALISED, logits), logits.device, logits.shape[1]
    plain = [SamplingParams(seed=each.seed, **REQUESTS[PLAIN]) for each in requests]
    try:
        edit = vllm.editor(requests, tokens, PROMPT, vocab)
        expected = rowseed.SamplingBatch([replace(each, temperature=0) for each in requests], device)
        history = rowseed.History(tokens[:, :PROMPT], tokens[:, PROMPT:])
        torch.testing.assert_close(edit(logits), expected.processed_logits(logits, 0, history=history, backend="torch"))
        draw: Contender | None = (
            vllm.contender(plain, device, vocab, in_place=True)
            if name == vllm.NAME
            else flashinfer.contender(plain, device, vocab)
        )
        assert draw is not None
        return subject.cold.sampler(lambda rows: draw(edit(rows)), True)
    except Exception as error:  # a peer's fault must not cost the others' times
        subject.session.progress(traceback.format_exc())
        subject.session.leave_out(f"{name}, with penalties", f"{type(error).__name__}: {error}".partition("\n")[0])
    return None
