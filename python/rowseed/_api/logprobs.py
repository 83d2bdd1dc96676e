"""Log-probabilities: the rollout's side and the trainer's."""

from collections.abc import Sequence

from torch import Tensor

from rowseed._backends import BackendName, checked_name
from rowseed._core import arguments, autograd, ops
from rowseed._core.arguments import Integers, Orders, Reals
from rowseed._core.batch import DEFAULT_MODE, Batch, Mode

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

    The result is detached: `logprobs` gives the same bits with a gradient. The arguments that are not listed here are
    as in `sample`.

    Args:
        logits: [B, V].
        mode: "raw" is at temperature 1 over all live tokens, "scaled" at the row's temperature, and "filtered" at
            that temperature over the kept tokens.
        top_n: how many of the best tokens to list, from 0 to V.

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
    mode: Mode = DEFAULT_MODE,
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
    NaN. A token that the mode does not count gives -inf. None of these has a gradient. The arguments that are not
    listed here are as in `sample`, with settings still one for each b.

    Args:
        logits: [B, V] or [B, T, V].
        tokens: one integer id for each row of logits, as [B] or [B, T]; or n of them, on one more axis.
        mode: as in `sample_with_logprobs`. "raw" reads no setting, so giving one without a mode brings a warning.
        allowed: as in `sample`, with a T axis if the logits have one.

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
    arguments.warn_of_unused_settings(batch, mode)
    return autograd.score(batch, temperature, False, checked_name(backend))[0].reshape(tokens.shape)


def logprobs_with_entropy(
    logits: Tensor,
    tokens: Tensor,
    *,
    mode: Mode = DEFAULT_MODE,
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
        logits: [B, V] or [B, T, V]. It and the other arguments are as in `logprobs`.

    Example:
        >>> rowseed.logprobs_with_entropy(torch.zeros(1, 4), torch.tensor([1]), mode="filtered", top_k=2)
        LogprobsResult(logprobs=tensor([-0.6931]), entropy=tensor([0.6931]))
    """
    logits = arguments.logits_with_positions(logits)
    batch = arguments.make_batch(logits, (0, 0, temperature, top_k, top_p, min_p, filter_order), allowed, index, mode)
    batch = arguments.with_scored(batch, logits.shape[:-1], tokens)
    arguments.warn_of_unused_settings(batch, mode)
    return as_result(autograd.score(batch, temperature, True, checked_name(backend)), batch, logits.shape[:-1], tokens)


def as_result(outputs: Sequence[Tensor], batch: Batch, rows: Sequence[int], tokens: Tensor) -> LogprobsResult:
    """In the caller's shapes. Padding is never NaN, since a loss that multiplies it by a mask would be too."""
    scores, _, entropy = outputs
    assert batch.scored is not None
    entropy = entropy.masked_fill(entropy.isnan() & (batch.scored.long() < 0).all(-1), 0)
    return LogprobsResult(scores.reshape(tokens.shape), entropy.reshape(rows))
