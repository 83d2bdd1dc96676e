"""The derivative of log-probabilities and entropy, for whole and sharded rows. One that is not offered raises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import ops
from .batch import RAW, SCALE, TOTAL, Batch
from .constants import GREEDY_BELOW, NATS_PER_UNIT
from .operator import LIBRARY


def score(
    batch: Batch, temperature: Any, with_entropy: bool, backend: str, ranks: ops.Ranks | None = None
) -> Sequence[Tensor]:
    """The outputs `scores`, `summary` and any `entropy`. `temperature` is as the caller gave it."""
    transformed = torch._C._are_functorch_transforms_active()  # its wrappers may hide `requires_grad`
    has_tangents = forward_ad._current_level >= 0
    scaled_by_tensor = batch.mode != RAW and isinstance(temperature, Tensor)
    if scaled_by_tensor and (transformed or has_tangents or (temperature.requires_grad and torch.is_grad_enabled())):
        batch = batch._replace(logits=_tied_to(temperature, batch, sharded=ranks is not None))
    # Under vmap, torch cannot say whether a tensor has a tangent.
    if has_tangents and (_under("Vmap") or forward_ad.unpack_dual(batch.logits).tangent is not None):
        raise NotImplementedError("log-probabilities have no forward-mode derivative, such as jvp: use grad or vjp")
    assert batch.scored is not None
    arguments = "scores summary entropy" if with_entropy else "scores summary", batch.scored.shape[2], backend, ranks
    eager_grad = batch.logits.requires_grad and not torch.compiler.is_compiling()
    if (transformed or eager_grad) and not _under("Functionalize"):  # which takes no `autograd.Function`
        return _Logprobs.apply(batch.logits, batch, *arguments)  # type: ignore[no-any-return]
    return ops.score(batch, *arguments)


def _under(transform: str) -> bool:
    """Whether an eager call is inside that transform of `torch.func`."""
    stack = None if torch.compiler.is_compiling() else torch._C._functorch.get_interpreter_stack()
    return any(level.key().name == transform for level in stack or ())


def _tied_to(temperature: Tensor, batch: Batch, sharded: bool) -> Tensor:
    """The same logits, through which the temperature gets its derivative.

    Only logits / t matters. So a change from t0 to t acts as adding logits * (t0 / t - 1), which is 0 at t0.
    """
    if sharded:  # a rank would get only its own columns' share
        advice = "with respect to temperature: detach it, or divide the logits by it"
        return batch.logits + NoDerivative.apply(f"sharded log-probabilities have no derivative {advice}", temperature)  # type: ignore[no-any-return]
    if batch.index is not None and temperature.dim():
        temperature = temperature[batch.index.long().clamp(0, len(temperature) - 1)]
    temperature = temperature.float().reshape(-1, 1, 1)
    temperature = torch.where((temperature >= GREEDY_BELOW) & temperature.isfinite(), temperature, 1)
    finite = batch.logits.detach().nan_to_num(0, 0, 0)
    return batch.logits + finite * (temperature.detach() / temperature - 1)


def _save(ctx: Any, batch: Batch, backend: str, scores: Tensor, summary: Tensor, *entropy: Tensor) -> None:
    ctx.mark_non_differentiable(summary)
    ctx.save_for_backward(batch.logits, batch.allowed, batch.scored, scores.isfinite(), summary)
    ctx.first_id, ctx.backend = batch.first_id, backend


def pull_and_push(
    scored: Tensor, finite: Tensor, summary: Tensor, by_scores: Tensor, by_entropy: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """What `Backend.gradient` needs of each row: the ids with a gradient, the summary, and the pull, push and tilt of
    "Their gradient" in docs/stream.md. The summary is of the whole row, so a part of the row needs nothing else."""
    scored, slope = scored.to(torch.int64).masked_fill(~finite, -1), summary[..., SCALE] * NATS_PER_UNIT
    pull, tilt = (by_scores * slope[..., None]).masked_fill(scored < 0, 0), None
    if by_entropy is not None:
        tilt = (by_entropy * slope * NATS_PER_UNIT / summary[..., TOTAL]).masked_fill(slope == 0, 0)
    return scored, summary, pull, -pull.sum(-1) / summary[..., TOTAL], tilt


def last_derivative(grad: Tensor, *sources: Tensor) -> Tensor:
    """The same gradient, which raises if the caller goes on to differentiate it."""
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return grad - NoDerivative.apply("log-probabilities have no second derivative", *sources)  # type: ignore[no-any-return]
    return grad


def _backward(ctx: Any, by_scores: Tensor, by_summary: Tensor, *by_entropy: Tensor) -> Tensor:
    logits, allowed, *saved = ctx.saved_tensors
    with torch.no_grad():
        by_row = pull_and_push(*saved, by_scores, *by_entropy)  # type: ignore[call-arg]
        grad = ops.gradient(logits, allowed, *by_row, ctx.first_id, ctx.backend)
    return last_derivative(grad, logits, by_scores, *by_entropy)


class _Logprobs(torch.autograd.Function):
    """For eager calls. Unlike an operator's own rule, this works under `torch.func` and on XLA."""

    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, batch: Batch, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(ops.score(batch._replace(logits=logits), *arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        logits, batch, _, _, backend, _ = inputs
        _save(ctx, batch._replace(logits=logits), backend, *output)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, *incoming), None, None, None, None, None


class NoDerivative(torch.autograd.Function):
    """A zero that raises if a derivative with respect to any of some tensors is taken through it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, *tensors: Tensor) -> Tensor:
        return tensors[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> None:
        raise NotImplementedError(ctx.message)


def _save_traced(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    batch, _, _, backend, _ = ops.score.unpack(*inputs)
    _save(ctx, batch, backend, *output)


def _backward_traced(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    # No other argument has a gradient, but a list must get a list back.
    others = [[None] * len(needs) if isinstance(needs, list) else None for needs in ctx.needs_input_grad[1:]]
    return _backward(ctx, *incoming), *others


torch.library.register_autograd(ops.score.registered, _backward_traced, setup_context=_save_traced, lib=LIBRARY)
