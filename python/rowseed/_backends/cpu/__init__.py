"""The `cpu` backend: the C++ kernels, built once for each instruction set."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from rowseed._backends.protocol import Backend, BackendBroken, BackendUnavailable
from rowseed._core.batch import Batch, Outputs, Penalties
from rowseed._core.requests import Requests

from . import openmp


class CpuBackend:
    """A `StepBackend`. `run` and `step` return the routes that their rows took, as in csrc/cpu/routes.h."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module
        openmp.lend_to(module)

    def offers(self, operation: str) -> bool:
        return True

    def run(self, batch: Batch, outputs: Outputs) -> object:
        return self.module.run(torch.get_num_threads(), batch, outputs)

    def step(self, batch: Batch, requests: Requests, outputs: Outputs) -> object:
        return self.module.step(torch.get_num_threads(), batch, requests, outputs)

    def gradient(
        self, batch: Batch, summary: Tensor, pull: Tensor, push: Tensor, tilt: Tensor | None, grad: Tensor
    ) -> object:
        return self.module.gradient(torch.get_num_threads(), batch, summary, pull, push, tilt, grad)

    def apply_penalties(self, penalties: Penalties) -> object:
        return self.module.apply_penalties(torch.get_num_threads(), penalties)

    def narrow(self, batch: Batch, stages: Tensor, mask: Tensor, temperatures: Tensor) -> object:
        return self.module.narrow(torch.get_num_threads(), batch, stages, mask, temperatures)

    def penalise_repeats(
        self, logits: Tensor, history: Tensor, values: Tensor, breakers: Tensor, entries: Tensor
    ) -> object:
        return self.module.penalise_repeats(torch.get_num_threads(), logits, history, values, breakers, entries)


def _extension(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"rowseed._native.{name}")
    except ImportError as error:
        raise BackendBroken(f"its extension did not load: {error}") from None


def load(device: torch.device, variant: str | None = None) -> Backend:
    if device.type != "cpu":
        raise BackendUnavailable("it takes tensors on the CPU")
    runnable = _extension("builds").cpu.split()
    if variant is not None and variant not in runnable:
        raise BackendUnavailable(f"this processor has no {variant}, or this install has no such build")
    return CpuBackend(_extension(f"cpu_{variant or runnable[0]}"))
