"""Peak memory beyond what a call is given."""

import ctypes
import dataclasses
import functools
import multiprocessing
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

import rowseed
from rowseed._backends import BackendName

from .session import TOP_5, rowseed_call
from .workloads import HARD_SETTINGS, USUAL_SETTINGS, Unavailable, Workload

RESOLUTION = 256 << 10  # Linux counts resident pages in batches
SAMPLING_CASES = (*USUAL_SETTINGS, *HARD_SETTINGS, TOP_5)
_Result = TypeVar("_Result")


def sample_every_way(logits: Tensor, backend: BackendName = "auto", settings: Sequence[str] = SAMPLING_CASES) -> None:
    for setting in settings:
        rowseed_call(setting, len(logits), logits.device, backend)(logits)


def torch_logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0]


def gradient(logprobs: Callable[[Tensor, Tensor], Tensor], logits: Tensor) -> Tensor:
    """A trainer's forward and backward pass."""
    leaf = logits.detach().requires_grad_()
    tokens = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return torch.autograd.grad(logprobs(leaf, tokens).sum(), leaf)[0]


rowseed_gradient = functools.partial(gradient, rowseed.logprobs)
torch_gradient = functools.partial(gradient, torch_logprobs)


def gpu_peak(work: Callable[[Tensor], object], logits: Tensor) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work(logits)
    return torch.cuda.max_memory_allocated() - before


def cpu_peak(work: Callable[[Tensor], object], workload: Workload) -> int:
    return in_a_new_process(functools.partial(_resident_rise, work, workload))


def in_a_new_process(measure: Callable[[], _Result]) -> _Result:
    """It has no scratch left from earlier calls."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
        return pool.submit(measure).result()


def _resident_rise(work: Callable[[Tensor], object], workload: Workload) -> int:
    work(dataclasses.replace(workload, batch=6, vocab=512).logits())  # pages in the code
    rows = dataclasses.replace(workload, batch=min(workload.batch, 32)).logits()
    logits = rows[torch.arange(workload.batch) % len(rows)]
    return peak_rise(lambda: work(logits))


def peak_rise(work: Callable[[], object]) -> int:
    """In resident bytes, native allocations included."""
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    except (OSError, AttributeError) as error:
        raise Unavailable(f"it needs Linux with glibc: {error}") from None
    before = _peak_resident()
    work()
    return max(0, _peak_resident() - before)


def _peak_resident() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
