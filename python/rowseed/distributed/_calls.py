"""The public calls on a sharded row."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from rowseed._api.logprobs import as_result
from rowseed._api.results import LogprobsResult
from rowseed._backends import BackendName, checked_name
from rowseed._core import arguments, autograd, ops
from rowseed._core.arguments import Integers, Orders, Reals
from rowseed._core.batch import Batch, Mode

from ._shard import VocabShard
from ._sharded import Sharded

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def eager(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps a call out of compiled graphs, where a collective could be dropped or moved on some ranks alone.

    This is `torch.compiler.disable`, without the seconds that it takes to import the compiler where nobody uses it.
    """

    @functools.wraps(function)
    def call(*positional: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        chosen = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*positional, **keywords)

    return call


@eager
def sample_sharded(
    local_logits: Tensor,
    shard: VocabShard,
    seed: Integers,
    offset: Integers,
    *,
    max_top_k: int | None = None,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Gives every rank the int64 [B] tokens that `rowseed.sample` draws from the whole rows. A collective.

    All ranks pass the same arguments. A row on which they differ gets `NO_TOKEN` on every rank. B, the dtype, which
    filters are on, and whether each is a scalar decide which collectives run, so there a difference is an error or a
    timeout of `torch.distributed`.

    Args:
        local_logits: [B, stop - start], this rank's columns.
        shard: says which columns this rank has.
        seed: 64 bits that name the request's noise.
        offset: the number of tokens before the one being drawn.
        max_top_k: promises `1 <= top_k <= max_top_k` on every row that is not greedy, which saves most collectives when
            `top_k` is a tensor. A row that breaks the promise gets `NO_TOKEN`.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: a bitmask or a bool mask of the tokens that count. It covers the whole vocabulary.
        index: integer [B]. Row b then takes its settings from entry `index[b]` of tables of one length.
        backend: "auto", "cpu", "triton" or "torch". All give the same bits.

    Example:
        >>> logits, shard = torch.randn(2, 100), VocabShard(0, 100, vocab_size=100)  # in a group of one rank
        >>> tokens = sample_sharded(logits[:, shard.start : shard.stop], shard, [1, 2], 0, top_p=0.9)
        >>> torch.equal(tokens, rowseed.sample(logits, [1, 2], 0, top_p=0.9))
        True
    """
    logits, first_id = _real_columns(local_logits, shard, ("B", "columns"))
    settings = seed, offset, temperature, top_k, top_p, min_p, filter_order
    batch = arguments.make_batch(arguments.detached(logits), settings, allowed, index, vocab_size=shard.vocab_size)
    batch = batch._replace(first_id=first_id)
    return ops.run(batch, "tokens", 0, checked_name(backend), Sharded(batch, shard, max_top_k))[0]


@eager
def logprobs_sharded(
    local_logits: Tensor,
    shard: VocabShard,
    tokens: Tensor,
    *,
    mode: Mode | None = None,
    max_top_k: int | None = None,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Gives every rank the bits of `rowseed.logprobs` on the whole rows. A collective.

    If every rank computes the same loss from the result, each gets its own columns of the whole gradient. The
    backward pass has no collective. The ranks must agree as in `sample_sharded`.

    Args:
        local_logits: [B, stop - start] or [B, T, stop - start], this rank's columns.
        shard: says which columns this rank has.
        tokens: ids in the whole vocabulary: one for each row of logits, or n of them on one more axis.
        mode: "raw" scores at temperature 1, "scaled" at the row's temperature, and "filtered" at that temperature over
            the kept tokens. It may be left out only where no setting is given, and is then "raw".
        max_top_k: promises `1 <= top_k <= max_top_k` on every row that is not greedy, which saves most collectives when
            `top_k` is a tensor. A row that breaks the promise gives NaN.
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
        >>> logprobs_sharded(torch.zeros(1, 4), shard, torch.tensor([3])).exp()
        tensor([0.2500])
    """
    settings = 0, 0, temperature, top_k, top_p, min_p, filter_order
    batch = _scored_batch(local_logits, shard, tokens, settings, allowed, index, mode)
    ranks = Sharded(batch, shard, max_top_k)
    return autograd.score(batch, temperature, False, checked_name(backend), ranks)[0].reshape(tokens.shape)


@eager
def logprobs_with_entropy_sharded(
    local_logits: Tensor,
    shard: VocabShard,
    tokens: Tensor,
    *,
    mode: Mode | None = None,
    max_top_k: int | None = None,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
) -> LogprobsResult:
    """Gives every rank the bits of `rowseed.logprobs_with_entropy` on the whole rows. A collective.

    Args:
        local_logits: [B, stop - start] or [B, T, stop - start], this rank's columns.
        shard: says which columns this rank has.
        tokens: ids in the whole vocabulary: one for each row of logits, or n of them on one more axis.
        mode: "raw" scores at temperature 1, "scaled" at the row's temperature, and "filtered" at that temperature over
            the kept tokens. It may be left out only where no setting is given, and is then "raw".
        max_top_k: promises `1 <= top_k <= max_top_k` on every row that is not greedy, which saves most collectives when
            `top_k` is a tensor. A row that breaks the promise gives NaN.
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
        >>> logprobs_with_entropy_sharded(torch.zeros(1, 4), shard, torch.tensor([3])).entropy.exp()
        tensor([4.])
    """
    settings = 0, 0, temperature, top_k, top_p, min_p, filter_order
    batch = _scored_batch(local_logits, shard, tokens, settings, allowed, index, mode)
    outputs = autograd.score(batch, temperature, True, checked_name(backend), Sharded(batch, shard, max_top_k))
    return as_result(outputs, batch, local_logits.shape[:-1], tokens)


def _scored_batch(
    local_logits: Any, shard: Any, tokens: Any, settings: Sequence[Any], allowed: Any, index: Any, mode: Any
) -> Batch:
    has_positions = isinstance(local_logits, Tensor) and local_logits.dim() >= 3
    logits, first_id = _real_columns(local_logits, shard, ("B", "T", "columns") if has_positions else ("B", "columns"))
    batch = arguments.make_batch(logits, settings, allowed, index, mode, shard.vocab_size)
    return arguments.with_scored(batch._replace(first_id=first_id), logits.shape[:-1], tokens)


def real_width(shard: Any, given: int, what: str) -> int:
    """How many of the `given` columns or rows are tokens, and not padding. `what` has {} for the number wanted."""
    if not isinstance(shard, VocabShard):
        raise TypeError(f"shard must be a VocabShard, got {type(shard).__name__}")
    ids_left = max(shard.vocab_size - shard.start, 0)
    width = min(shard.stop - shard.start, ids_left)
    if min(given, ids_left) != width:
        raise ValueError(f"{what.format(shard.stop - shard.start)} for {shard}, got {given}")
    return width


def _real_columns(local_logits: Any, shard: Any, shape: Sequence[str]) -> tuple[Tensor, int]:
    """The logits without padding, and their first id. An empty slice gets one dead column, and is then not special."""
    logits = arguments.tensor("local_logits", local_logits, arguments.LOGIT_DTYPES, shape=shape)
    width = real_width(shard, logits.shape[-1], "local_logits must have {} columns")
    if width == 0:
        return torch.nn.functional.pad(logits[..., :0], (0, 1), value=-math.inf), 0
    return logits if logits.shape[-1] == width else logits[..., :width], shard.start
