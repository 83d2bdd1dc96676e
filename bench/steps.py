"""A request's whole step, through `SamplingBatch`. The GPU report times the same requests."""

import itertools
from typing import Any

import torch
from torch import Tensor

from rowseed import History, SamplingBatch, SamplingParams
from rowseed._backends import BackendName

from . import memory
from .report import at_most
from .session import Session, ratio
from .timing import Contender
from .workloads import DTYPES, Workload

PROMPT = OUTPUT = 512  # tokens
_PLAIN: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
_PENALISED = {**_PLAIN, "logit_bias": {5: 1.0, 77: -2.0}, "repetition_penalty": 1.1, "frequency_penalty": 0.3}
REQUESTS: dict[str, dict[str, Any]] = {
    "plain": _PLAIN,
    "bias and penalties": _PENALISED,
    "bias and penalties, log-probability, top 5": _PENALISED,
    "min-p, DRY, XTC": {
        **{"temperature": 0.8, "min_p": 0.05},
        **{"dry_multiplier": 0.8, "dry_breakers": [10, 11], "xtc_probability": 0.5},
    },
}
PLAIN, PENALISED, WITH_LOGPROBS, DRY_AND_XTC = REQUESTS
ABOUT = (
    f"Histories have {PROMPT} + {OUTPUT} tokens. The plain request has temperature 0.8, top-k 50 and top-p 0.9. "
    "The next two add a bias, repetition 1.1 and frequency 0.3. "
    "The last has temperature 0.8, min-p 0.05, DRY 0.8 and XTC 0.5."
)
_READS = {(PENALISED, torch.float32): 2, (PENALISED, torch.bfloat16): 3}


def params(request: str, logits: Tensor) -> list[SamplingParams]:
    settings = dict(REQUESTS[request])
    bias = {token % logits.shape[1]: value for token, value in settings.pop("logit_bias", {}).items()}
    return SamplingParams(seed=0, logit_bias=bias, **settings).split(len(logits))


def tokens_so_far(logits: Tensor) -> Tensor:
    """int32 [B, PROMPT + OUTPUT]. They follow Zipf's law over a row's own ranks, so edits move its likely tokens."""
    rows, vocab = logits.shape
    ranks = vocab ** torch.rand(rows, PROMPT + OUTPUT, generator=torch.Generator().manual_seed(0)) - 1
    ranks = ranks.long().clamp(max=vocab - 1).to(logits.device)
    return torch.stack([row.argsort(descending=True)[own] for row, own in zip(logits, ranks, strict=True)]).int()


def step_call(request: str, logits: Tensor, tokens: Tensor, backend: BackendName = "auto") -> Contender:
    """Each call draws at a new offset, as in decoding."""
    batch = SamplingBatch(params(request, logits), logits.device)
    history = History(tokens[:, :PROMPT], tokens[:, PROMPT:])
    offsets = itertools.cycle(torch.arange(61, device=logits.device)[:, None].expand(-1, len(logits)).contiguous())
    if request == WITH_LOGPROBS:
        return lambda rows: batch.sample_with_logprobs(rows, next(offsets), history=history, top_n=5, backend=backend)
    return lambda rows: batch.sample(rows, next(offsets), history=history, backend=backend)


def steps(session: Session) -> None:
    session.begin("steps", f"A whole step, in plain reads of the logits' own bytes. {ABOUT}")
    wanted = [Workload(kind, dtype=dtype) for dtype in DTYPES for kind in ("normal", "peaked", "real")]
    for subject in session.subjects(wanted, torch.device("cpu")):
        logits = subject.cold.next()
        tokens = tokens_so_far(logits)
        samplers = {name: subject.cold.sampler(step_call(name, logits, tokens)) for name in REQUESTS}
        times = subject.time("each request", samplers, 1.0)
        figures = {name: at_most(ratio(times, name), _READS.get((name, logits.dtype))) for name in REQUESTS}
        subject.add("each request", figures, times)

    session.begin("step-memory", "The rise in peak resident memory over those requests, slots and histories included.")
    workload = session.sized(Workload("peaked", dtype=torch.bfloat16))
    peak = memory.cpu_peak(_step_every_way, workload)
    share = at_most(peak / workload.nbytes, None if session.rehearsal else 1 / 8)
    session.add(workload.describe(), {"peak, KiB": peak >> 10, "peak / logits": share})


def _step_every_way(logits: Tensor) -> None:
    tokens = torch.arange(PROMPT + OUTPUT, dtype=torch.int32).mul_(101).remainder_(logits.shape[1])
    for request in REQUESTS:
        step_call(request, logits, tokens.expand(len(logits), -1))(logits)
