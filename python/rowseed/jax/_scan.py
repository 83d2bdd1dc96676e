"""Scan: one row as blocks of levels, with each block's maximum; and the stream's order of its tokens.

A level is an int32 that rises with the logit. Later stages compare levels and never logits, so a subnormal logit keeps
its place in the order although XLA flushes it in arithmetic.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rowseed._core.batch import BLOCK, MAX_VOCAB
from rowseed._core.constants import GREEDY_BELOW
from rowseed._core.settings import JOINT, TOP_K_FIRST

from . import _floats as floats
from ._stream import Softmax, scale_of

DEAD = -floats.INFINITY


class Settings(NamedTuple):
    """Of one row: int32 or float32, and not yet checked."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    filter_order: Array


class Key(NamedTuple):
    """A place in the order, or an array of them. As a cut, it is the last place that is kept."""

    level: Array
    id: Array

    @staticmethod
    def last_at(level: Array) -> "Key":
        return Key(level, jnp.full_like(level, MAX_VOCAB))

    def keeps(self, other: "Key") -> Array:
        return (other.level > self.level) | ((other.level == self.level) & (other.id <= self.id))

    def previous(self) -> "Key":
        """The cut that keeps the tokens before this one."""
        return Key(self.level, self.id - 1)

    def at(self, place: Array) -> "Key":
        return Key(self.level[place], self.id[place])

    def tightened(self, other: "Key", wanted: Array | bool = True) -> "Key":
        """The earlier of two cuts where that is wanted, and otherwise this one."""
        earlier = wanted & self.keeps(other)
        return Key(jnp.where(earlier, other.level, self.level), jnp.where(earlier, other.id, self.id))


class Row(NamedTuple):
    """A row with no token goes through every stage with harmless values, and its results are masked last."""

    levels: Array  # [blocks, 32]
    maxima: Array  # [blocks]
    settings: Settings
    softmax: Softmax  # at the row's temperature, or at 1 if it is cold
    cold: Array
    has_token: Array

    def keys(self, blocks: Array | None = None) -> Key:
        """Of the tokens of some blocks, or of all."""
        if blocks is None:
            return keys_of(self.levels)
        return Key(self.levels[blocks], blocks[:, None] * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)[None])

    def live(self) -> Key:
        """The cut that keeps every live token."""
        return Key.last_at(jnp.full_like(self.settings.top_k, DEAD + 1))


def keys_of(levels: Array) -> Key:
    return Key(levels, jnp.arange(levels.size, dtype=jnp.int32).reshape(levels.shape))


def live_levels(logits: Array, allowed: Array | None) -> Array:
    """[blocks, 32], with DEAD for each dead token and past the end. +inf has the largest finite float's level."""
    levels = jnp.minimum(floats.level_of(logits), floats.INFINITY - 1)
    levels = jnp.pad(levels, (0, -len(levels) % BLOCK), constant_values=DEAD).reshape(-1, BLOCK)
    if allowed is None:
        return levels
    return jnp.where(allowed[:, None] >> jnp.arange(BLOCK, dtype=allowed.dtype)[None] & 1 == 1, levels, DEAD)


def scan(logits: Array, allowed: Array | None, settings: Settings) -> Row:
    levels = live_levels(logits, allowed)
    maxima = lax.optimization_barrier(levels.max(1))  # or XLA finds their maximum by another pass over the row
    temperature, top_p, min_p = map(floats.level_of, (settings.temperature, settings.top_p, settings.min_p))
    has_token = (maxima.max() > DEAD) & (temperature >= 0) & (top_p >= 0) & (min_p >= 0) & (settings.min_p <= 1)
    has_token &= (settings.filter_order >= TOP_K_FIRST) & (settings.filter_order <= JOINT)
    settings = jax.tree.map(lambda value: jnp.where(has_token, value, 0), settings)  # greedy, which is the least work
    cold = settings.temperature < GREEDY_BELOW
    max_logit = floats.float_at(jnp.maximum(maxima.max(), DEAD + 1))
    softmax = Softmax(max_logit, scale_of(jnp.where(cold, 1, settings.temperature)))
    return Row(levels, maxima, settings, softmax, cold, has_token)


def places_of_largest(levels: Array, count: int) -> Array:
    """Best first, and equals by place. They go as floats, for which alone XLA's CPU device does not sort them all."""
    return lax.top_k(floats.float_at(levels), min(count, len(levels)))[1]


def first_tokens(row: Row, count: int) -> Key:
    """The start of the order, with dead tokens last.

    They lie in the `count` blocks with the largest maxima: each such block has a token before all those outside.
    """
    candidates = row.keys(jnp.sort(places_of_largest(row.maxima, count)))
    candidates = Key(candidates.level.reshape(-1), candidates.id.reshape(-1))
    return candidates.at(places_of_largest(candidates.level, count))
