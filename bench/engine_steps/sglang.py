"""SGLang's `Sampler.forward`, outside a server."""

import contextlib
import dataclasses
from array import array
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import Sampler
from sglang.srt.managers.req import Req
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo, SamplingFacts
from sglang.srt.sampling.sampling_params import TOP_K_ALL
from sglang.srt.sampling.sampling_params import SamplingParams as TheirParams

from rowseed import SamplingParams
from rowseed.integrations._sglang.requests import Launch
from rowseed.integrations._sglang.sampler import RowseedSampler

from ..timing import Contender
from ..workloads import MIN_P, TEMPERATURE, TOP_K_TOP_P, TOP_P
from . import OFFSET

ABOUT = (
    "SGLang's Sampler.forward with its pytorch backend, beside the plugin's. SGLang's requests are unseeded, since "
    "its seeded draw on a CPU needs C++ that the official wheel lacks."
)
SETTINGS = (TEMPERATURE, MIN_P, TOP_K_TOP_P, TOP_P)
TARGET = None


def _theirs(p: SamplingParams) -> Any:
    return TheirParams(
        sampling_seed=p.seed, temperature=p.temperature, top_k=p.top_k or -1, top_p=p.top_p, min_p=p.min_p
    )


@contextlib.contextmanager
def steps(params: list[SamplingParams], vocab: int) -> Iterator[dict[str, Contender]]:
    top_ks = [p.top_k or TOP_K_ALL for p in params]
    needs = {"need_top_p": any(p.top_p < 1 for p in params), "need_min_p": any(p.min_p for p in params)}
    unseeded = SamplingBatchInfo(
        vocab_size=vocab,
        device="cpu",
        temperatures=torch.tensor([[p.temperature] for p in params]),
        top_ks=torch.tensor(top_ks, dtype=torch.int32),
        top_ps=torch.tensor([p.top_p for p in params]),
        min_ps=torch.tensor([p.min_p for p in params]),
        facts=SamplingFacts.from_top_ks(min(top_ks), max(top_ks), **needs),
    )
    positions = torch.full((len(params),), OFFSET - 1)

    def step(sampler: Any, info: Any) -> Contender:
        return lambda logits: sampler(LogitsProcessorOutput(next_token_logits=logits), info, False, [], [], positions)

    with (
        get_context().override_server_args(device="cpu", sampling_backend="pytorch"),
        get_parallel().override(tp_group=SimpleNamespace(device_group=None)),  # one rank needs no group
    ):
        reqs = [Req(str(row), "", array("q", [0] * OFFSET), _theirs(p)) for row, p in enumerate(params)]
        seeded = dataclasses.replace(unseeded, logit_bias=Launch(reqs, prefill_rows=0))
        yield {"engine": step(Sampler(), unseeded), "rowseed": step(RowseedSampler(), seeded)}
