"""The attention kernel, as one of transformers' attention implementations."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from rowseed._invariant import kernels
from rowseed._invariant.mode import refusal

NAME = "rowseed_batch_invariant"


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    with torch._C.DisableTorchFunction():  # the mode has nothing to check here
        if dropout:
            raise refusal("dropout in attention, whose draws depend on the batch: call model.eval(), or set it to 0")
        for name, other in others.items():  # such as sinks, or a bias by position
            if isinstance(other, Tensor) and other.is_floating_point():
                raise refusal(f"attention with {name}")
        if attention_mask is None or attention_mask.dtype != torch.bool:
            raise refusal("attention without a boolean mask")
        if getattr(attention_mask, "lacks_early_keys", False):
            raise refusal("a cache that drops keys which attention sees: take sliding_window out of the model's config")
        if torch.is_autocast_enabled("cpu"):
            query, key, value = (it.to(torch.get_autocast_dtype("cpu")) for it in (query, key, value))
        sees = attention_mask if attention_mask.stride(-1) == 1 else attention_mask.contiguous()
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        return kernels.attention(query, key, value, sees.expand(len(query), -1, -1, -1), scale, softcap or 0.0), None


def _mask(attention_mask: Tensor | None = None, local_size: int | None = None, **others: Any) -> Any:
    """Always made, even where stock attention would do without one."""
    if local_size is not None and attention_mask is not None and attention_mask.shape[1] > local_size:
        # transformers counts a window in columns, so padding inside it would take the place of tokens.
        starts = attention_mask[:, 0] + (attention_mask[:, 1:] > attention_mask[:, :-1]).sum(1)
        if (starts > 1).any():
            raise refusal("a sliding window over padding between a row's tokens: pad at a row's ends")
    others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask = sdpa_mask(attention_mask=attention_mask, local_size=local_size, **others)
    # Any config with a window gets a cache that slides, even if its model has none. Not every mask is used, though.
    mask.lacks_early_keys = local_size is None and bool(others.get("kv_offset"))
    return mask


transformers.AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
