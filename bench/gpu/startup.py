"""The stages about first calls: compiling ahead for the other stages, `rowseed.warm_up`, and Triton's cold start."""

import functools
import os
import time
import warnings
from dataclasses import replace

import torch

import rowseed

from ..report import at_most
from ..session import Session, rowseed_call
from . import checks, peers, speed
from .candidates import Candidate
from .tally import Tally

_COLD_SECONDS = 30  # the target for compiling what `rowseed check` needs


def compile_ahead(session: Session, candidate: Candidate, part: str) -> None:
    """Fills Triton's cache on disk with one part of what the other stages launch."""
    base, device = session.sized(replace(speed.BASE, batch=6)), candidate.device
    if part == "answers":
        checks.answers(session, candidate)
    elif part == "sweep":
        for variant in session.few(candidate.variants()[1:]):
            for setting in speed.SWEPT_SETTINGS:
                rowseed_call(setting, base.batch, device, variant.backend)(base.logits(device))
    elif part == "peers":
        peers.compile_ahead(session)
    else:
        for dtype in session.few((torch.bfloat16, torch.float32, torch.float16)):
            for vocab in session.few((base.vocab, base.vocab - 1)):
                tensors = checks.inputs(replace(base, vocab=vocab, dtype=dtype))
                checks.OPERATIONS[part](backend=candidate.backend, **checks.moved(tensors, device))


def warm_up(session: Session, candidate: Candidate) -> None:
    """The driver gives this stage an empty cache of Triton's."""
    session.begin("warm_up", "A new process warms up, and its very next calls on `auto` are captured in graphs.")
    workload = session.sized(replace(speed.BASE, batch=24))
    tensors = checks.inputs(workload)

    def choose() -> None:
        start = time.perf_counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            name = rowseed.warm_up(candidate.device, dtype=workload.dtype, vocab_size=workload.vocab)
        session.add({"check": "cost"}, {"chose": name, "seconds": time.perf_counter() - start})
        assert name == "cuda", f"it chose {name}: {'; '.join(str(warning.message) for warning in caught)}"

    checks.slots(candidate.device)  # a capture cannot fill them
    Tally(session, "choice").run([("warm_up", choose)])
    Tally(session, "captures").run(
        (name, functools.partial(checks.compare_replays, call, tensors, candidate))
        for name, call in checks.OPERATIONS.items()
    )


def cold(session: Session, candidate: Candidate) -> None:
    """The driver gives this stage an empty cache of Triton's."""
    session.begin("cold-triton", "Compiling for `rowseed check`: a first pass's processor time, less a second's.")
    seconds = []
    for name in ("first pass", "second pass"):
        start = sum(os.times()[:4])  # with ptxas's time, and without the waits that other jobs cause
        Tally(session, name).run(checks.known_trials(session, candidate))
        seconds.append(sum(os.times()[:4]) - start)
    if not session.stopped_early:
        limit = None if session.rehearsal else _COLD_SECONDS
        session.add({"check": "compiling"}, {"seconds": at_most(seconds[0] - seconds[1], limit)})
