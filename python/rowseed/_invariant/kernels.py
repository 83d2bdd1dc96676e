"""The kernels of csrc/invariant, as differentiable functions. Their gradients come from torch's own operators."""

import functools
import importlib
import platform
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional


@functools.cache
def native() -> ModuleType:
    """The best build for this processor, of those that give the plainest one's bits on a trial."""
    *others, plainest = importlib.import_module("rowseed._native.builds").invariant.split()
    for variant in others:
        if all(map(torch.equal, _trial(build(variant)), _trial(build(plainest)))):
            return build(variant)
        warnings.warn(f"the {variant} build of batch_invariant gives wrong bits here, and is left out", stacklevel=1)
    return build(plainest)


def _trial(module: ModuleType) -> Iterator[Tensor]:
    """Each kernel in each dtype, on sizes that have whole tiles and ragged ones."""
    values = torch.randn(55, 800, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    for x in values, values.bfloat16(), values.half():
        yield from (
            module.linear(x[:rows], weight, x[0, :55]) for rows in (1, 19) for weight in (x, x.T.contiguous().T)
        )
        heads = x[:, :78].reshape(1, 55, 6, 13).transpose(1, 2)
        yield module.attention(heads, heads[:, :2], heads[:, 2:4], x[None, None, :, :55] > -1, 0.3, 2.0)
        yield from (module.mean(x), module.norm(x, x[0], x[1], 1e-5, True), module.rsqrt(x[0].abs()))
        for name in "sin", "cos", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh":
            yield getattr(module, name)(x[0])


def is_slow() -> bool:
    """x86's portable build has no fused multiply-add, and calls libm for each."""
    return native().__name__.endswith("portable") and platform.machine() == "x86_64"


def build(variant: str) -> ModuleType:
    from rowseed._backends.cpu import openmp  # here, since the core imports this module

    module = importlib.import_module(f"rowseed._native.invariant_{variant}")
    openmp.lend_to(module)
    return module


class _Kernel(torch.autograd.Function):
    """A kernel's value, with the gradient of `stock`, which the backward pass runs on the same arguments."""

    @staticmethod
    def forward(ctx: Any, name: str, stock: Callable[..., Tensor], *arguments: Any) -> Any:
        ctx.stock, ctx.others = stock, [None if isinstance(it, Tensor) else it for it in arguments]
        ctx.save_for_backward(*(it if isinstance(it, Tensor) else None for it in arguments))
        return getattr(native(), name)(*arguments)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        saved = zip(ctx.saved_tensors, ctx.others, needs, strict=True)
        arguments = [other if it is None else it.detach().requires_grad_(needed) for it, other, needed in saved]
        with torch.enable_grad():
            output = ctx.stock(*arguments)
        grads = iter(
            torch.autograd.grad(output, [it for it, needed in zip(arguments, needs, strict=True) if needed], grad)
        )
        return None, None, *(next(grads) if needed else None for needed in needs)


class _Linear(torch.autograd.Function):
    """Apart from the other kernels, since its gradient needs no second forward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return native().linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
        grad_weight = rows.T @ x.reshape(-1, x.shape[-1]) if needs[1] else None
        return grad @ weight if needs[0] else None, grad_weight, rows.sum(0) if needs[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return (_Linear.apply if torch.is_grad_enabled() else native().linear)(x, weight, bias)


def _kernel(name: str, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return _Kernel.apply(name, stock, *arguments)
        return getattr(native(), name)(*arguments)

    return call


def _stock_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, centred: bool) -> Tensor:
    if centred:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)
    return functional.rms_norm(x, x.shape[-1:], weight, epsilon)


def _stock_attention(query: Tensor, key: Tensor, value: Tensor, sees: Tensor, scale: float, softcap: float) -> Tensor:
    key, value = (it.repeat_interleave(query.shape[1] // it.shape[1], 1).to(query.dtype) for it in (key, value))
    if not softcap:
        return functional.scaled_dot_product_attention(query, key, value, sees, scale=scale).transpose(1, 2)
    scores = (query @ key.mT * (scale / softcap)).tanh() * softcap
    weights = scores.masked_fill(~sees, torch.finfo(scores.dtype).min).softmax(-1) * sees
    return (weights @ value).transpose(1, 2)


attention = _kernel("attention", _stock_attention)
norm = _kernel("norm", _stock_norm)
mean = _kernel("mean", lambda x: x.mean(-1, keepdim=True))
sin = _kernel("sin", torch.sin)
cos = _kernel("cos", torch.cos)
tanh = _kernel("tanh", torch.tanh)
rsqrt = _kernel("rsqrt", torch.rsqrt)
sigmoid = _kernel("sigmoid", torch.sigmoid)
silu = _kernel("silu", functional.silu)
gelu = _kernel("gelu", functional.gelu)
gelu_tanh = _kernel("gelu_tanh", functools.partial(functional.gelu, approximate="tanh"))
