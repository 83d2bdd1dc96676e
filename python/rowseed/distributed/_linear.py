"""Log-probabilities from hidden states, through a head whose rows are split over the ranks."""

from typing import Any

import torch
from torch import Tensor

from rowseed._api.logprobs import as_result
from rowseed._api.results import LogprobsResult
from rowseed._backends import BackendName, checked_name
from rowseed._core import autograd, head, linear
from rowseed._core.arguments import Integers, Orders, Reals
from rowseed._core.batch import Mode

from ._calls import eager, real_width
from ._shard import VocabShard
from ._sharded import Sharded


@eager
def linear_logprobs_sharded(
    hidden: Tensor,
    local_weight: Tensor,
    shard: VocabShard,
    tokens: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    dtype: torch.dtype | None = None,
    kept_tokens: Tensor | None = None,
    mode: Mode | None = None,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> LogprobsResult:
    """`rowseed.linear_logprobs` for a head that is split by vocabulary. A collective, and so is its backward pass.

    Every rank passes the same hidden states, and computes the same loss from the result. Each then gets the gradient
    of its own rows of the head, and the whole gradient of `hidden`, which one all-reduce adds up. The ranks must agree
    as in `sample_sharded`.

    Args:
        hidden: [..., D], the same on every rank. A setting has one value for each entry of its first axis.
        local_weight: [stop - start, D], this rank's rows.
        shard: says which rows this rank has.
        tokens: ids in the whole vocabulary: one for each hidden state, or n of them on one more axis.
        bias: [stop - start], this rank's part.
        logit_scale: multiplies the logits, after the bias.
        softcap: c, for logits that then become `c * tanh(logits / c)`.
        dtype: of the matmul and its logits. By default autocast's, or else that of `hidden` and the weight.
        kept_tokens: integer [..., width], padded with -1: the only live ids, in the whole vocabulary.
        mode: "raw" scores at temperature 1, "scaled" at the row's temperature, and "filtered" at that temperature over
            the kept tokens. It may be left out only where no setting is given, and is then "raw".
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: a bitmask or a bool mask of the tokens that count. It covers the whole vocabulary.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton" or "torch". All give the same bits.

    Example:
        >>> shard = VocabShard(0, 4, vocab_size=4)  # in a group of one rank
        >>> linear_logprobs_sharded(torch.ones(1, 8), torch.ones(4, 8), shard, torch.tensor([3])).logprobs.exp()
        tensor([0.2500])
    """
    own = linear.make_head(hidden, local_weight, bias, logit_scale, softcap, dtype, vocab=0)
    if (width := real_width(shard, len(local_weight), "local_weight must have {} rows")) < len(local_weight):
        own = own._replace(weight=local_weight[:width], bias=None if bias is None else bias[:width])
    own = own._replace(vocab=shard.vocab_size)
    settings = 0, 0, temperature, top_k, top_p, min_p, filter_order
    batch = linear.make_batch(hidden, tokens, settings, allowed, index, mode, own.vocab)
    batch = batch._replace(logits=_Reduced.apply(batch.logits, shard, False), first_id=shard.start if width else 0)
    if kept_tokens is None:
        batch = linear.without_derivative_by(temperature, batch)
        outputs = head.score(batch, own, checked_name(backend), Sharded(batch, shard, None))
    else:
        # One rank has each id and the others give 0, so the sum rounds nothing.
        rows = hidden.shape[:-1]
        batch = linear.over_kept_ids(batch, own, kept_tokens, rows, lambda part: _Reduced.apply(part, shard, True))
        outputs = autograd.score(batch, temperature, True, checked_name(backend))
    return as_result(outputs, batch, hidden.shape[:-1], tokens)


class _Reduced(torch.autograd.Function):
    """Adds up the ranks' parts: of the values, or else of the gradient of values that all ranks share."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shard: VocabShard, of_values: bool) -> Tensor:
        ctx.shard, ctx.of_values = shard, of_values
        return _summed(values, shard) if of_values else values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.of_values else autograd.last_derivative(_summed(grad, ctx.shard), grad), None, None


def _summed(part: Tensor, shard: VocabShard) -> Tensor:
    return shard._reduce(part.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)).to(part)
