"""Drawing tokens."""

import torch
from torch import Tensor

from rowseed._backends import BackendName, checked_name
from rowseed._core import arguments, ops
from rowseed._core.arguments import Integers, Orders, Reals

from .results import DraftResult


def sample(
    logits: Tensor,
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
    out: Tensor | None = None,
) -> Tensor:
    """Draws one token a row: the kept token with the largest `logit / temperature + noise(seed, offset, id)`.

    The token depends on that row's logits, settings, seed and offset, and on nothing else. Rows with the same seed
    and offset share their noise, so give each request its own seed, and raise its offset with each token.

    `seed`, `offset` and each setting is a Python scalar, a list, or a [B] tensor. A bad Python value raises. A bad
    value inside a tensor gives its row `NO_TOKEN`, as does a row whose logits are all NaN, -inf or masked.

    Args:
        logits: [B, V] in float32, bfloat16 or float16, with any strides.
        seed: 64 bits that name the request's noise.
        offset: the number of tokens before the one being drawn.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint" (0, 1, 2 in a tensor).
        allowed: an int32 [B, ceil(V / 32)] bitmask; token i is bit `i % 32` of word `i // 32`. Or a bool
            [B, V] mask, which is packed on each call.
        index: an integer [B] tensor. Row b then takes its seed and settings from entry `index[b]` of tables of any
            one length, and gets `NO_TOKEN` if that is outside them. `offset` and `allowed` stay by row.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same tokens.
        out: an int64 [B] tensor to write to.

    Returns:
        The int64 [B] tokens.

    Example:
        >>> logits = torch.arange(12.0).view(2, 6).cos()
        >>> rowseed.sample(logits, seed=[42, 7], offset=10, temperature=0.8, top_k=3)
        tensor([5, 0])
        >>> rowseed.sample(logits[1:], seed=7, offset=10, temperature=0.8, top_k=3)  # the same row, alone
        tensor([0])
    """
    logits = arguments.detached(arguments.logits_tensor(logits))
    batch = arguments.make_batch(logits, (seed, offset, temperature, top_k, top_p, min_p, filter_order), allowed, index)
    if out is None:
        return ops.run(batch, "tokens", 0, checked_name(backend))[0]
    out = arguments.out_tensor(out, torch.int64, logits.device, logits.shape[:1])
    ops.sample_into(out, batch, checked_name(backend))
    return out


def verify_draft(
    logits: Tensor,
    draft_tokens: Tensor,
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
) -> DraftResult:
    """Checks speculative drafts, so that the output is exactly that of plain decoding from the same logits.

    Position j is drawn as `sample` would at `offset + j`. Drafts are accepted while they equal the drawn token, and
    the drawn token follows them.

    Args:
        logits: [B, K + 1, V], the target model's.
        draft_tokens: integer [B, K]. A negative draft is padding, and is never accepted.
        seed: 64 bits that name the request's noise.
        offset: the number of tokens before the first draft.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: an int32 [B, K + 1, ceil(V / 32)] bitmask, or a bool [B, K + 1, V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> logits = 100 * torch.eye(4)[None, :3]  # the target is sure of 0, then 1, then 2
        >>> rowseed.verify_draft(logits, torch.tensor([[0, 3]]), seed=1, offset=20)
        DraftResult(tokens=tensor([[ 0,  1, -1]]), accepted=tensor([1]))
    """
    logits = arguments.logits_with_drafts(logits, draft_tokens)
    batch = arguments.make_batch(logits, (seed, offset, temperature, top_k, top_p, min_p, filter_order), allowed, index)
    return DraftResult(*ops.run(batch._replace(drafts=draft_tokens), "tokens accepted", 0, checked_name(backend)))
