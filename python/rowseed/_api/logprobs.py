"""Log-probabilities: the rollout's side and the trainer's."""

from collections.abc import Sequence

from torch import Tensor

from rowseed._backends import BackendName, checked_name
from rowseed._core import arguments, autograd, ops
from rowseed._core.arguments import Integers, Orders, Reals
from rowseed._core.batch import Batch, Mode

from .results import LogprobsResult, SampleResult


def sample_with_logprobs(
    logits: Tensor,
    seed: Integers,
    offset: Integers,
    *,
    mode: Mode = "raw",
    top_n: int = 0,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> SampleResult:
    """Draws the token of `sample`, and gives its log-probability, its rank and the `top_n` best tokens.

    The result is detached: `logprobs` gives the same bits with a gradient.

    Args:
        logits: [B, V] in float32, bfloat16 or float16, with any strides.
        seed: 64 bits that name the request's noise.
        offset: the number of tokens before the one being drawn.
        mode: "raw" is at temperature 1 over all live tokens, "scaled" at the row's temperature, and "filtered" at that
            temperature over the kept tokens.
        top_n: how many of the best tokens to list, from 0 to V.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> logits = torch.tensor([[0.2, 0.5, 0.3]]).log()
        >>> drawn = rowseed.sample_with_logprobs(logits, seed=42, offset=0, mode="filtered", top_n=3, top_p=0.8)
        >>> drawn.top_tokens, drawn.top_logprobs.exp()
        (tensor([[ 1,  2, -1]]), tensor([[0.6250, 0.3750, 0.0000]]))
    """
    logits = arguments.detached(arguments.logits_tensor(logits))
    top_n = arguments.top_n(top_n, logits.shape[1])
    settings = seed, offset, temperature, top_k, top_p, min_p, filter_order
    batch = arguments.make_batch(logits, settings, allowed, index, mode)
    return SampleResult(*ops.run(batch, ops.WITH_LOGPROBS, top_n, checked_name(backend)))


def logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    mode: Mode | None = None,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """The float32 log-probabilities of `tokens`, with the bits of `sample_with_logprobs`. Differentiable in `logits`.

    A negative id is padding, with the value 0. An id past the vocabulary, or any id in a row with no token, gives
    NaN. A token that the mode does not count gives -inf. None of these has a gradient. A setting has one value
    for each b.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        tokens: one integer id for each row of logits, as [B] or [B, T]; or n of them, on one more axis.
        mode: "raw" scores at temperature 1, "scaled" at the row's temperature, and "filtered" at that temperature over
            the kept tokens. It may be left out only where no setting is given, and is then "raw".
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Returns:
        A tensor with the shape of `tokens`.

    Example:
        >>> logits = torch.tensor([[0.2, 0.5, 0.3]]).log().requires_grad_()
        >>> rowseed.logprobs(logits, torch.tensor([1])).backward()
        >>> logits.grad
        tensor([[-0.2000,  0.5000, -0.3000]])
    """
    logits = arguments.logits_with_positions(logits)
    batch = arguments.make_batch(logits, (0, 0, temperature, top_k, top_p, min_p, filter_order), allowed, index, mode)
    batch = arguments.with_scored(batch, logits.shape[:-1], tokens)
    return autograd.score(batch, temperature, False, checked_name(backend))[0].reshape(tokens.shape)


def logprobs_with_entropy(
    logits: Tensor,
    tokens: Tensor,
    *,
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
    """`logprobs`, and the entropy of each row's distribution in that mode. One backward pass serves both.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16, with any strides.
        tokens: one integer id for each row of logits, or n of them on one more axis. A negative one is padding.
        mode: "raw" scores at temperature 1, "scaled" at the row's temperature, and "filtered" at that temperature over
            the kept tokens. It may be left out only where no setting is given, and is then "raw".
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

    Example:
        >>> rowseed.logprobs_with_entropy(torch.zeros(1, 4), torch.tensor([1]), mode="filtered", top_k=2)
        LogprobsResult(logprobs=tensor([-0.6931]), entropy=tensor([0.6931]))
    """
    logits = arguments.logits_with_positions(logits)
    batch = arguments.make_batch(logits, (0, 0, temperature, top_k, top_p, min_p, filter_order), allowed, index, mode)
    batch = arguments.with_scored(batch, logits.shape[:-1], tokens)
    return as_result(autograd.score(batch, temperature, True, checked_name(backend)), batch, logits.shape[:-1], tokens)


def as_result(outputs: Sequence[Tensor], batch: Batch, rows: Sequence[int], tokens: Tensor) -> LogprobsResult:
    """In the caller's shapes. Padding is never NaN, since a loss that multiplies it by a mask would be too."""
    scores, _, entropy = outputs
    assert batch.scored is not None
    entropy = entropy.masked_fill(entropy.isnan() & (batch.scored.long() < 0).all(-1), 0)
    return LogprobsResult(scores.reshape(tokens.shape), entropy.reshape(rows))
