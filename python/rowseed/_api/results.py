"""What the calls with several outputs return. They do not unpack, so that they can gain fields."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar

from torch import Tensor
from torch.utils import _pytree

from .storing import pickled_by_public_name

_Result = TypeVar("_Result")


def _public_pytree(cls: type[_Result]) -> type[_Result]:
    def leaves(result: _Result) -> list[tuple[str, Any]]:
        """A last field that is None by default is no leaf while it is None."""
        named = [(field, getattr(result, field.name)) for field in fields(cls)]  # type: ignore[arg-type]
        return [(field.name, value) for field, value in named if value is not None or field.default is not None]

    _pytree.register_pytree_node(
        cls,
        lambda result: ([value for _, value in leaves(result)], None),
        lambda values, _: cls(*values),
        serialized_type_name=f"rowseed.{cls.__name__}",
        flatten_with_keys_fn=lambda result: ([(_pytree.GetAttrKey(n), value) for n, value in leaves(result)], None),
    )
    return pickled_by_public_name(cls)


@_public_pytree
@dataclass(frozen=True, eq=False)
class SampleResult:
    """The result of `sample_with_logprobs`. A row with no token has -1 for ids and rank, and NaN log-probabilities."""

    tokens: Tensor
    """int64 [B]."""
    logprobs: Tensor
    """float32 [B]."""
    ranks: Tensor
    """int64 [B]: 1 for the largest logit; equal logits rank by id."""
    top_tokens: Tensor
    """int64 [B, top_n], best first, padded with -1."""
    top_logprobs: Tensor
    """float32 [B, top_n], padded with -inf."""
    kept_tokens: Tensor | None = None
    """int32 [B, kept_width], as `rowseed.kept_tokens` gives them; None without a width."""


@_public_pytree
@dataclass(frozen=True, eq=False)
class DraftResult:
    """The result of `verify_draft`."""

    tokens: Tensor
    """int64 [B, K + 1]: the accepted drafts, then one drawn token, then -1."""
    accepted: Tensor
    """int64 [B]: how many drafts were accepted."""


@_public_pytree
@dataclass(frozen=True, eq=False)
class LogprobsResult:
    """The result of `logprobs_with_entropy` and `linear_logprobs`. Both fields are differentiable."""

    logprobs: Tensor
    """float32, in the shape of the tokens."""
    entropy: Tensor
    """float32, one a row, in nats. A row with no token has NaN, or 0 if its tokens are padding."""


@_public_pytree
@dataclass(frozen=True, eq=False)
class RolloutResult:
    """The result of the transformers integration's `rollout`. T counts the new tokens. It is detached."""

    tokens: Tensor
    """int64 [B, T], with -1 after a row's end."""
    logprobs: Tensor
    """float32 [B, T], with 0 after a row's end."""
    kept_tokens: Tensor | None
    """int32 [B, T, kept_width], as `rowseed.kept_tokens` gives them; None without a width."""


@_public_pytree
@dataclass(frozen=True, eq=False)
class AuditResult:
    """The result of `audit_tokens`. Each field has the shape of the given tokens."""

    tokens: Tensor
    """int64: what these logits draw."""
    margins: Tensor
    """float32: the nats by which the given token's score is below the drawn one's, or 0 if it is not."""
    kept: Tensor
    """bool: whether the filters keep the given token."""
    temperatures: Tensor | None = None
    """float32: that of each draw, which a dynamic temperature moves. Only `SamplingBatch.audit_tokens` gives it."""
    leads: Tensor | None = None
    """float32: the drawn token's lead over the runner-up in nats, or inf if there is none. None unless asked for."""
