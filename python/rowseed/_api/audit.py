"""Checks given tokens against the draw."""

from torch import Tensor

from rowseed._backends import BackendName, checked_name
from rowseed._core import arguments, ops
from rowseed._core.arguments import INTEGER_DTYPES, Integers, Orders, Reals

from .results import AuditResult


def audit_tokens(
    logits: Tensor,
    tokens: Tensor,
    seed: Integers,
    offset: Integers,
    *,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> AuditResult:
    """For each position, the token that `sample` draws from these logits, and the margin by which the given one lost.

    A token's score is `logit / temperature + noise`, or its logit in a greedy row. Small errors in the logits give a
    few small margins, and a wrong seed gives many large ones. A given token that the filters drop may have the higher
    score, and so the margin 0: `kept` tells. A dead token's margin is inf. Padding has 0, and an id past the vocabulary
    or in a row with no token has NaN. The result is detached.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        tokens: integer [B, T] or [B]. A negative one is padding.
        seed: 64 bits that name the request's noise.
        offset: that of position 0. Position j is drawn at `offset + j`.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> logits = torch.tensor([[[0.0, 2.0], [3.0, 0.0]]])
        >>> rowseed.audit_tokens(logits, torch.tensor([[1, 1]]), seed=0, offset=5, temperature=0)
        AuditResult(tokens=tensor([[1, 0]]), margins=tensor([[0., 3.]]), kept=tensor([[ True, False]]), ...)
    """
    logits = arguments.detached(arguments.logits_with_positions(logits))
    rows = arguments.tensor("tokens", tokens, INTEGER_DTYPES, logits.device, logits.shape[:-1]).shape
    batch = arguments.make_batch(logits, (seed, offset, temperature, top_k, top_p, min_p, filter_order), allowed, index)
    batch = arguments.with_scored(batch, rows, tokens)
    margins, drawn, kept = ops.run(batch, "margins tokens is_kept", 0, checked_name(backend))
    return AuditResult(drawn.view(rows), margins.view(rows), kept.view(rows).bool())
