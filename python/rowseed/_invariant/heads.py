"""Which weights are the heads of batch-invariant models, so that `linear_logprobs` multiplies as the model does.

The mark is on the storage, so a detached weight has it too, and it ends with the weight.
"""

import weakref

import torch
from torch import Tensor, UntypedStorage

from . import kernels

_storages: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()
_ever_marked = False  # which a compiled graph can guard on


def mark(weight: Tensor) -> None:
    global _ever_marked
    _ever_marked = True
    _storages.add(weight.untyped_storage())


def is_marked(weight: Tensor) -> bool:
    try:
        return bool(_storages) and weight.is_cpu and weight.untyped_storage() in _storages
    except RuntimeError:  # a wrapper of torch.func has no storage
        return False


def capped(logits: Tensor, weight: Tensor, softcap: float) -> Tensor:
    """`softcap * tanh(logits / softcap)`, as the model with this head computes it."""
    tracing = torch.compiler.is_compiling()
    tanh = kernels.tanh if not tracing and is_marked(weight) else torch.tanh
    values = tanh(logits / softcap) * softcap
    if not (tracing and logits.is_cpu and _ever_marked):
        return values
    # A trace has no storage to look up, so an operator gives the values, and the traced ones only their gradient.
    return _capped(logits.detach(), weight.detach(), softcap) + (values - values.detach())  # type: ignore[no-any-return]


@torch.library.custom_op("rowseed::capped", mutates_args=())
def _capped(logits: Tensor, weight: Tensor, softcap: float) -> Tensor:
    return capped(logits, weight, softcap).contiguous()


_capped.register_fake(lambda logits, weight, softcap: logits.new_empty(logits.shape))
