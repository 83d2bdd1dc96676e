"""The filters that stay out of the fused draw. Each returns a bitmask, for the `allowed` of the next or of `sample`.

A filter sees the distribution of the `allowed` tokens at its temperature, and a greedy row keeps its first token. A bad
value inside a tensor leaves its row no token. A `SamplingBatch` runs the filters in any order.
"""

from typing import Any

import torch
from torch import Tensor

from ._backends import BackendName, checked_name
from ._core import arguments, ops
from ._core.arguments import Integers, Reals
from ._core.requests import KEEP
from ._requests.samplers import FIELDS, SAMPLERS

__all__ = ["epsilon", "eta", "top_h", "top_n_sigma", "typical", "xtc"]


def typical(
    logits: Tensor,
    mass: Reals,
    *,
    temperature: Reals = 1.0,
    allowed: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Keeps the tokens whose surprisal is nearest to the entropy, until they have this probability.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        mass: at least 0; off from 1 up.
        temperature: at least 0: what the filter sees the logits at. It is a scalar, a list or a [B] tensor.
        allowed: the tokens that earlier filters or a grammar left: a bitmask, or a bool mask.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.filters.typical(torch.tensor([[0.4, 0.2, 0.2, 0.2]]).log(), 0.5)  # all but the likeliest
        tensor([[14]], dtype=torch.int32)
    """
    return _narrow("typical", logits, {"mass": mass}, temperature, allowed, backend)


def epsilon(
    logits: Tensor,
    cutoff: Reals,
    *,
    temperature: Reals = 1.0,
    allowed: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Keeps the tokens of at least this probability, and always the likeliest.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        cutoff: from 0, which is off, to 1.
        temperature: at least 0: what the filter sees the logits at. It is a scalar, a list or a [B] tensor.
        allowed: the tokens that earlier filters or a grammar left: a bitmask, or a bool mask.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.filters.epsilon(torch.tensor([[0.2, 0.5, 0.3]]).log(), 0.3)  # bits 1 and 2
        tensor([[6]], dtype=torch.int32)
    """
    return _narrow("epsilon", logits, {"cutoff": cutoff}, temperature, allowed, backend)


def eta(
    logits: Tensor,
    cutoff: Reals,
    *,
    temperature: Reals = 1.0,
    allowed: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """As `epsilon`, at the lesser of `cutoff` and `sqrt(cutoff) * exp(-entropy)`.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        cutoff: from 0, which is off, to 1.
        temperature: at least 0: what the filter sees the logits at. It is a scalar, a list or a [B] tensor.
        allowed: the tokens that earlier filters or a grammar left: a bitmask, or a bool mask.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.filters.eta(torch.tensor([[0.2, 0.5, 0.3]]).log(), 0.4)  # the limit is 0.23
        tensor([[6]], dtype=torch.int32)
    """
    return _narrow("eta", logits, {"cutoff": cutoff}, temperature, allowed, backend)


def top_h(
    logits: Tensor,
    share: Reals,
    *,
    temperature: Reals = 1.0,
    allowed: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Of the first 100 tokens, keeps those that hold at most this share of the 100's entropy, and always the first.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        share: from 0, which is off, to 1.
        temperature: at least 0: what the filter sees the logits at. It is a scalar, a list or a [B] tensor.
        allowed: the tokens that earlier filters or a grammar left: a bitmask, or a bool mask.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.filters.top_h(torch.tensor([[0.2, 0.5, 0.3]]).log(), 0.7)  # bits 1 and 2
        tensor([[6]], dtype=torch.int32)
    """
    return _narrow("top_h", logits, {"share": share}, temperature, allowed, backend)


def top_n_sigma(
    logits: Tensor, n: Reals, *, temperature: Reals = 1.0, allowed: Tensor | None = None, backend: BackendName = "auto"
) -> Tensor:
    """Keeps the logits within n standard deviations of the largest. No temperature but 0 changes the result.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        n: off for 0 or less.
        temperature: at least 0: what the filter sees the logits at. It is a scalar, a list or a [B] tensor.
        allowed: the tokens that earlier filters or a grammar left: a bitmask, or a bool mask.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.filters.top_n_sigma(torch.tensor([[0.2, 0.5, 0.3]]).log(), 1.5)  # bits 1 and 2
        tensor([[6]], dtype=torch.int32)
    """
    return _narrow("top_n_sigma", logits, {"n": n}, temperature, allowed, backend)


def xtc(
    logits: Tensor,
    seed: Integers,
    offset: Integers,
    probability: Reals,
    threshold: Reals,
    *,
    temperature: Reals = 1.0,
    allowed: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Now and then, drops all but the last of the tokens that have at least the probability `threshold`.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        seed: that of the draw. The coin is independent of the draw's noise.
        offset: that of the draw. Position t of [B, T, V] logits is at `offset + t`.
        probability: how often, from 0 to 1.
        threshold: from 0 to 1.
        temperature: at least 0: what the filter sees the logits at. It is a scalar, a list or a [B] tensor.
        allowed: the tokens that earlier filters or a grammar left: a bitmask, or a bool mask.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.filters.xtc(torch.tensor([[0.2, 0.5, 0.3]]).log(), 42, 0, 1.0, 0.25)  # bits 0 and 2
        tensor([[5]], dtype=torch.int32)
    """
    given = {"probability": probability, "threshold": threshold}
    return _narrow("xtc", logits, given, temperature, allowed, backend, seed, offset)


class _Switch:
    """Stands for a request in a filter's `is_on`, which reads one field. torch.compile cannot make a namespace."""

    def __init__(self, column: Tensor) -> None:
        self.column = column

    def __getattr__(self, field: str) -> Tensor:
        return self.column


def _narrow(
    name: str,
    logits: Any,
    given: dict[str, Any],
    temperature: Any,
    allowed: Any,
    backend: Any,
    seed: Any = 0,
    offset: Any = 0,
) -> Tensor:
    """`given` has the filter's own arguments, in the order of its columns."""
    logits, sampler = arguments.detached(arguments.logits_with_positions(logits)), SAMPLERS[name]
    call = arguments.make_batch(logits, (seed, offset, temperature, 0, 1.0, 0.0, "top_k_first"), allowed, None)
    table: dict[str, Any] = {own: FIELDS[field].setting for own, field in zip(given, sampler.columns, strict=True)}
    read = arguments.Columns(len(logits), logits.device, None).read(table, [*given.values()])
    ones = logits.new_ones(len(logits), dtype=torch.float32)
    columns = [ones * (it.float() if isinstance(it, Tensor) else it) for it in read.values()]
    kinds = torch.where(sampler.is_on(_Switch(columns[0])), sampler.stage * ones, KEEP)
    for column, setting in zip(columns, table.values(), strict=True):
        kinds = torch.where((column >= setting.low) & (column <= setting.high), kinds, -1)
    stages = torch.stack([kinds, columns[0], columns[-1]], 1).masked_fill(kinds[:, None] < 0, -1)
    return torch.unflatten(ops.narrow(call, stages, checked_name(backend))[0], 0, logits.shape[:-1])
