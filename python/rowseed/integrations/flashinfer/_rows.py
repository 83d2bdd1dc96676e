"""FlashInfer's functions that draw nothing: whole rows that are filtered or normalised, and tokens' scores."""

from typing import Any

import torch
from torch import Tensor

import rowseed
from rowseed._core import arguments, values

from ._arguments import Integer, Real, as_logits, as_rows, by_row, documented, filter_order, written

_above_zero = values.real(1e-5, values.FLOAT32_MAX, "at least 1e-5 and finite")


@documented()
def top_k_mask_logits(logits: Tensor, top_k: Integer) -> Tensor:
    """The logits, in their dtype, with -inf outside each row's `top_k` largest.

    Example:
        >>> top_k_mask_logits(torch.tensor([[1.0, 3, 2]]), 2)
        tensor([[-inf, 3., 2.]])
    """
    rows = as_rows("logits", logits)
    kept = rowseed.filter_logits(rows, top_k=by_row("top_k", top_k, len(rows))).view(logits.shape)
    return kept if kept.dtype is logits.dtype else logits.detach().masked_fill(kept == -torch.inf, -torch.inf)


@documented()
def top_k_renorm_probs(probs: Tensor, top_k: Integer, is_deterministic: bool = False) -> Tensor:
    """The `top_k` largest probabilities of each row over their sum, and 0 elsewhere, in their dtype.

    Example:
        >>> top_k_renorm_probs(torch.tensor([[0.2, 0.5, 0.3]]), 2)
        tensor([[0.0000, 0.6250, 0.3750]])
    """
    rows = as_rows("probs", probs)
    kept = top_k_mask_logits(rows, top_k).float().clamp(min=0)  # top-k reads only the order, so it needs no logarithm
    return (kept / kept.sum(1, keepdim=True)).to(rows.dtype).view(probs.shape)


@documented()
def top_p_renorm_probs(probs: Tensor, top_p: Real, is_deterministic: bool = False) -> Tensor:
    """The fewest probabilities of each row that reach `top_p` over their sum, and 0 elsewhere, in float32.

    Example:
        >>> top_p_renorm_probs(torch.tensor([[0.2, 0.5, 0.3]]), 0.8)
        tensor([[0.0000, 0.6250, 0.3750]])
    """
    rows = as_rows("probs", probs).float()
    kept = rows.where(rowseed.filter_logits(as_logits(rows), top_p=by_row("top_p", top_p, len(rows))) > -torch.inf, 0)
    return (kept / kept.sum(1, keepdim=True)).view(probs.shape)


@documented(batch_invariant="whether to take rowseed's log-probabilities, whose bits do not depend on the batch.")
def softmax(
    logits: Tensor,
    temperature: Real | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The softmax of each row over its temperature: in float32, or with `batch_invariant` in the logits' dtype.

    Example:
        >>> softmax(torch.tensor([[1.0, 2]]).log(), temperature=0.5)
        tensor([[0.2000, 0.8000]])
    """
    if batch_invariant:
        probs = log_softmax(logits, temperature, batch_invariant=True).exp().to(out_dtype or logits.dtype)
    else:
        probs = _scaled(as_rows("logits", logits), temperature).softmax(1).view(logits.shape).to(out_dtype)
    return written("out", out, probs)


@documented(batch_invariant="whether to give the bits of `log_probs`, which do not depend on the batch.")
def log_softmax(
    logits: Tensor,
    temperature: Real | None = None,
    *,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The log-probabilities of each row over its temperature, in float32 by default.

    Example:
        >>> log_softmax(torch.zeros(1, 2))
        tensor([[-0.6931, -0.6931]])
    """
    rows = as_rows("logits", logits)
    if batch_invariant:
        logprobs = log_probs(rows, torch.arange(rows.shape[1], device=rows.device).expand(rows.shape), temperature)
    else:
        logprobs = _scaled(rows, temperature).log_softmax(1)
    return written("out", out, logprobs.view(logits.shape).to(out_dtype))


@documented(
    token_ids="one id for each row, or several on one more axis. One outside the vocabulary gives NaN.",
    return_lse="whether to return each row's log-sum-exp over its temperature too. It takes no filter.",
    lse_out="a float32 tensor for that, which implies it.",
    batch_invariant="has no effect, since the result never depends on the batch.",
)
def log_probs(
    logits: Tensor,
    token_ids: Tensor,
    temperature: Real | None = None,
    *,
    return_lse: bool = False,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse_out: Tensor | None = None,
    top_k: Integer | None = None,
    top_p: Real | None = None,
    min_p: Real | None = None,
    filter_apply_order: str = "top_k_first",
) -> Any:
    """The float32 log-probabilities of tokens, over what the filters keep, with the bits that the draws report.

    Example:
        >>> log_probs(torch.tensor([[0.2, 0.5, 0.3]]).log(), torch.tensor([1]), top_k=2).exp()
        tensor([0.6250])
    """
    rows, leading = as_rows("logits", logits), logits.shape[:-1]
    several = isinstance(token_ids, Tensor) and token_ids.dim() > len(leading)
    arguments.tensor(
        "token_ids", token_ids, arguments.INTEGER_DTYPES, rows.device, (*leading, "n") if several else leading
    )
    given = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    filters = {name: by_row(name, value, len(rows), True) for name, value in given.items() if value is not None}
    settings = {"temperature": _temperature(rows, temperature), "filter_order": filter_order(filter_apply_order)}
    scores = rowseed.logprobs(rows, token_ids.flatten(0, len(leading) - 1), mode="filtered", **settings, **filters)
    scores = written("out", out, scores.view(token_ids.shape).masked_fill(token_ids < 0, torch.nan))
    if not return_lse and lse_out is None:
        return scores
    if filters:
        raise ValueError(f"return_lse is of the whole row, so leave out {', '.join(filters)}")
    largest, best = rows.max(1)
    lse = largest.float() / settings["temperature"] - rowseed.logprobs(rows, best, mode="filtered", **settings)
    return scores, written("lse_out", lse_out, lse.view(leading))


def _temperature(rows: Tensor, temperature: Any) -> Any:
    if isinstance(temperature, Tensor):
        return by_row("temperature", temperature, len(rows), True).float()
    return 1.0 if temperature is None else _above_zero("temperature", temperature)


def _scaled(rows: Tensor, temperature: Any) -> Tensor:
    if temperature is None:
        return rows.float()
    divisor = _temperature(rows, temperature)
    return rows.float() / (divisor[:, None] if isinstance(divisor, Tensor) else divisor)
