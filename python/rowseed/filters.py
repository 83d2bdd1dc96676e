"""The filters that stay out of the fused draw. Each returns a bitmask, for the `allowed` of the next or of `sample`.

They all take these arguments. `logits` is [B, V] or [B, T, V]. A filter's values and `temperature` are each a scalar,
a list or a [B] tensor. The filter sees the distribution of the `allowed` tokens at that temperature, and a greedy row
keeps its first token. A bad value inside a tensor leaves its row no token. `SamplingBatch.step` runs them in any order.
"""

from typing import Any

import torch
from torch import Tensor

from ._backends import BackendName, checked_name
from ._core import arguments, batch, ops
from ._core.arguments import Integers, Reals
from ._requests.samplers import SAMPLER_SETTINGS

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
        mass: at least 0; off from 1 up.

    Example:
        >>> rowseed.filters.typical(torch.tensor([[0.4, 0.2, 0.2, 0.2]]).log(), 0.5)  # all but the likeliest
        tensor([[14]], dtype=torch.int32)
    """
    return _narrow(batch.TYPICAL, logits, {"mass": ("typical_p", mass)}, temperature, allowed, backend)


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
        cutoff: from 0, which is off, to 1.

    Example:
        >>> rowseed.filters.epsilon(torch.tensor([[0.2, 0.5, 0.3]]).log(), 0.3)  # bits 1 and 2
        tensor([[6]], dtype=torch.int32)
    """
    return _narrow(batch.EPSILON, logits, {"cutoff": ("epsilon_cutoff", cutoff)}, temperature, allowed, backend)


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
        cutoff: from 0, which is off, to 1.

    Example:
        >>> rowseed.filters.eta(torch.tensor([[0.2, 0.5, 0.3]]).log(), 0.4)  # the limit is 0.23
        tensor([[6]], dtype=torch.int32)
    """
    return _narrow(batch.ETA, logits, {"cutoff": ("eta_cutoff", cutoff)}, temperature, allowed, backend)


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
        share: from 0, which is off, to 1.

    Example:
        >>> rowseed.filters.top_h(torch.tensor([[0.2, 0.5, 0.3]]).log(), 0.7)  # bits 1 and 2
        tensor([[6]], dtype=torch.int32)
    """
    return _narrow(batch.TOP_H, logits, {"share": ("top_h", share)}, temperature, allowed, backend)


def top_n_sigma(
    logits: Tensor, n: Reals, *, temperature: Reals = 1.0, allowed: Tensor | None = None, backend: BackendName = "auto"
) -> Tensor:
    """Keeps the logits within n standard deviations of the largest. No temperature but 0 changes the result.

    Args:
        n: off for 0 or less.

    Example:
        >>> rowseed.filters.top_n_sigma(torch.tensor([[0.2, 0.5, 0.3]]).log(), 1.5)  # bits 1 and 2
        tensor([[6]], dtype=torch.int32)
    """
    return _narrow(batch.TOP_N_SIGMA, logits, {"n": ("top_n_sigma", n)}, temperature, allowed, backend)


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
        seed: it and `offset` are those of the draw. The coin is independent of the draw's noise. Position t of
            [B, T, V] logits is at `offset + t`.
        probability: how often, from 0 to 1.
        threshold: from 0 to 1.

    Example:
        >>> rowseed.filters.xtc(torch.tensor([[0.2, 0.5, 0.3]]).log(), 42, 0, 1.0, 0.25)  # bits 0 and 2
        tensor([[5]], dtype=torch.int32)
    """
    given = {"probability": ("xtc_probability", probability), "threshold": ("xtc_threshold", threshold)}
    return _narrow(batch.XTC, logits, given, temperature, allowed, backend, seed, offset)


def _narrow(
    kind: int,
    logits: Any,
    given: dict[str, tuple[str, Any]],
    temperature: Any,
    allowed: Any,
    backend: Any,
    seed: Any = 0,
    offset: Any = 0,
) -> Tensor:
    """`given` has the setting and the value of each of the filter's arguments."""
    logits = arguments.detached(arguments.logits_with_positions(logits))
    call = arguments.make_batch(logits, (seed, offset, temperature, 0, 1.0, 0.0, "top_k_first"), allowed, None)
    table = {name: SAMPLER_SETTINGS[setting] for name, (setting, _) in given.items()}
    read = arguments.Columns(len(logits), logits.device, None).read(table, [value for _, value in given.values()])
    ones = logits.new_ones(len(logits), dtype=torch.float32)
    columns = [ones * (it.float() if isinstance(it, Tensor) else it) for it in read.values()]
    kinds = torch.where(columns[0] >= 1 if kind == batch.TYPICAL else columns[0] <= 0, batch.KEEP, kind * ones)
    for column, setting in zip(columns, table.values(), strict=True):
        kinds = torch.where((column >= setting.low) & (column <= setting.high), kinds, -1)
    stages = torch.stack([kinds, columns[0], columns[-1]], 1).masked_fill(kinds[:, None] < 0, -1)
    return torch.unflatten(ops.narrow(call, stages, checked_name(backend))[0], 0, logits.shape[:-1])
