"""The head for a few given ids a token, which is all that a replayed kept set needs of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rowseed._invariant import heads, kernels

_GATHERED = 1 << 21  # weights at once on a CPU, so that they are still in its cache for their products
_GATHERED_ELSEWHERE = 1 << 25  # an accelerator wants few launches


@torch.library.custom_op("rowseed::kept_logits", mutates_args=())
def _products(hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, dtype: torch.dtype) -> Tensor:
    (count, width), depth = ids.shape, weight.shape[1]
    logits = hidden.new_zeros((count, width, 1), dtype=dtype)
    if not len(weight) or not ids.numel():
        return logits[..., 0].contiguous()
    step = max(1, (_GATHERED if hidden.is_cpu else _GATHERED_ELSEWHERE) // max(width * depth, 1))
    safe, vectors = ids.clamp(min=0), hidden.to(dtype)[..., None]
    if bias is not None:
        logits[..., 0] = bias[safe]
    gathered = weight.new_empty((min(step, count) * width, depth))
    cast = gathered if weight.dtype == dtype else torch.empty_like(gathered, dtype=dtype)
    for start in range(0, count, step):
        chunk = safe[start : start + step]
        torch.index_select(weight, 0, chunk.flatten(), out=gathered[: chunk.numel()])
        rows = cast[: chunk.numel()].copy_(gathered[: chunk.numel()]).view(*chunk.shape, depth)
        if heads.is_marked(weight):
            for token, own in enumerate(rows, start):
                logits[token, :, 0] = kernels.native().linear(vectors[token, :, 0], own, logits[token, :, 0])
        else:
            logits[start : start + step].baddbmm_(rows, vectors[start : start + step])
    return logits[..., 0].masked_fill(ids < 0, 0)


_products.register_fake(lambda hidden, weight, bias, ids, dtype: hidden.new_empty(ids.shape, dtype=dtype))


def _weighted_sums(rows: Tensor, picks: Tensor, factors: Tensor, starts: Tensor | None = None) -> Tensor:
    """`embedding_bag` adds scaled rows in a fixed order, and never holds the [N, K, D] products."""
    with torch.autocast(rows.device.type, enabled=False):
        return embedding_bag(picks, rows, starts, mode="sum", per_sample_weights=factors.to(rows.dtype))


class KeptLogits(torch.autograd.Function):
    """`hidden[n] @ weight[ids[n, k]] + bias[ids[n, k]]`, as [N, K]. A negative id gives 0, and has no gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return _products(hidden, weight, bias, ids, dtype)  # type: ignore[no-any-return]

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4])

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, ids = ctx.saved_tensors
        if not len(weight) or not ids.numel():
            return torch.zeros_like(hidden), torch.zeros_like(weight), bias if bias is None else bias * 0, None, None
        grad, by_hidden, by_weight, by_bias = incoming.masked_fill(ids < 0, 0), None, None, None
        if ctx.needs_input_grad[0]:
            by_hidden = _weighted_sums(weight, ids.clamp(min=0), grad).to(hidden.dtype)
        if any(ctx.needs_input_grad[1:3]):
            # A bag for each id holds the tokens that kept it. Entries with no gradient go to spare bags, as their
            # states may be NaN. A GPU sums a bag serially, so each token has a spare one of its own.
            vocab, numbers = len(weight), torch.arange(len(weight) + len(ids), device=ids.device)
            bags, order = torch.where(grad == 0, numbers[vocab:, None], ids).flatten().sort(stable=True)
            starts = torch.searchsorted(bags, numbers)
            picks, factors = order // ids.shape[1], grad.flatten()[order]
            if ctx.needs_input_grad[1]:
                by_weight = _weighted_sums(hidden.to(weight.dtype), picks, factors, starts)[:vocab]
            if ctx.needs_input_grad[2]:
                by_bias = _weighted_sums(bias.new_ones(len(hidden), 1), picks, factors, starts)[:vocab, 0]
        return by_hidden, by_weight, by_bias, None, None
