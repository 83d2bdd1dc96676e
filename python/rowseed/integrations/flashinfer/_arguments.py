"""What FlashInfer's arguments mean, and their translation to rowseed's. No tensor's values are read on the host."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from rowseed._core import arguments, values

Integer: TypeAlias = int | Tensor
Real: TypeAlias = float | Tensor
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Philox gives independent noise for any two keys. An odd step gives distinct ones, and a large one keeps the rows of
# the seed s apart from those of s + 1.
_ROW_STEP = 0x2545F4914F6CDD1D

_MEANINGS = {
    "logits": "[B, V], or with more leading axes.",
    "probs": "[B, V], or with more leading axes. A row need not add up to 1.",
    "top_k": "how many tokens to keep, for all rows or by row of the input; off for 0 or less.",
    "top_p": "the probability to keep, for all rows or by row of the input.",
    "min_p": "the least share of the largest probability, for all rows or by row of the input.",
    "filter_apply_order": '"top_k_first" takes top-p of what top-k keeps, and "joint" of the whole row.',
    "temperature": "for all rows or by row of the result; None is 1.",
    "indices": "int32 or int64 [N]: the row of the input for each of N draws. The tokens then have this dtype.",
    "generator": "gives the seeds, if there is no `seed`. Without either, torch's global generator does.",
    "seed": "a tensor with one for each draw, as for `rowseed.sample`; or one, from which each row gets its own.",
    "offset": "goes with `seed`, for all draws or for each. Change one of the two between calls.",
    "check_nan": "whether to wait for the device, and raise an error if the input has a NaN.",
    "return_valid": "whether to return a bool tensor too, which is false where there was nothing to draw.",
    "return_logprob": "whether to return the token's log-probability over the whole row too.",
    "return_kept_logprob": "whether to return its log-probability over the kept tokens too.",
    "batch_invariant": "whether a row's result must not depend on the batch. A draw then needs a seed for each row, "
    "and gives -1 in place of 0 where there is nothing to draw.",
    "out": "a tensor to write the result to.",
    "out_dtype": "the result's.",
    "logprob_out": "a float32 tensor for the result of `return_logprob`, which it implies.",
    "kept_logprob_out": "a float32 tensor for the result of `return_kept_logprob`, which it implies.",
    "deterministic": "has no effect, since every call is.",
    "is_deterministic": "has no effect, since every call is.",
    "top_k_max": "a hint for FlashInfer's kernels, which has no effect.",
    "enable_pdl": "a hint for FlashInfer's kernels, which has no effect.",
}


def documented(**own: str) -> Callable[[_Function], _Function]:
    """Gives each argument its entry in the docstring. Most of them stand in seven functions."""

    def add_entries(function: _Function) -> _Function:
        entries = [f"{name}: {(_MEANINGS | own)[name]}" for name in inspect.signature(function).parameters]
        lines = [textwrap.fill(entry, 116, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries]
        section = "\n".join(["Args:", *lines, "", "Example:"])
        function.__doc__ = (inspect.getdoc(function) or "").replace("Example:", section)
        return function

    return add_entries


def as_rows(name: str, value: Any) -> Tensor:
    """[rows, V], in a dtype that rowseed reads."""
    checked = arguments.tensor(name, value, (*arguments.LOGIT_DTYPES, torch.float64))
    if checked.dim() < 2:
        raise ValueError(f"{name} must have shape [B, V], got {list(checked.shape)}")
    rows = checked.detach().flatten(0, -2)
    return rows.float() if rows.dtype is torch.float64 else rows


def as_logits(probs: Tensor) -> Tensor:
    """Over the row's largest, since the logarithms of two small numbers can tie in float32 where they do not."""
    return (probs / probs.amax(1, keepdim=True).float().clamp(min=0)).log_()


def by_row(name: str, value: Any, rows: int, broadcasts: bool = False) -> Any:
    """A Python value as it is, or a [rows] tensor. FlashInfer stretches a tensor of one value only in some places."""
    if not isinstance(value, Tensor):
        return value
    if value.numel() != rows and not (broadcasts and value.numel() == 1):
        raise ValueError(f"{name} must be a number, or a tensor of {rows} values, got shape {list(value.shape)}")
    return value.flatten().expand(rows)


def filter_order(filter_apply_order: Any) -> Any:
    values.choice("filter_apply_order", filter_apply_order, ("top_k_first", "joint"))
    return filter_apply_order


def seeds_and_offsets(
    seed: Any, offset: Any, generator: Any, rows: int, device: torch.device, batch_invariant: bool = False
) -> tuple[Tensor, Tensor]:
    """Two int64 [rows] tensors."""
    if (seed is None) != (offset is None):
        raise ValueError("seed and offset must be given together")
    has_own_seed, has_own_offset = (isinstance(it, Tensor) and it.numel() == rows for it in (seed, offset))
    if batch_invariant and rows > 1 and not (has_own_seed or has_own_offset):
        raise ValueError(f"batch_invariant needs a seed or an offset for each of the {rows} rows")
    if seed is None:
        drawn = torch.empty(rows, dtype=torch.int64, device=device if generator is None else generator.device)
        return drawn.random_(generator=generator).to(device), drawn.new_zeros(rows, device=device)
    seeds, offsets = _words("seed", seed, rows, device), _words("offset", offset, rows, device)
    if not (has_own_seed or batch_invariant):
        seeds = seeds + torch.arange(rows, device=device) * _ROW_STEP
    return seeds, offsets


def _words(name: str, value: Any, rows: int, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((rows,), values.word64(name, value), dtype=torch.int64, device=device)
    words: Tensor = by_row(name, arguments.tensor(name, value, arguments.INTEGER_DTYPES, device).long(), rows, True)
    return words


def written(name: str, out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    return arguments.tensor(name, out, (result.dtype,), result.device, result.shape).copy_(result)
