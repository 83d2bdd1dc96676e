"""The backends, and the choice between them."""

import functools
import importlib
from collections.abc import Callable

import torch

from .protocol import Backend, BackendUnavailable

CPU_VARIANTS = ("avx512", "avx2", "portable")


def _loader(module: str, *arguments: str) -> Callable[[torch.device], Backend]:
    return lambda device: importlib.import_module(f"{__name__}.{module}").load(device, *arguments)


# A loader returns the backend for a device, or raises BackendUnavailable. Names with an underscore are private.
LOADERS = {
    "cpu": _loader("cpu"),
    "triton": _loader("triton"),
    "cuda": _loader("cuda"),
    "torch": _loader("reference"),
    **{f"_cpu_{variant}": _loader("cpu", variant) for variant in CPU_VARIANTS},
}

# Triton leads on GPUs for as long as the CUDA kernel has not been measured on one.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}


@functools.cache
def resolve(name: str, device: torch.device) -> str:
    """The name of the backend that `name` stands for on `device`."""
    if name != "auto":
        return name
    return next((tuned for tuned in _PREFERRED.get(device.type, ()) if why_not(tuned, device) is None), "torch")


def why_not(name: str, device: torch.device) -> str | None:
    try:
        LOADERS[name](device)
    except BackendUnavailable as reason:
        return str(reason)
    return None


@functools.cache
def choose(name: str, device: torch.device) -> Backend:
    try:
        return LOADERS[resolve(name, device)](device)
    except BackendUnavailable as reason:
        raise RuntimeError(f"backend {name!r} cannot run on {device}: {reason}") from None
