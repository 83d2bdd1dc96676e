"""The kept set of each row: as a count, a bitmask, a list of ids, and filtered logits."""

import torch
from torch import Tensor

from rowseed._backends import BackendName, checked_name
from rowseed._core import arguments, ops
from rowseed._core.arguments import Integers, Orders, Reals
from rowseed._core.batch import NO_TOKEN

from .results import SampleResult


def count_kept(
    logits: Tensor,
    *,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """How many tokens `sample` draws from, as int64 [B] or [B, T]; 0 in a row with no token.

    The kept tokens are that many of the largest live logits, equal logits by id.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.count_kept(torch.tensor([[0.2, 0.5, 0.3]]).log(), top_p=0.8)
        tensor([2])
    """
    logits = arguments.detached(arguments.logits_with_positions(logits))
    batch = arguments.make_batch(logits, (0, 0, temperature, top_k, top_p, min_p, filter_order), allowed, index)
    return ops.run(batch, "counts", 0, checked_name(backend))[0].view(logits.shape[:-1])


def kept_mask(
    logits: Tensor,
    *,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """The tokens that `sample` draws from, as an int32 [..., ceil(V / 32)] bitmask in the form of `allowed`.

    A trainer passes it to `logprobs` in "scaled" mode, to normalise over the very tokens that the rollout kept.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.kept_mask(torch.tensor([[0.2, 0.5, 0.3]]).log(), top_p=0.8)  # bits 1 and 2
        tensor([[6]], dtype=torch.int32)
    """
    logits = arguments.detached(arguments.logits_with_positions(logits))
    batch = arguments.make_batch(logits, (0, 0, temperature, top_k, top_p, min_p, filter_order), allowed, index)
    return torch.unflatten(ops.run(batch, "mask", 0, checked_name(backend))[0], 0, logits.shape[:-1])


def kept_tokens(
    logits: Tensor,
    width: int,
    *,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """The ids that `sample` draws from, as int32 [..., width]: best first, and padded with -1.

    A set of more than `width` tokens is all -1, never a part of itself. `linear_logprobs` takes the result.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        width: at least 1. With a top-k, k is enough.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.kept_tokens(torch.tensor([[0.2, 0.5, 0.3]] * 2).log(), 2, top_p=[0.8, 1.0])
        tensor([[ 1,  2],
                [-1, -1]], dtype=torch.int32)
    """
    logits = arguments.detached(arguments.logits_with_positions(logits))
    width = arguments.kept_width("width", width)
    settings = 0, 0, temperature, top_k, top_p, min_p, filter_order
    batch = arguments.make_batch(logits, settings, allowed, index, "filtered")
    top_n = min(width + 1, logits.shape[-1])
    best = SampleResult(*ops.run(batch, ops.WITH_LOGPROBS, top_n, checked_name(backend))).top_tokens
    return torch.unflatten(whole_sets(best, width), 0, logits.shape[:-1])


def whole_sets(best: Tensor, width: int) -> Tensor:
    """The kept sets, from the filtered mode's best tokens. One more than fits tells a full set from a larger one."""
    best = torch.nn.functional.pad(best.int(), (0, width + 1 - best.shape[1]), value=NO_TOKEN)
    return best[:, :-1].masked_fill(best[:, -1:] != NO_TOKEN, NO_TOKEN)


def filter_logits(
    logits: Tensor,
    *,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """A copy of `logits` with -inf outside the kept set, for callers that draw in their own way.

    Kept logits are unchanged, not divided by the temperature. The copy is detached: it has no gradient.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.filter_logits(torch.tensor([[0.2, 0.5, 0.3]]).log(), top_p=0.8)
        tensor([[   -inf, -0.6931, -1.2040]])
    """
    logits = arguments.detached(arguments.logits_with_positions(logits))
    batch = arguments.make_batch(logits, (0, 0, temperature, top_k, top_p, min_p, filter_order), allowed, index)
    return ops.run(batch, "filtered", 0, checked_name(backend))[0].view(logits.shape)
