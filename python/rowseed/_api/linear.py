"""Log-probabilities straight from hidden states."""

import torch
from torch import Tensor

from rowseed._backends import BackendName, checked_name
from rowseed._core import autograd, head, linear
from rowseed._core.arguments import Integers, Orders, Reals
from rowseed._core.batch import Mode

from .logprobs import as_result
from .results import LogprobsResult


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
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
    """`logprobs_with_entropy` of the logits `hidden @ weight.T + bias`, which are never all in memory.

    Both results are differentiable in `hidden`, `weight` and `bias`. The logits come from torch's own matmul, so the
    results' last bits follow that matmul's, which can change with the shapes, the device and torch's version.
    With the head of a model that `batch_invariant` has changed, they are that model's logits, to the bit.

    Args:
        hidden: [..., D]. A setting has one value for each entry of its first axis.
        weight: [V, D], the head's.
        tokens: one integer id for each hidden state, or n of them on one more axis. A negative one is padding.
        bias: [V].
        logit_scale: multiplies the logits, after the bias.
        softcap: c, for logits that then become `c * tanh(logits / c)`.
        dtype: of the matmul and its logits. By default autocast's, or else that of `hidden` and `weight`.
        kept_tokens: integer [..., width], padded with -1, as `rowseed.kept_tokens` gives them. Only these ids are live,
            and only their rows of the head are computed. A scored token outside its set gets -inf. A set that is empty,
            as one that did not fit is, or that has an id past the vocabulary, gives NaN.
        mode: "raw" scores at temperature 1, "scaled" at the row's temperature, and "filtered" at that temperature over
            the kept tokens. It may be left out only where no setting is given, and is then "raw". To replay a filtered
            rollout, pass its `kept_tokens` and temperature with "scaled".
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> hidden, weight = torch.ones(1, 1), torch.tensor([[0.2], [0.5], [0.3]]).log()
        >>> rowseed.linear_logprobs(hidden, weight, torch.tensor([1])).logprobs.exp()
        tensor([0.5000])
        >>> kept = torch.tensor([[1, 2, -1]])
        >>> rowseed.linear_logprobs(hidden, weight, torch.tensor([1]), kept_tokens=kept).logprobs.exp()
        tensor([0.6250])
    """
    own = linear.make_head(hidden, weight, bias, logit_scale, softcap, dtype, None)
    settings = 0, 0, temperature, top_k, top_p, min_p, filter_order
    batch = linear.make_batch(hidden, tokens, settings, allowed, index, mode, own.vocab)
    if kept_tokens is None:
        outputs = head.score(linear.without_derivative_by(temperature, batch), own, checked_name(backend), None)
    else:
        batch = linear.over_kept_ids(batch, own, kept_tokens, hidden.shape[:-1])
        outputs = autograd.score(batch, temperature, True, checked_name(backend))
    return as_result(outputs, batch, hidden.shape[:-1], tokens)
