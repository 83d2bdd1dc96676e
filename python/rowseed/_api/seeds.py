"""Seeds made from other seeds."""

import hashlib
import struct
from typing import Any, overload

import torch
from torch import Tensor

from rowseed._backends.reference import stream
from rowseed._core import arguments, values
from rowseed._core.operator import tensor_of


@overload
def derive_seed(seed: int, *indices: int | str) -> int: ...  # type: ignore[overload-overlap]
@overload
def derive_seed(seed: int | Tensor, *indices: int | str | Tensor) -> Tensor: ...
def derive_seed(seed: int | Tensor, *indices: int | str | Tensor) -> int | Tensor:
    """A seed whose noise is independent of `seed`'s, and of that for any other indices.

    Args:
        seed: 64 bits, or an integer tensor.
        indices: each 64 bits, an integer tensor or text; applied in turn. Tensors broadcast, and give an int64 tensor.

    Returns:
        The signed int64 with the derived seed's bits, so it may be negative. For vLLM and SGLang, take
        `derived % 2**63`.

    Example:
        >>> seeds = rowseed.derive_seed(1234, 7, torch.arange(4))
        >>> seeds[3].item() == rowseed.derive_seed(rowseed.derive_seed(1234, 7), 3)
        True
    """
    derived = _word("seed", seed)
    for position, index in enumerate(indices):
        if isinstance(index, str):
            derived = derive_seed(derived, *_digest(index))
            continue
        word = _word(f"indices[{position}]", index)
        if isinstance(derived, Tensor) and isinstance(word, Tensor):
            if any(a != b and 1 not in (a, b) for a, b in zip(derived.shape[::-1], word.shape[::-1], strict=False)):
                raise ValueError(
                    f"indices[{position}] has shape {list(word.shape)}, which does not broadcast with the arguments "
                    f"before it, {list(derived.shape)}"
                )
            derived, word = torch.broadcast_tensors(derived, word)
        derived = (_traced if torch.compiler.is_compiling() else stream.derive_seed)(derived, word)
    return derived


def _digest(text: str) -> tuple[int, ...]:
    return struct.unpack_from("<2q", hashlib.sha256(text.encode()).digest())


_digest._dynamo_marked_constant = True  # type: ignore[attr-defined]  # `assume_constant_result`, without its slow import


def _word(name: str, value: int | Tensor) -> int | Tensor:
    if isinstance(value, Tensor):
        return arguments.tensor(name, value, arguments.INTEGER_DTYPES).to(torch.int64)
    return values.word64(name, value)


def _traced(seed: Any, index: Any) -> Any:
    """The compiler would take minutes to simplify ten rounds of Philox on a symbolic integer, so it never sees one."""
    tensors = [value for value in (seed, index) if isinstance(value, Tensor)]
    if tensors:
        seed, index = (
            v if isinstance(v, Tensor) else tensor_of([v], torch.int64, tensors[0].device)[0] for v in (seed, index)
        )
        return stream.derive_seed(seed, index)
    if all(torch.fx.experimental.symbolic_shapes.has_static_value(value) for value in (seed, index)):
        return stream.derive_seed(seed, index)
    low, high = _halves(seed, index)
    return (high - (1 << 31)) * (1 << 32) + low


@torch.library.custom_op("rowseed::derive_seed", mutates_args=())
def _halves(seed: int, index: int) -> tuple[int, int]:
    """Of the derived seed plus 2^63: a compiled graph can hold an unknown integer only as a size, never negative."""
    return divmod(int(stream.derive_seed(seed, index)) + (1 << 63), 1 << 32)[::-1]


@_halves.register_fake
def _(seed: Any, index: Any) -> Any:
    return tuple(torch.library.get_ctx().new_dynamic_size(max=(1 << 32) - 1) for _ in range(2))
