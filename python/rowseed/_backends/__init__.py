"""The backends, and the choice between them."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import torch

from . import self_check, spot_checks
from .protocol import Backend, BackendBroken, BackendUnavailable

BackendName = Literal["auto", "cpu", "triton", "cuda", "xla", "torch"]
CPU_VARIANTS = ("avx512", "avx2", "portable")


def _loader(module: str, *arguments: str) -> Callable[[torch.device], Backend]:
    return lambda device: importlib.import_module(f"{__name__}.{module}").load(device, *arguments)


# A loader returns the backend for a device, or raises BackendUnavailable. Names with an underscore are private.
LOADERS = {
    "cpu": _loader("cpu"),
    "triton": _loader("triton"),
    "cuda": _loader("cuda"),
    "xla": _loader("xla"),
    "torch": _loader("reference"),
    **{f"_cpu_{variant}": _loader("cpu", variant) for variant in CPU_VARIANTS},
}

# What `auto` tries for each operation, best first, before it settles for `torch`.
PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton"), "xla": ("xla",)}

_chosen: dict[tuple[str, torch.device, str], Backend] = {}
_passed: dict[tuple[str, torch.device], bool] = {}  # the results of self-checks
_spot_checked: set[tuple[str, torch.device, str]] = set()
_ON_GPUS = "cuda", "triton"


def checked_name(backend: Any) -> str:
    if not isinstance(backend, str) or (backend != "auto" and backend not in LOADERS):
        raise ValueError(f"backend must be one of {', '.join(map(repr, get_args(BackendName)))}, got {backend!r}")
    return backend


@functools.cache
def _load(name: str, device: torch.device) -> Backend:
    return LOADERS[name](device)


def why_not(name: str, device: torch.device) -> str | None:
    try:
        LOADERS[name](device)
    except BackendUnavailable as reason:
        return str(reason)
    return None


@contextlib.contextmanager
def _dropped_on_failure(name: str, device: torch.device) -> Iterator[None]:
    """From then on, `auto` passes over that backend on that device. One that is only absent brings no warning."""
    try:
        yield
    except BackendUnavailable as reason:
        _passed[name, device] = False
        _chosen.clear()
        if isinstance(reason, BackendBroken):
            warnings.warn(f"rowseed drops its {name!r} backend on {device}: {reason}", RuntimeWarning, stacklevel=1)


def check(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Runs a backend's self-check, unless it has been dropped."""
    if _passed.get((name, device), True):
        with _dropped_on_failure(name, device):
            self_check.verify(lambda: _load(name, device), device, dtype, brief=name not in _ON_GPUS)
            _passed[name, device] = True


def _lacks_spot_check(name: str, device: torch.device, operation: str) -> bool:
    return name in _ON_GPUS and operation in spot_checks.CALLS and (name, device, operation) not in _spot_checked


def resolve(name: str, device: torch.device, operation: str = "tokens", dtype: torch.dtype = torch.bfloat16) -> str:
    """The name of the backend that does an operation when `name` is asked for. `dtype` is for a self-check."""
    if name != "auto":
        if _load(name, device).offers(operation):
            return name
        return "torch" if name == "xla" or operation == "step" else "triton"
    for tuned in PREFERRED.get(device.type, ()):
        if (tuned, device) not in _passed and not self_check.must_wait(device):
            check(tuned, device, dtype)
        with _dropped_on_failure(tuned, device):
            if _passed.get((tuned, device), True) and _load(tuned, device).offers(operation):
                if _lacks_spot_check(tuned, device, operation) and not self_check.must_wait(device):
                    self_check.verify_operation(_load(tuned, device), operation, device, dtype)
                    _spot_checked.add((tuned, device, operation))
                return tuned
    return "torch"


def choose(name: str, device: torch.device, operation: str = "tokens", dtype: torch.dtype = torch.bfloat16) -> Backend:
    if backend := _chosen.get((name, device, operation)):
        return backend
    resolved = name
    try:
        resolved = resolve(name, device, operation, dtype)
        backend = _load(resolved, device)
    except BackendUnavailable as reason:
        who = repr(name) if resolved == name else f"{name!r} leaves this operation to {resolved!r}, which"
        raise RuntimeError(f"backend {who} cannot run on {device}: {reason}") from None
    checked = (resolved, device) in _passed and not _lacks_spot_check(resolved, device, operation)
    if name != "auto" or resolved == "torch" or checked:
        _chosen[name, device, operation] = backend
    elif device.type != "cpu":
        raise RuntimeError(
            f"rowseed has not checked its {resolved!r} backend on {device}, and cannot inside a capture or a trace: "
            "call rowseed.warm_up before it"
        )
    return backend
