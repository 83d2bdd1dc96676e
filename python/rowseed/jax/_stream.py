"""The arithmetic of stream 1, as docs/stream.md defines it, in 32-bit integers.

No float product here feeds an add unless it is exact, so it does not matter what XLA fuses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rowseed._core.batch import BLOCK
from rowseed._core.constants import (
    BLOCK_LANE,
    EXP,
    LIMIT,
    LOG,
    MAX_GAP,
    NATS_PER_UNIT,
    SPOT_LANE,
    TOKEN_LANE,
    UNITS_PER_NAT,
)

from . import _floats as floats
from ._wide import Wide, high_product

MAX_NOISE = 897245512  # 53.48 bits; see `noise_bounds`


def philox(counter: Sequence[Array], key: Sequence[Array]) -> Sequence[Array]:
    """The counter's words have one shape. A loop compiles much faster than ten rounds written out."""
    first, second = jnp.uint32(0xD2511F53), jnp.uint32(0xCD9E8D57)

    def one_round(words: tuple[Array, ...], number: Array) -> tuple[tuple[Array, ...], None]:
        a, b, c, d = words
        low, high = key[0] + number * jnp.uint32(0x9E3779B9), key[1] + number * jnp.uint32(0xBB67AE85)
        return (high_product(c, second) ^ b ^ low, c * second, high_product(a, first) ^ d ^ high, a * first), None

    return lax.scan(one_round, tuple(counter), jnp.arange(10, dtype=jnp.uint32))[0]


def words(seed: Wide, offset: Wide, lane: Array, n: Array) -> Array:
    """The stream's `words`, on a new last axis."""
    counter = [jnp.zeros_like(seed.low, shape=n.shape) + part.astype(jnp.uint32) for part in (n, lane, *offset)]
    return jnp.stack(philox(counter, seed), -1)


def _polynomial(coefficients: Sequence[int], t: Array) -> Array:
    value = jnp.uint32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = high_product(value, t) + coefficient
    return value  # type: ignore[no-any-return]


def depth(value: Wide) -> Wide:
    """-log2(value / 2^62), in units of 2^-40."""
    # With u = value - 1, the definition's 2^62 - (value << doublings) is ~u << doublings, modulo 2^62.
    u = value.minus(Wide.of(jnp.uint32(1)))
    short = u.high == 0
    upper, lower = jnp.where(short, u.low, u.high), jnp.where(short, 0, ~u.low)
    zeros = lax.clz(upper)
    t = ~upper << zeros | lower >> (32 - zeros)
    doublings = jnp.where(short, zeros + 30, zeros - 2)
    fraction = Wide.of(t).times(_polynomial(LOG, t)).right(22)
    return Wide(fraction.low, fraction.high + (doublings << 8))


def block_noise(seed: Wide, offset: Wide, blocks: Array) -> Array:
    """int32 [n, 32], for a vector of n blocks. Each takes eight Philox calls for its tokens, and two of its own."""
    calls = jnp.concatenate([blocks[:, None] * 8 + jnp.arange(8, dtype=jnp.int32), jnp.stack([blocks >> 2] * 2, 1)], 1)
    random = words(seed, offset, jnp.array([[TOKEN_LANE] * 8 + [BLOCK_LANE, SPOT_LANE]]), calls)
    own = jnp.take_along_axis(random[:, 8:], blocks[:, None, None] & 3, 2, mode="clip")
    # The exponentials of the 32 tokens, then the block's first.
    exponentials = depth(Wide.of(jnp.concatenate([random[:, :8].reshape(-1, BLOCK), own[:, 0]], 1) | 1).left(30))
    at_spot = jnp.arange(BLOCK, dtype=jnp.uint32)[None] == own[:, 1] % BLOCK
    later = Wide(*(jnp.where(at_spot, 0, half[:, :BLOCK]) for half in exponentials))
    first = Wide(*(half[:, BLOCK:] for half in exponentials))
    return depth(first.plus(later.left(5))).right(16).low.astype(jnp.int32)


def noise_bounds(seed: Wide, offset: Wide, blocks: int) -> Array:
    """For each of the first blocks, at least the noise of its tokens. `noise_bound` in kernels/stream.py proves it."""
    random = words(seed, offset, jnp.uint32(BLOCK_LANE), jnp.arange((blocks + 3) // 4)).reshape(-1)[:blocks]
    distance = jnp.minimum(~random | 1, 0x7FFFFFFF).astype(jnp.int32)
    return ((127 << 23) - floats.bits_of(distance.astype(jnp.float32))) * 2 + MAX_NOISE


def scale_of(temperature: Array) -> Array:
    return floats.divide(jnp.float32(UNITS_PER_NAT), jnp.minimum(temperature, 2.0**24))


def power(gap: Array) -> tuple[Array, Array]:
    """2^(30 - gap / 2^24), as a mantissa and a right shift."""
    return _polynomial(EXP, -gap << 8), gap + 0xFFFFFF >> 24


def weight(gap: Array) -> Wide:
    mantissa, shift = power(gap)
    return Wide(jnp.where(shift < 10, mantissa << (10 - shift), mantissa >> (shift - 10)), mantissa >> (22 + shift))


class Softmax(NamedTuple):
    """What turns a row's levels into heights, weights and log-probabilities."""

    max_logit: Array  # the largest live one
    scale: Array

    def _real_gap(self, levels: Array) -> Array:
        return (self.max_logit - floats.float_at(levels)) * self.scale

    def _gap(self, levels: Array) -> Array:
        return jnp.minimum(self._real_gap(levels), float(MAX_GAP)).astype(jnp.int32).astype(jnp.uint32)

    def weight(self, levels: Array) -> Wide:
        """The stream's `w`. It is 0 for a dead token."""
        return weight(self._gap(levels))

    def share(self, levels: Array) -> Array:
        """The weight in float32, for gradients. It keeps the low bits that the last shift drops."""
        mantissa, shift = power(gap := self._gap(levels))
        return jnp.where(gap < MAX_GAP, floats.scaled(floats.rounded(mantissa), 10 - shift.astype(jnp.int32)), 0)

    def drop(self, levels: Array) -> Array:
        """How far a height is below the first token's, as int32. It stops at 48 bits, which no noise makes up.

        Heights are whole floats of up to 62 bits, whose difference would round. Their remainders modulo 2^30 are exact.
        """

        def remainder(height: Array) -> Array:
            return (height - jnp.trunc(height * 2.0**-30) * 2.0**30).astype(jnp.int32)

        top, heights = jnp.trunc(self.max_logit * self.scale), jnp.trunc(floats.float_at(levels) * self.scale)
        return jnp.where(top - heights < float(MAX_GAP), remainder(top) - remainder(heights) & (1 << 30) - 1, MAX_GAP)

    def logprob(self, levels: Array, total: Wide) -> Array:
        gap = jnp.minimum(self._real_gap(levels), float(LIMIT))
        log_total = Wide(jnp.uint32(0), jnp.uint32(22 << 8)).minus(depth(total)).right(16).low  # under 2^29
        near = floats.rounded(jnp.minimum(gap, 2.0**30).astype(jnp.int32).astype(jnp.uint32) + log_total)
        # From 2^30, a sum rounds at multiples of 64. So the low five bits count only by whether any is set, and with
        # that noted in the sixth, `log_total` is exact as a float.
        far = gap + floats.rounded((log_total | (log_total & 31) + 31) >> 5 << 5)
        units = jnp.where(gap < 2.0**30, near, far)
        return jnp.where(units == 0, 0, units * -NATS_PER_UNIT)
