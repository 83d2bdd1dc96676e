"""The part of vLLM's sampler that runs natively on a CPU from its official wheel."""

import contextlib
from collections.abc import Iterator

import torch
import vllm
import vllm.v1.worker.cpu.shm  # gives the model runner's buffers their CPU form
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.states import RequestState

from rowseed import SamplingParams
from rowseed.integrations._vllm.sampler import RowseedSampler

from ..timing import Contender
from ..workloads import TOP_K, TOP_K_TOP_P, TOP_P
from . import OFFSET

ABOUT = (
    "vLLM's torch fallback for top-k and top-p, with no draw, beside the plugin's whole step. vLLM's usual sampler is "
    "Triton code, and its CPU draw is C++ that the official wheel lacks: neither runs natively here."
)
SETTINGS = (TOP_K_TOP_P, TOP_P, TOP_K)
TARGET = None


@contextlib.contextmanager
def steps(params: list[SamplingParams], vocab: int) -> Iterator[dict[str, Contender]]:
    rows, cpu = len(params), torch.device("cpu")
    sampler = RowseedSampler(
        vllm_config=vllm.config.VllmConfig(),
        max_num_reqs=rows,
        vocab_size=vocab,
        device=cpu,
        req_states=RequestState(rows, 2 * OFFSET, rows, 0, vocab, cpu),
        logprobs_mode="raw_logprobs",
    )
    for slot, p in enumerate(params):
        sampler.add_request(slot, vllm.SamplingParams(seed=p.seed, top_k=p.top_k, top_p=p.top_p))
    sampler.apply_staged_writes()
    slots, positions, zeros = torch.arange(rows), torch.full((rows,), OFFSET - 1), torch.zeros(rows, dtype=torch.int32)
    layout = (slots, slots, slots.numpy(), positions, zeros, zeros, positions.numpy() + 1)

    def filters(logits: torch.Tensor) -> object:
        top_k, top_p = sampler.sampling_states.get_top_k_top_p(slots, slots.numpy())
        return apply_top_k_top_p_pytorch(logits, top_k, top_p, allow_cpu_sync=True)

    yield {"engine": filters, "rowseed": lambda logits: sampler.sample(logits, *layout)[0]}
