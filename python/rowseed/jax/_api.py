"""The public functions."""

from collections.abc import Sized
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from rowseed._core import values
from rowseed._core.batch import Mode

from . import _operations as operations
from ._arguments import AnyArray, Integers, Orders, Reals, make_batch, with_scored, word64


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SampleResult:
    """The result of `sample_with_logprobs`. A row with no token has -1 for ids and rank, and NaN log-probabilities."""

    tokens: Array
    """int32 [B]."""
    logprobs: Array
    """float32 [B]."""
    ranks: Array
    """int32 [B]: 1 for the largest logit; equal logits rank by id."""
    top_tokens: Array
    """int32 [B, top_n], best first, padded with -1."""
    top_logprobs: Array
    """float32 [B, top_n], padded with -inf."""


def pack_seeds(seeds: Integers) -> np.ndarray[tuple[int, ...], np.dtype[np.uint32]]:
    """64-bit seeds as a uint32 [B, 2] NumPy array, low word first: the form that passes through `jit` whole.

    Args:
        seeds: a list or a NumPy array of B integers, each from -2**63 up to 2**64 - 1.

    Example:
        >>> rowseed.jax.pack_seeds([7, 2**32 + 5]).tolist()
        [[7, 0], [5, 1]]
    """
    if not isinstance(seeds, Sized):
        raise TypeError(f"seeds must be a list or a NumPy array, got {type(seeds).__name__}")
    return np.stack(word64("seed", seeds, len(seeds)), 1)


def sample(
    logits: AnyArray,
    seed: Integers,
    offset: Integers,
    *,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: AnyArray | None = None,
) -> Array:
    """Draws one token a row: the one that `rowseed.sample` draws from the same logits, settings, seed and offset.

    `seed`, `offset` and each setting is a Python scalar, a list, or a JAX or NumPy array of [B] or []. A bad Python
    value raises. A bad value inside an array gives its row `NO_TOKEN`, as does a row with no live logit.

    Args:
        logits: [B, V] in float32, bfloat16 or float16.
        seed: 64 bits that name the request's noise. JAX's arrays hold 32 by default, so for those, and under `jit`,
            it is what `pack_seeds` gives.
        offset: the number of tokens before the one being drawn, in any form that `seed` takes, or as a JAX array.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint" (0, 1, 2 in an array).
        allowed: an int32 or uint32 [B, ceil(V / 32)] bitmask; token i is bit `i % 32` of word `i // 32`. Or a
            bool [B, V] mask.

    Returns:
        The int32 [B] tokens.

    Example:
        >>> import jax.numpy as jnp
        >>> logits = jnp.cos(jnp.arange(12.0)).reshape(2, 6)
        >>> rowseed.jax.sample(logits, seed=[42, 7], offset=10, temperature=0.8, top_k=3)
        Array([5, 0], dtype=int32)
    """
    batch = make_batch(logits, (temperature, top_k, top_p, min_p, filter_order), allowed)
    rows = batch.logits.shape[0]
    tokens: Array = operations.sample(batch, word64("seed", seed, rows), word64("offset", offset, rows))
    return tokens


def sample_with_logprobs(
    logits: AnyArray,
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
    allowed: AnyArray | None = None,
) -> SampleResult:
    """Draws the token of `sample`, and gives its log-probability, its rank and the `top_n` best tokens.

    The log-probabilities have the bits and the derivatives of `logprobs`.

    Args:
        logits: [B, V] in float32, bfloat16 or float16.
        seed: 64 bits that name the request's noise. Under `jit`, what `pack_seeds` gives.
        offset: the number of tokens before the one being drawn.
        mode: "raw" is at temperature 1 over all live tokens, "scaled" at the row's temperature, and "filtered" at that
            temperature over the kept tokens.
        top_n: how many of the best tokens to list, from 0 to V. It sets a shape, so under `jit` it must be static.
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 or uint32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.

    Example:
        >>> import jax.numpy as jnp
        >>> logits = jnp.log(jnp.array([[0.2, 0.5, 0.3]]))
        >>> drawn = rowseed.jax.sample_with_logprobs(logits, seed=42, offset=0, mode="filtered", top_n=3, top_p=0.8)
        >>> print(drawn.top_tokens, *(f"{p:.3f}" for p in jnp.exp(drawn.top_logprobs[0]).tolist()))
        [[ 1  2 -1]] 0.625 0.375 0.000
    """
    batch = make_batch(logits, (temperature, top_k, top_p, min_p, filter_order), allowed, mode)
    rows, vocab = batch.logits.shape
    if isinstance(top_n, Array):
        raise TypeError("top_n must be a Python integer, got an array: under `jit`, name it in static_argnames")
    if not 0 <= (top_n := values.integer("top_n", top_n)) <= vocab:
        raise ValueError(f"top_n must be between 0 and the vocabulary's size, {vocab}, got {top_n}")
    noise = word64("seed", seed, rows), word64("offset", offset, rows)
    return SampleResult(*operations.sample_with_logprobs(batch, *noise, filtered=mode == "filtered", top_n=top_n))


def logprobs(
    logits: AnyArray,
    tokens: AnyArray,
    *,
    mode: Mode | None = None,
    temperature: Reals = 1.0,
    top_k: Integers = 0,
    top_p: Reals = 1.0,
    min_p: Reals = 0.0,
    filter_order: Orders = "top_k_first",
    allowed: AnyArray | None = None,
) -> Array:
    """The float32 log-probabilities of `tokens`, with the bits of `rowseed.logprobs`.

    They have a reverse-mode derivative in `logits` and `temperature`, with the kept set as a constant. A negative id
    is padding, with the value 0. An id past the vocabulary, or any id in a row with no token, gives NaN. A token that
    the mode does not count gives -inf. None of these has a gradient. A setting has one value for each b.

    Args:
        logits: [B, V] or [B, T, V] in float32, bfloat16 or float16.
        tokens: one integer id for each row of logits, as [B] or [B, T]; or n of them, on one more axis.
        mode: "raw" scores at temperature 1, "scaled" at the row's temperature, and "filtered" at that temperature over
            the kept tokens. It may be left out only where no setting is given, and is then "raw".
        temperature: at least 0; below 1e-5 the row is greedy.
        top_k: keeps exactly the k largest logits, ties by id; off for 0 or less.
        top_p: keeps the fewest tokens that reach this probability; off for 1 or more.
        min_p: keeps the tokens with at least this share of the largest probability.
        filter_order: what top-p normalises over: "top_k_first", "min_p_first" or "joint".
        allowed: the tokens that count: an int32 or uint32 [..., ceil(V / 32)] bitmask, or a bool [..., V] mask.

    Returns:
        An array with the shape of `tokens`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> logits = jnp.log(jnp.array([[0.2, 0.5, 0.3]]))
        >>> print(jax.grad(lambda x: rowseed.jax.logprobs(x, jnp.array([1])).sum())(logits).round(3))
        [[-0.2  0.5 -0.3]]
    """
    batch = make_batch(logits, (temperature, top_k, top_p, min_p, filter_order), allowed, mode, positions=True)
    scores: Array = operations.logprobs(*with_scored(batch, tokens), filtered=mode == "filtered")
    return scores.reshape(tokens.shape)
