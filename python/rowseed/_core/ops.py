"""The operators: the one way from a checked call to a backend. Each allocates its results, for a backend to fill."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from rowseed import _backends
from rowseed._backends.protocol import StepBackend

from . import memory, staged
from .batch import BLOCK, SUMMARY_FIELDS, Batch, Outputs, Penalties
from .operator import Operator, is_eager, runs_bare
from .requests import Need, Requests
from .settings import DEFAULTS, PENALTIES, SETTINGS


class Ranks(Protocol):
    """The other holders of a sharded row."""

    def run(self, batch: Batch, outputs: Outputs, backend: str) -> None:
        """As `Backend.run` on the whole rows, with that backend for this rank's columns."""


WITH_LOGPROBS = "tokens logprobs ranks top_tokens top_logprobs"  # the fields of a `SampleResult`
_NO_OUTPUTS = Outputs()
_Shape = Callable[[int, int, int, int], tuple[int, ...]]  # from the logits' shape, and `top_n` or n

# The dtype of each field of `Outputs`, or None for the logits', and its shape.
_LAYOUTS: dict[str, tuple[torch.dtype | None, _Shape]] = {
    "tokens": (torch.int64, lambda B, T, V, n: (B * T,)),
    "accepted": (torch.int64, lambda B, T, V, n: (B,)),
    "logprobs": (torch.float32, lambda B, T, V, n: (B * T,)),
    "ranks": (torch.int64, lambda B, T, V, n: (B * T,)),
    "top_tokens": (torch.int64, lambda B, T, V, n: (B * T, n)),
    "top_logprobs": (torch.float32, lambda B, T, V, n: (B * T, n)),
    "margins": (torch.float32, lambda B, T, V, n: (B * T,)),
    "is_kept": (torch.int8, lambda B, T, V, n: (B * T,)),
    "counts": (torch.int64, lambda B, T, V, n: (B * T,)),
    "mask": (torch.int32, lambda B, T, V, n: (B * T, (V + BLOCK - 1) // BLOCK)),
    "filtered": (None, lambda B, T, V, n: (B * T, V)),
    "scores": (torch.float32, lambda B, T, V, n: (B, T, n)),
    "summary": (torch.float32, lambda B, T, V, n: (B, T, SUMMARY_FIELDS)),
    "entropy": (torch.float32, lambda B, T, V, n: (B, T)),
}


@functools.cache
def _fields(wanted: str) -> list[tuple[str, int, torch.dtype | None, _Shape]]:
    """The name, the place in `Outputs` and the layout of each."""
    return [(name, Outputs._fields.index(name), *_LAYOUTS[name]) for name in wanted.split()]


def allocate(batch: Batch, wanted: str, n: int, *unused: Any) -> list[Tensor]:
    logits, results = batch.logits, []
    B, T, V = logits.shape
    for name, _, dtype, shape in _fields(wanted):
        by_position = batch.drafts is not None and name == "tokens"
        results.append(logits.new_empty(*(B, T) if by_position else shape(B, T, V, n), dtype=dtype))
    return results


def _outputs(wanted: str, results: list[Tensor]) -> Outputs:
    filled = [*_NO_OUTPUTS]
    for number, field in enumerate(_fields(wanted)):
        filled[field[1]] = results[number]
    return Outputs(*filled)


def _run(batch: Batch, wanted: str, n: int, backend: str, ranks: Ranks | None = None) -> list[Tensor]:
    """The fields of `Outputs` that `wanted` names, in its order."""
    logits, results = batch.logits, allocate(batch, wanted, n)
    operation = _fields(wanted)[0][0] if ranks is None else "shards"
    if batch.drafts is None and batch.scored is None and logits.shape[1] > 1:
        operation = "positions"
    chosen = _backends.choose(backend, logits.device, operation, logits.dtype)
    if logits.numel():
        outputs = _outputs(wanted, results)
        chosen.run(batch, outputs) if ranks is None else ranks.run(batch, outputs, backend)
    return results


def _step(batch: Batch, wanted: str, n: int, backend: str, *requests: Any) -> list[Tensor]:
    """The same for a whole step. The fields of `Requests` come one by one, as an operator takes them."""
    results = allocate(batch, wanted, n)
    _fill_step(batch, Requests(*requests), _outputs(wanted, results), backend)
    return results


def _fill_step(batch: Batch, requests: Requests, outputs: Outputs, backend: str) -> None:
    logits = batch.logits
    fused = outputs.tokens is not None and outputs.margins is None and not requests.served & Need.LATE_EDITS
    chosen = _backends.choose(backend, logits.device, "step" if fused else "tokens", logits.dtype)
    if not logits.numel():
        return
    if fused and chosen.offers("step"):
        cast(StepBackend, chosen).step(batch, requests, outputs)
    else:
        staged.step(batch, requests, outputs, backend)


def _gradient(
    logits: Tensor,
    allowed: Tensor | None,
    scored: Tensor,
    summary: Tensor,
    pull: Tensor,
    push: Tensor,
    tilt: Tensor | None,
    first_id: int,
    backend: str,
) -> Tensor:
    batch = Batch(memory.made_plain(logits), DEFAULTS, allowed, first_id=first_id, scored=scored)
    if (grad := logits.new_empty(logits.shape)).numel():
        _backends.choose(backend, grad.device, "gradient", grad.dtype).gradient(batch, summary, pull, push, tilt, grad)
    return grad


def _apply_penalties(call: Penalties, backend: str) -> None:
    # The source is widened in here, where Inductor cannot drop the rounding of what made it.
    out, source = call.logits, call.source
    memory.check_no_self_overlap(out)
    if memory.may_overlap(out, source) and source is not None and source.dtype == out.dtype and source.is_set_to(out):
        call = call._replace(source=None)

    def apart(value: Any) -> Any:
        return value.clone() if memory.may_overlap(out, value) else value

    call = Penalties(out, {name: apart(column) for name, column in call.settings.items()}, *map(apart, call[2:]))
    chosen = _backends.choose(backend, out.device, "penalties", out.dtype)
    if out.numel():
        chosen.apply_penalties(call)
    torch.autograd.graph.increment_version(out)


def _allocate_narrowed(batch: Batch, *unused: Any) -> list[Tensor]:
    return allocate(batch, "mask logprobs", 0)  # the temperatures have the layout of log-probabilities


def _narrow(batch: Batch, stages: Tensor, backend: str) -> list[Tensor]:
    mask, temperatures = results = _allocate_narrowed(batch)
    chosen = _backends.choose(backend, mask.device, "narrow", batch.logits.dtype)
    if batch.logits.numel():
        chosen.narrow(batch, stages, mask, temperatures)
    return results


def _allocate_processed(batch: Batch, *unused: Any) -> list[Tensor]:
    return [batch.logits.new_empty(batch.logits.shape[::2], dtype=torch.float32)]


def _processed_logits(batch: Batch, backend: str, *requests: Any) -> list[Tensor]:
    results = _allocate_processed(batch)
    if batch.logits.numel():
        staged.processed_logits(batch, Requests(*requests), results[0], backend)
    return results


processed_logits = Operator("processed_logits", Batch, SETTINGS, _processed_logits, _allocate_processed)
narrow = Operator("narrow", Batch, SETTINGS, _narrow, _allocate_narrowed)
run = Operator("run", Batch, SETTINGS, _run, allocate)
step = Operator("step", Batch, SETTINGS, _step, allocate)
score = Operator("score", Batch, SETTINGS, _run, allocate)  # the same, but autograd.py gives it a backward pass
apply_penalties = Operator("apply_penalties", Penalties, PENALTIES, _apply_penalties, None)
# With no settings, its schema needs no lists. Those would rule out `is_grads_batched` and a vectorised jacobian.
_dispatched_gradient = torch.library.custom_op("rowseed::gradient", _gradient, mutates_args=())
_dispatched_gradient.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


def gradient(*arguments: Any) -> Tensor:
    """Takes the arguments of `_gradient`."""
    return (_gradient if runs_bare(arguments) else _dispatched_gradient)(*arguments)  # type: ignore[operator, no-any-return]


def sample_into(out: Tensor, batch: Batch, backend: str, requests: Requests | None = None) -> None:
    """The kernel writes to `out` itself where that is safe. With `requests`, it takes a whole step."""
    inputs = batch.logits, batch.allowed, batch.index, *batch.settings.values(), *(requests or ())
    direct = not out.is_xla and is_eager((out, *inputs))  # type: ignore[attr-defined]
    if direct and out.numel() and not memory.may_overlap(out, *inputs):
        if requests:
            _fill_step(batch, requests, Outputs(out), backend)
        else:
            _backends.choose(backend, out.device, "tokens", batch.logits.dtype).run(batch, Outputs(out))
        torch.autograd.graph.increment_version(out)
    else:
        out.copy_((step if requests else run)(batch, "tokens", 0, backend, *(requests or ()))[0])
