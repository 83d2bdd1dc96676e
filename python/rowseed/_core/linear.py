"""A call that starts from hidden states: its checks, and its way through the whole head or through the kept ids."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rowseed._invariant import heads

from . import arguments, autograd, values
from .arguments import INTEGER_DTYPES, LOGIT_DTYPES
from .batch import BLOCK, MAX_VOCAB, Batch
from .head import Head
from .kept_head import KeptLogits
from .settings import SETTINGS

_finite = values.real(-values.FLOAT32_MAX, values.FLOAT32_MAX, "finite")
_positive = values.real(2.0**-126, values.FLOAT32_MAX, "above 0 and finite, or None")


def make_head(hidden: Any, weight: Any, bias: Any, scale: Any, softcap: Any, dtype: Any, vocab: int | None) -> Head:
    """`vocab` is that of the whole row, if the weight has only a shard of it."""
    device = arguments.tensor("hidden", hidden, LOGIT_DTYPES).device
    if not hidden.dim() or not hidden.shape[-1]:
        raise ValueError(f"hidden must have shape [..., D] with D at least 1, got {list(hidden.shape)}")
    arguments.tensor("weight", weight, LOGIT_DTYPES, device, ("V", hidden.shape[-1]))
    if bias is not None:
        arguments.tensor("bias", bias, LOGIT_DTYPES, device, weight.shape[:1])
    if vocab is None:
        vocab = len(weight)
        if not 1 <= vocab <= MAX_VOCAB:
            raise ValueError(f"weight must have 1 to 2**22 = {MAX_VOCAB} rows, got {vocab}")
    if dtype is None:
        autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else torch.promote_types(hidden.dtype, weight.dtype)
    if dtype not in LOGIT_DTYPES:
        raise TypeError(f"dtype must be {' or '.join(map(str, LOGIT_DTYPES))}, or None, got {dtype!r}")
    softcap = None if softcap is None else _positive("softcap", softcap)
    return Head(weight, bias, _finite("logit_scale", scale), softcap, str(dtype).removeprefix("torch."), vocab)


def make_batch(
    hidden: Tensor, tokens: Any, settings: Sequence[Any], allowed: Any, index: Any, mode: Any, vocab: int
) -> Batch:
    """With one request for each hidden state, so that chunks can be cut anywhere. An index leads to its settings."""
    rows, device = hidden.shape[:-1], hidden.device
    count, requests = math.prod(rows), rows[0] if rows else 1
    columns = arguments.Columns(requests, device, index)
    read = columns.read(SETTINGS, settings)
    slots = requests if index is None else columns.slots
    index = torch.arange(requests, device=device) if index is None else index
    index = index[:, None].expand(requests, math.prod(rows[1:])).flatten()
    if allowed is not None:
        allowed = arguments.bitmask(allowed, rows, vocab, device)
        allowed = allowed.reshape(count, 1, allowed.shape[-1])
    flat = hidden.reshape(count, 1, hidden.shape[-1])
    batch = Batch(flat, read, allowed, index, slots, 0, arguments.mode_of(mode, read))
    return arguments.with_scored(batch, rows, tokens)


def without_derivative_by(temperature: Any, batch: Batch) -> Batch:
    if batch.mode and isinstance(temperature, Tensor) and temperature.requires_grad and torch.is_grad_enabled():
        message = "linear_logprobs has no derivative with respect to temperature: detach it, or divide hidden by it"
        return batch._replace(logits=batch.logits + autograd.NoDerivative.apply(message, temperature))
    return batch


def over_kept_ids(
    batch: Batch, head: Head, kept: Any, rows: Sequence[int], summed: Callable[[Tensor], Tensor] | None = None
) -> Batch:
    """An ordinary batch, whose logits are those of the kept ids alone. Sums of weights do not depend on the columns'
    order, and sorted ids keep the order of ties. On a shard, `summed` adds up the ranks' logits."""
    assert batch.scored is not None
    hidden, scored = batch.logits[:, 0], batch.scored[:, 0].long()
    arguments.tensor("kept_tokens", kept, INTEGER_DTYPES, hidden.device, (*rows, "width"))
    if not 1 <= (width := kept.shape[-1]) < MAX_VOCAB:
        raise ValueError(f"kept_tokens must have a width of at least 1 and under 2**22, got {width}")
    # The padding of one more column is where a scored token outside the set is sent.
    ids = torch.nn.functional.pad(kept.reshape(-1, width).long(), (1, 0), value=-1).sort().values
    live = (ids >= 0) & (ids != ids.roll(1, 1)) & (ids[:, -1:] < head.vocab)
    if batch.allowed is not None:
        words = batch.allowed[:, 0].gather(1, ids.clamp(0, head.vocab - 1) // BLOCK)
        live = live & (torch.bitwise_right_shift(words.long(), ids % BLOCK) & 1 == 1)
    own = ids - batch.first_id
    own = torch.where(live & (own >= 0) & (own < len(head.weight)), own, -1)
    logits = KeptLogits.apply(hidden, head.weight, head.bias, own, head.dtype)
    logits = (logits if summed is None else summed(logits)) * head.scale
    live = live & ~logits.isnan()  # dead either way, but tanh would turn its gradient of 0 into NaN
    if head.softcap is not None:
        logits = heads.capped(logits.masked_fill(~live, 0), head.weight, head.softcap)

    columns = torch.searchsorted(ids, scored.contiguous()).clamp(max=width)
    columns = torch.where(ids.gather(1, columns) == scored, columns, 0)
    columns = torch.where(scored < 0, -1, torch.where(scored < head.vocab, columns, width + 1))
    logits = logits.masked_fill(~live, -math.inf)
    return batch._replace(logits=logits[:, None], allowed=None, first_id=0, scored=columns[:, None])
