"""Rotary frequencies that are the same on every processor, and for every batch."""

import decimal
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rowseed._invariant.mode import refusal


class _ExactPowers(TorchFunctionMode):
    """`base ** tensor`, in decimal arithmetic. The last bit of torch's depends on the instruction set."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.__rpow__:
            return function(*args, **kwargs or {})
        exponents, base = args[0], decimal.Decimal(args[1])
        powers = [decimal.Context(prec=30).power(base, decimal.Decimal(it)) for it in exponents.flatten().tolist()]
        return exponents.new_tensor([float(power) for power in powers]).view_as(exponents)


def exact_frequencies(module: nn.Module) -> dict[str, Tensor]:
    """New values for the buffers of a rotary embedding. Those that a user has changed stay, as weights do."""
    kinds = getattr(module, "rope_type", None)
    if kinds is None or not hasattr(module, "config") or next(module.children(), None) is not None:
        return {}
    for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
        if "dynamic" in kind or kind == "longrope":
            raise refusal(f"the rotary embedding {kind!r}, whose frequencies follow the batch's longest row")
    with _ExactPowers():
        fresh = dict(type(module)(module.config).named_buffers())
    pairs = [(name, old, fresh[name].to(old.dtype)) for name, old in module.named_buffers() if name in fresh]
    return {name: new for name, old, new in pairs if old.shape == new.shape and torch.allclose(old, new, 1e-5, 0)}
