"""vLLM's Triton kernels, in the order in which its sampler launches them for seeded requests.

Only their source files are loaded, so neither the engine's requirements nor its compiled parts are needed. The stubs
stay in `sys.modules`: a process that uses this module cannot run the engine.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rowseed import SamplingBatch, SamplingParams

from .. import timing
from ..timing import Contender
from ..workloads import Unavailable

NAME = "vLLM"
_KERNELS = ("v1.worker.gpu.sample.gumbel", "v1.worker.gpu.sample.min_p", "v1.sample.ops.topk_topp_triton")
_EDITS = ("v1.worker.gpu.sample.logit_bias", "v1.worker.gpu.sample.penalties")
_HELPERS = ("model_executor.warmup.jit_warmup", "utils.math_utils")


def _stub(name: str, **attributes: Any) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(attributes)


@functools.cache
def _load(device: torch.device) -> list[ModuleType]:
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise Unavailable("it is missing: No module named 'vllm'")
    root = Path(spec.submodule_search_locations[0])
    for name in (*_KERNELS, *_HELPERS):
        for package in Path(*name.split(".")).parents:  # each without its __init__.py
            _stub(".".join(("vllm", *package.parts)), __path__=[str(root / package)])
    _stub("vllm.envs")
    platform = SimpleNamespace(is_cuda_alike=lambda: timing.on_gpu(device), is_rocm=lambda: bool(torch.version.hip))
    _stub("vllm.platforms", current_platform=platform)
    _stub("vllm.triton_utils", HAS_TRITON=True, triton=import_module("triton"), tl=import_module("triton.language"))
    _stub("vllm.v1.worker.gpu.spec_decode.draft_logits", draft_logits_row=None)
    return [import_module(f"vllm.{name}") for name in _KERNELS]


def editor(params: list[SamplingParams], tokens: Tensor, prompt_length: int, vocab: int) -> Callable[[Tensor], Tensor]:
    """A float32 copy with the bias and the penalties. The engine counts a request's tokens once, when it arrives."""
    device, rows = tokens.device, len(params)
    _load(device)
    # Only the engine's classes around the kernels use these.
    _stub("vllm.sampling_params", SamplingParams=None)
    _stub("vllm.utils.torch_utils", async_tensor_h2d=None)
    _stub("vllm.v1.worker.gpu.buffer_utils", StagedWriteTensor=None, UvaBackedTensor=None)
    interface = dict.fromkeys(("LogitsContext", "LogitsProcessor", "LogitsProcRequestState"), object)
    _stub("vllm.v1.worker.gpu.sample.logits_processor.interface", **interface)
    logit_bias, penalties = (import_module(f"vllm.{name}") for name in _EDITS)

    integers = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    slots, zeros = integers(range(rows)), integers([0] * rows)
    seen, counts = tokens.new_zeros((rows, -(-vocab // 32))), tokens.new_zeros((rows, vocab))
    lengths = (integers([length] * rows) for length in (prompt_length, tokens.shape[1]))
    penalties.bincount(slots.long(), tokens, *lengths, seen, counts, tokens.shape[1])
    names = "repetition_penalty", "frequency_penalty", "presence_penalty"
    amounts = [torch.tensor([getattr(row, name) for row in params], device=device) for name in names]
    bias = (
        integers([len(row.logit_bias) for row in params]),
        integers([[token for token, _ in row.logit_bias] for row in params]),
        torch.tensor([[value for _, value in row.logit_bias] for row in params], device=device),
    )

    def edit(logits: Tensor) -> Tensor:
        logits = logits.to(torch.float32, copy=True)
        logit_bias.apply_logit_bias(
            logits, slots, zeros, zeros, zeros[:, None], *bias, zeros, zeros, zeros, zeros[:, None]
        )
        penalties.apply_penalties(logits, slots, zeros, zeros, *amounts, seen, counts)
        return logits

    return edit


def contender(params: list[SamplingParams], device: torch.device, vocab: int, in_place: bool = False) -> Contender:
    """Skips each step that no row needs, as the engine does."""
    gumbel, min_p, top = _load(device)
    batch = SamplingBatch(params, device, max_logit_bias=0)
    seed, table = batch.seed.contiguous(), {name: column.contiguous() for name, column in batch.settings.items()}
    slots = torch.arange(len(params), dtype=torch.int32, device=device)
    positions = slots.long()
    has_top_k = [0 < row.top_k < vocab for row in params]
    top_k = table["top_k"].masked_fill(table["top_k"] == 0, vocab).clamp(max=vocab).int() if any(has_top_k) else None
    top_p = table["top_p"] if any(row.top_p < 1 for row in params) else None
    if (top_k is not None or top_p is not None) and device.type != "cuda":
        raise Unavailable("its top-k and top-p need a GPU")
    scales, has_min_p = any(row.temperature not in (0, 1) for row in params), any(row.min_p > 0 for row in params)

    def sample(logits: Tensor) -> object:
        if scales or has_min_p or top_k is not None or top_p is not None:
            logits = logits.to(torch.float32, copy=not in_place)  # the kernels work in place
        if scales:
            gumbel.apply_temperature(logits, slots, table["temperature"])
        if has_min_p:
            min_p.apply_min_p(logits, slots, table["min_p"])
        if top_k is not None or top_p is not None:
            logits = top.apply_top_k_top_p_triton(logits, top_k, top_p)
        return gumbel.gumbel_sample(
            logits, slots, table["temperature"], seed, positions, apply_temperature=False, is_drafting=False
        )

    return sample
