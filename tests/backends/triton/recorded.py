"""A `triton` backend that lists its launches, and neither compiles nor runs them."""

from typing import NamedTuple

import torch
from support.checks import LoneShard
from support.targets import Target

import rowseed
from rowseed._backends.triton.launches import TritonBackend
from rowseed._backends.triton.plans import GPU
from rowseed.distributed import logprobs_sharded, sample_sharded

VOCAB = 128_256


class Launch(NamedTuple):
    kernel: object
    warps: int
    values: tuple
    constants: tuple


def recording():
    """The backend's name, and its list."""
    launches = []

    def launch(kernel, programs, warps, values, *constants):
        launches.append(Launch(kernel, warps, values, constants))

    return Target("triton", torch.device("cpu"), True).variant("recording", TritonBackend(GPU, launch)).name, launches


def call_everything(backend, logits, seed=0, offset=0, mode="raw", n=2, **settings):
    settings = {"backend": backend, "top_p": 0.9, **settings}
    ids, shard = torch.zeros(len(logits), n, dtype=torch.int64), LoneShard(0, logits.shape[1])
    rowseed.sample(logits, seed, offset, **settings)
    rowseed.sample_with_logprobs(logits, seed, offset, mode=mode, top_n=n - 1, **settings)
    for operation in (rowseed.count_kept, rowseed.kept_mask, rowseed.filter_logits):
        operation(logits, **settings)
    rowseed.logprobs(logits.detach().requires_grad_(), ids, mode=mode, **settings).sum().backward()
    rowseed.apply_penalties(logits, ids, ids, repetition=1.1, index=settings.get("index"), backend=backend)
    sample_sharded(logits, shard, seed, offset, **settings)
    logprobs_sharded(logits, shard, ids, mode=mode, **settings)
    rowseed.logprobs_with_entropy(
        logits.detach().requires_grad_(), ids[:, 0], mode=mode, **settings
    ).entropy.sum().backward()
    rowseed.audit_tokens(logits, ids[:, 0], seed, offset, **settings)
    for samplers in None, ["top_k", "dry"]:  # fused, and a stage at a time
        params = rowseed.SamplingParams(dry_multiplier=1, top_k=5, samplers=samplers)
        rowseed.SamplingBatch([params] * len(logits), "cpu").step(logits, ids, ids, offset, backend=backend)
    rowseed.filters.typical(logits, 0.9, allowed=settings.get("allowed"), backend=backend)
    if "allowed" in settings:
        settings["allowed"] = settings["allowed"][:, None].expand(-1, n, -1)
    rowseed.verify_draft(logits[:, None].expand(-1, n, -1), ids[:, 1:], seed, offset, **settings)
