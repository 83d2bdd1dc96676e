"""The arithmetic of stream 1, as docs/stream.md defines it.

It is integer arithmetic, and float32 operations that are each rounded on their own, so every device gives the same
bits. Each function takes scalars or tensors of any shape, unless it says otherwise.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rowseed._core import constants

TOKEN_LANE = tl.constexpr(constants.TOKEN_LANE)
BLOCK_LANE = tl.constexpr(constants.BLOCK_LANE)
COIN_LANE = tl.constexpr(constants.COIN_LANE)
UNITS_PER_NAT = tl.constexpr(constants.UNITS_PER_NAT)
NATS_PER_UNIT = tl.constexpr(constants.NATS_PER_UNIT)
GREEDY_BELOW = tl.constexpr(constants.GREEDY_BELOW)
MAX_GAP = tl.constexpr(float(constants.MAX_GAP))
LIMIT = tl.constexpr(constants.LIMIT)
REAL_LIMIT = tl.constexpr(float(constants.LIMIT))
MAX_NOISE = tl.constexpr(897245512)  # 53.48 bits; see `noise_bound`
BITS_PER_UNIT = tl.constexpr(2.0**-24)
# A float sum of rough weights is within this share of the weights' sum, or of 2^40 if that is more. The error is under
# 5e-5: 1.2e-5 from the roundings of gaps of up to 48 bits, 4e-6 from the truncation of 2^22 weights, 1e-6 from exp2,
# and 6e-8 for each level of float additions, of which there are under 500.
MARGIN = tl.constexpr(2.0**-13)


class Softmax(NamedTuple):
    """What turns a row's logits into integer weights."""

    max_logit: tl.tensor  # the largest live one
    scale: tl.tensor


@triton.jit
def depth(value: tl.tensor) -> tl.tensor:
    """-log2(value / 2^62), in units of 2^-40."""
    # A float's exponent counts the leading zeros on every target. However it rounds, the count is right or one over.
    exponent = (62 + 127 - (value.to(tl.float32).to(tl.int32, bitcast=True) >> 23)).to(tl.int64)
    exponent -= ((value << exponent) > LIMIT).to(tl.int64)
    t = (((1 << 62) - (value << exponent)) >> 30).to(tl.uint32)
    a = tl.umulhi(tl.umulhi(tl.full(t.shape, 831767072, tl.uint32), t), t)
    a = tl.umulhi(a, t) + 403708834
    a = tl.umulhi(a, t) + 282895010
    a = tl.umulhi(a, t) + 387188613
    a = tl.umulhi(a, t) + 516805324
    a = tl.umulhi(a, t) + 774511063
    a = tl.umulhi(a, t) + 1549082275
    return (exponent << 40) + ((t.to(tl.int64) * a.to(tl.int64)) >> 22)


@triton.jit
def _power(gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """2^(30 - gap / 2^24), as a mantissa and a right shift."""
    t = (gap * -256).to(tl.uint32)  # it wraps, which leaves the fraction
    a = tl.umulhi(tl.full(t.shape, 2017903, tl.uint32), t) + 9654007
    a = tl.umulhi(a, t) + 59934847
    a = tl.umulhi(a, t) + 257869054
    a = tl.umulhi(a, t) + 744266012
    return tl.umulhi(a, t) + 1073741824, (gap + 0xFFFFFF) >> 24


@triton.jit
def gap_of(softmax: Softmax, logits: tl.tensor) -> tl.tensor:
    return tl.minimum((softmax.max_logit - logits) * softmax.scale, MAX_GAP).to(tl.int32)


@triton.jit
def weight(softmax: Softmax, logits: tl.tensor) -> tl.tensor:
    """The stream's `w`, as int64. It is 0 for -inf."""
    return weight_at(gap_of(softmax, logits))


@triton.jit
def weight_at(gap: tl.tensor) -> tl.tensor:
    mantissa, shift = _power(gap)
    return (mantissa.to(tl.int64) << 10) >> shift.to(tl.int64)


@triton.jit
def moment(softmax: Softmax, logits: tl.tensor) -> tl.tensor:
    """The weight times the gap in bits. The compiler shares its polynomial with that of `weight`."""
    gap = gap_of(softmax, logits)
    mantissa, shift = _power(gap)
    return (mantissa.to(tl.int64) * gap.to(tl.uint32).to(tl.int64)) >> (shift + 14).to(tl.int64)


@triton.jit
def rough_weight(softmax: Softmax, logits: tl.tensor) -> tl.tensor:
    """About `weight / 2^40`, for a fifth of the work. It is no part of the stream, and only ever serves in a bound."""
    return tl.exp2((logits - softmax.max_logit) * (softmax.scale * BITS_PER_UNIT))


@triton.jit
def share(softmax: Softmax, logits: tl.tensor) -> tl.tensor:
    """The weight in float32, for gradients. It keeps the low bits that the last shift drops."""
    gap = gap_of(softmax, logits)
    mantissa, shift = _power(gap)
    power_of_two = ((127 + 10 - shift) << 23).to(tl.float32, bitcast=True)
    return tl.where(gap < (48 << 24), mantissa.to(tl.float32) * power_of_two, 0.0)


@triton.jit
def whole_gap(softmax: Softmax, logits: tl.tensor) -> tl.tensor:
    return tl.minimum((softmax.max_logit - logits) * softmax.scale, REAL_LIMIT).to(tl.int64)


@triton.jit
def log_total(total: tl.tensor) -> tl.tensor:
    return ((22 << 40) - depth(total)) >> 16


@triton.jit
def mean_gap(total: tl.tensor, moments: tl.tensor) -> tl.tensor:
    return (tl.div_rn(moments.to(tl.float32), total.to(tl.float32)) * 16777216.0).to(tl.int64)


@triton.jit
def logprob(softmax: Softmax, logits: tl.tensor, total: tl.tensor) -> tl.tensor:
    return (0 - whole_gap(softmax, logits) - log_total(total)).to(tl.float32) * NATS_PER_UNIT


@triton.jit
def scale_of(temperature: tl.tensor) -> tl.tensor:
    """That of temperature 1 for a cold or bad one."""
    divisor = tl.where(temperature >= GREEDY_BELOW, tl.minimum(temperature, 16777216.0), 1.0)
    return tl.div_rn(tl.full((), UNITS_PER_NAT, tl.float32), divisor)


@triton.jit
def height(logits: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(logits * scale, -REAL_LIMIT), REAL_LIMIT).to(tl.int64)


@triton.jit
def words(seed: tl.tensor, offset: tl.tensor, lane: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, ...]:
    a, b, c, d = tl.philox(seed, n, lane, offset.to(tl.uint32), (offset >> 32).to(tl.uint32), 10)
    return a, b, c, d


@triton.jit
def word(seed: tl.tensor, offset: tl.tensor, lane: tl.tensor, i: tl.tensor) -> tl.tensor:
    a, b, c, d = words(seed, offset, lane, i >> 2)
    odd = (i & 1) != 0
    return tl.where((i & 2) != 0, tl.where(odd, d, c), tl.where(odd, b, a))


@triton.jit
def word_runs(seed: tl.tensor, offset: tl.tensor, lane: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Words 4n to 4n + 3, on two new axes of size 2."""
    a, b, c, d = words(seed, offset, lane, n)
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _exponential(random: tl.tensor) -> tl.tensor:
    return depth((random | 1).to(tl.int64) << 30)


@triton.jit
def _first_and_spot(seed: tl.tensor, offset: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, spot = tl.split(word(seed, offset, tl.arange(0, 2)[None, :] + BLOCK_LANE, blocks[:, None]))
    return _exponential(first), (spot & 31).to(tl.int32)


@triton.jit
def noise(seed: tl.tensor, offset: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Of a vector of int32 ids."""
    first, spot = _first_and_spot(seed, offset, ids >> 5)
    later = _exponential(word(seed, offset, TOKEN_LANE, ids))
    return depth(first + tl.where((ids & 31) == spot, 0, later << 5)) >> 16


@triton.jit
def block_noise(seed: tl.tensor, offset: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """[n, 32], for a vector of n blocks. Four tokens share a Philox call."""
    first, spot = _first_and_spot(seed, offset, blocks)
    runs = word_runs(seed, offset, TOKEN_LANE, blocks[:, None] * 8 + tl.arange(0, 8)[None, :])
    later = _exponential(tl.reshape(runs, (blocks.shape[0], 32)))
    return depth(first[:, None] + tl.where(tl.arange(0, 32)[None, :] == spot[:, None], 0, later << 5)) >> 16


@triton.jit
def noise_bound(block_word: tl.tensor) -> tl.tensor:
    """At least the noise of each token of the block: 53.48 - log2(2^32 - (word | 1)) bits, as int32.

    No token's exponential is less than the block's `first`, which is -log2(u) for u = (word | 1) / 2^32. That is at
    least (1 - u) / ln 2. So the noise, 22 - log2(first), is at most 54 + log2(ln 2) - log2(2^32 - (word | 1)), and
    MAX_NOISE rounds 53.471 up past the errors of `depth`. tests/native/bounds.cpp checks every word.
    """
    distance = tl.minimum((block_word ^ 0xFFFFFFFF) | 1, 0x7FFFFFFF).to(tl.int32)
    # A float's bits, read as an integer, never exceed its logarithm.
    return ((127 << 23) - distance.to(tl.float32).to(tl.int32, bitcast=True)) * 2 + MAX_NOISE
