"""What must hold of a tensor's memory before a kernel gets its pointer."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NO_TENSORS = frozenset((int, float, str, type(None)))  # `isinstance` is slow to say so


def _reach(value: Tensor) -> int | torch.SymInt:
    """How many bytes its storage must have."""
    if value.is_contiguous():
        return value.storage_offset() * value.itemsize + value.nbytes
    last = value.storage_offset() + sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    return (last + 1) * value.itemsize


def are_plain(values: Iterable[Any]) -> bool:
    """Whether each tensor among `values` is sure to hold its values behind its pointer.

    A subclass, a lazy negation, a lazy zero and the wrappers of `torch.func` do not, nor does a freed storage.
    """
    try:
        for value in values:
            if (kind := type(value)) is Tensor:
                storage = value.untyped_storage()
                if value.is_neg() or not storage.data_ptr() or storage.nbytes() < _reach(value):
                    return False
            elif kind not in _NO_TENSORS and isinstance(value, Tensor):
                return False
    except RuntimeError:  # a wrapper has no storage
        return False
    return True


def made_plain(value: Tensor) -> Tensor:
    """For what torch's dispatcher lets through. It unwraps subclasses, but resolves nothing lazy inside a list."""
    if value.is_neg() or value._is_zerotensor():
        return torch.empty_like(value).copy_(value)
    if value.numel() and (value.is_cpu or value.is_cuda) and value.untyped_storage().nbytes() < _reach(value):
        raise ValueError(f"a tensor of shape {list(value.shape)} has no values: its storage was freed or shrunk")
    return value


def may_overlap(out: Tensor, *others: Any) -> bool:
    """If so, a kernel could overwrite what a later row has yet to read. Two storages can share memory, as via NumPy."""
    if out.is_xla:  # type: ignore[attr-defined]  # XLA's tensors are values, with no address
        return False
    own = out.untyped_storage()
    start, stop = own.data_ptr(), own.data_ptr() + own.nbytes()
    for other in others:
        if type(other) not in _NO_TENSORS and isinstance(other, Tensor):
            storage = other.untyped_storage()
            if start - storage.nbytes() < storage.data_ptr() < stop:
                return True
    return False


def check_no_self_overlap(out: Tensor) -> None:
    """Two elements of a matrix meet if some steps along one axis go as far as some along the other."""
    (rows, columns), (row_step, column_step) = out.shape, out.stride()
    if (common := math.gcd(row_step, column_step)) and column_step // common < rows and row_step // common < columns:
        raise ValueError(f"the elements of out must not share memory, as they do with strides {out.stride()}")
