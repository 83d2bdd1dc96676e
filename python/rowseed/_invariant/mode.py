"""Inside `InvariantMode`, each torch function that gives floats is exact, or is replaced by a kernel, or is refused.

The check is made on every call, so it also holds for an adapter or a hook that a model gains later.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from . import kernels

# These only make, move or choose values.
_MOVES = """__get__ __set__ __getitem__ __setitem__ __deepcopy__ arange as_tensor cat chunk clone concat concatenate
    contiguous copy_ cpu detach embedding empty empty_like expand expand_as eye fill_ flatten full full_like gather
    index_copy_ index_select masked_fill masked_fill_ narrow new_empty new_full new_ones new_zeros numel ones ones_like
    pad permute repeat repeat_interleave requires_grad_ reshape retain_grad roll size split squeeze stack t
    take_along_dim tensor transpose unbind unflatten unsqueeze view view_as where zero_ zeros zeros_like abs clamp clip
    neg __neg__ relu"""
# These round each value once, as IEEE 754 says. With a keyword, such as `alpha`, they may round twice.
_ROUNDS_ONCE = """add add_ __add__ __iadd__ __radd__ sub sub_ __sub__ __isub__ __rsub__ mul mul_ __mul__ __imul__
    __rmul__ div div_ __truediv__ __itruediv__ square"""
_CASTS = "to type type_as float bfloat16 half double"
_LOSS = "cross_entropy"  # for `labels`. It comes after the logits, and is a mean over the batch in any case.
_WITH_ANY_ARGUMENTS = frozenset(f"{_MOVES} {_CASTS} {_LOSS}".split())
_WITHOUT_KEYWORDS = _WITH_ANY_ARGUMENTS | frozenset(_ROUNDS_ONCE.split())


def refusal(what: str) -> ValueError:
    return ValueError(f"batch_invariant does not cover {what}")


# Each of these takes the arguments of a torch function, and gives None for those that it does not cover.


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, **scales: Any) -> Tensor | None:
    return None if scales or bias.dim() != 1 else kernels.linear(x, weight.T, bias)


def _matmul(a: Tensor, b: Tensor) -> Tensor | None:
    """Only with one term, as earlier releases of transformers make the rotary angles."""
    return a * b if min(a.dim(), b.dim()) > 1 and a.shape[-1] == b.shape[-2] == 1 else None


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    if others or dim not in (-1, x.dim() - 1):
        return None
    return kernels.mean(x) if keepdim else kernels.mean(x)[..., 0]


def _power(x: Any, exponent: Any) -> Tensor | None:
    if isinstance(exponent, Tensor) or exponent not in (2, 3) or not x.is_floating_point():
        return None
    return x * x if exponent == 2 else x * x * x  # type: ignore[no-any-return]


def _layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor | None:
    return kernels.norm(x, weight, bias, eps, True) if len(shape) == 1 else None


def _rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Tensor | None:
    return kernels.norm(x, weight, None, eps, False) if len(shape) == 1 and eps is not None else None


def _silu(x: Tensor, inplace: bool = False) -> Tensor | None:
    return None if inplace else kernels.silu(x)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return kernels.gelu_tanh(x) if approximate == "tanh" else kernels.gelu(x)


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and p:
        raise refusal("dropout, whose draws depend on the batch: call model.eval(), or set each dropout to 0")
    return x


_REPLACED: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: kernels.linear,
    torch.addmm: _addmm,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.silu: _silu,
    functional.gelu: _gelu,
    functional.dropout: _dropout,
    Tensor.__pow__: _power,
}
for _owner in torch, Tensor:
    _REPLACED |= {_owner.mean: _mean, _owner.pow: _power, _owner.matmul: _matmul}
    _REPLACED |= {getattr(_owner, name): getattr(kernels, name) for name in ("sin", "cos", "tanh", "rsqrt", "sigmoid")}


class InvariantMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if not kwargs:
            if name in _WITHOUT_KEYWORDS:
                return function(*args)
            kwargs = {}
        elif name in _WITH_ANY_ARGUMENTS:
            return function(*args, **kwargs)
        if (replacement := _REPLACED.get(function)) and (replaced := replacement(*args, **kwargs)) is not None:
            return replaced
        result = function(*args, **kwargs)
        # With no result, it has written to an argument, as a fused kernel does. What NumPy does is out of sight.
        if _has_floats((*args, *kwargs.values()) if result is None or isinstance(result, np.ndarray) else result):
            keywords = f" with {', '.join(kwargs)}" if name in _WITHOUT_KEYWORDS else ""
            raise refusal(f"the operation {name}{keywords}")
        return result


class Unseen(TorchDispatchMode):
    """Notes what TorchScript or an extension computes past `InvariantMode`. It is too slow for more than a trial."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The mode steps aside while it handles a call.
        unseen = is_active() and not torch._C._is_torch_function_all_disabled()
        with torch._C.DisableTorchFunction():
            result = function(*args, **kwargs or {})
            if unseen and _has_floats(result):
                self.names.append(function.__name__)
        return result


def is_active() -> bool:
    return isinstance(torch.overrides._get_current_function_mode(), InvariantMode)


def _has_floats(values: Any) -> bool:
    if isinstance(values, tuple | list):
        return any(map(_has_floats, values))
    return isinstance(values, Tensor) and (values.is_floating_point() or values.is_complex())
