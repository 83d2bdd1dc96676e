"""The arithmetic of stream 1 on int64 tensors. Philox also runs on Python integers.

No product leaves int64, no float is viewed as an integer, and shifts are the named functions: compilers and
accelerators differ on each of those.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from rowseed._core.constants import (
    BLOCK_LANE,
    EXP,
    LIMIT,
    LOG,
    MAX_GAP,
    NATS_PER_UNIT,
    SEED_LANE,
    SPOT_LANE,
    TOKEN_LANE,
    UNITS_PER_NAT,
)

Words: TypeAlias = Any  # an int or an int64 tensor

_LOW32 = 0xFFFFFFFF


def right(value: Words, bits: Words) -> Words:
    return torch.bitwise_right_shift(value, bits) if isinstance(value, Tensor) else value >> bits


def uploaded(value: float, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A vector that XLA takes as an input. It would bake a scalar into its graph, and compile again for the next."""
    return torch.full((length,), value, dtype=dtype, device="cpu").to(device)


def unfused(product: Tensor) -> Tensor:
    """The same values, in a form that XLA does not fuse with the addition that follows."""
    return torch.where(product.isnan(), torch.nan, product)


def _multiply(word: Words, multiplier: int) -> tuple[Words, Words]:
    """The high and low halves of an unsigned 32 x 32-bit product."""
    product = word * (multiplier - (1 << 32))
    return right(product, 32) + word, product & _LOW32


def philox(counter: Sequence[Words], key: Sequence[Words]) -> list[Words]:
    a, b, c, d = counter
    key_low, key_high = key
    for _ in range(10):
        a_high, a_low = _multiply(a, 0xD2511F53)
        c_high, c_low = _multiply(c, 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ key_low, c_low, a_high ^ d ^ key_high, a_low
        key_low, key_high = (key_low + 0x9E3779B9) & _LOW32, (key_high + 0xBB67AE85) & _LOW32
    return [a, b, c, d]


def _halves(value: Words) -> tuple[Words, Words]:
    return value & _LOW32, right(value, 32) & _LOW32


def words(seed: Words, offset: Words, lane: Words, n: Words) -> list[Words]:
    return philox((n & _LOW32, lane, *_halves(offset)), _halves(seed))


def derive_seed(seed: Words, index: Words) -> Words:
    if device := next((v.device for v in (seed, index) if isinstance(v, Tensor) and v.device.type == "xla"), None):
        seed, index = (v if isinstance(v, Tensor) else uploaded(v, 1, torch.int64, device)[0] for v in (seed, index))
    low, high, _, _ = words(seed, index, SEED_LANE, 0)
    signed_high = (high ^ (1 << 31)) - (1 << 31)
    return signed_high * (1 << 32) + low


def word_range(seed: Tensor, offset: Tensor, lane: int, start: int, stop: int) -> Tensor:
    """word(seed, offset, lane, i) for i in [start, stop), along the last axis, where seed and offset have size 1."""
    calls = torch.arange(start // 4, (stop + 3) // 4, device=seed.device)
    return torch.stack(words(seed, offset, lane, calls), -1).flatten(-2)[..., start % 4 : start % 4 + stop - start]


def horner(coefficients: Sequence[int], t: Tensor) -> Tensor:
    result: Words = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = right(t * result, 32) + coefficient
    return result  # type: ignore[no-any-return]


def depth(value: Tensor) -> Tensor:
    """-log2(value / 2^62), in units of 2^-40."""
    exponent = torch.zeros_like(value)
    for step in (32, 16, 8, 4, 2, 1):
        shift = (value <= LIMIT >> step) * step
        value, exponent = torch.bitwise_left_shift(value, shift), exponent + shift
    t = right(LIMIT - value, 30)
    fraction: Tensor = right(t * horner(LOG, t), 22)
    return exponent * (1 << 40) + fraction


def _power(gap: Tensor) -> tuple[Tensor, Tensor]:
    """2^(40 - gap / 2^24), as a mantissa and a right shift."""
    return horner(EXP, (-gap & 0xFFFFFF) * (1 << 8)) * (1 << 10), right(gap + 0xFFFFFF, 24)


def weight(gap: Tensor) -> Tensor:
    return torch.bitwise_right_shift(*_power(gap))


def moment(gap: Tensor) -> Tensor:
    """The weight times the gap in bits."""
    mantissa, shift = _power(gap)
    return torch.bitwise_right_shift(right(mantissa, 10) * gap, shift + 14)


def share(gap: Tensor) -> Tensor:
    """The weight in float32, for gradients. It keeps the low bits that the last shift drops."""
    mantissa, shift = _power(gap)
    inverse = torch.bitwise_right_shift(torch.full_like(shift, 1 << 48), shift).float() * 2.0**-48
    return torch.where(gap < MAX_GAP, mantissa.float() * inverse, 0)


def noise(seed: Tensor, offset: Tensor, start: int, stop: int) -> Tensor:
    """The noise of the tokens in [start, stop), along the last axis."""
    first_block, stop_block = start // 32, (stop + 31) // 32

    def exponential(lane: int, begin: int, end: int) -> Tensor:
        return depth((word_range(seed, offset, lane, begin, end) | 1) * (1 << 30))

    first = exponential(BLOCK_LANE, first_block, stop_block).unsqueeze(-1)
    later = exponential(TOKEN_LANE, first_block * 32, stop_block * 32).unflatten(-1, (-1, 32))
    spot = word_range(seed, offset, SPOT_LANE, first_block, stop_block).unsqueeze(-1) & 31
    at_spot = torch.arange(32, device=seed.device) == spot
    values: Tensor = right(depth(first + torch.where(at_spot, 0, later * 32)), 16)
    return values.flatten(-2)[..., start % 32 : start % 32 + stop - start]


def scale(temperature: Tensor) -> Tensor:
    # With a Python numerator, torch would multiply by a rounded reciprocal.
    return torch.full_like(temperature, UNITS_PER_NAT) / temperature.clamp(max=2.0**24)


def height(logits: Tensor, scale: Tensor) -> Tensor:
    return (logits * scale).clamp(-float(LIMIT), float(LIMIT)).long()


def gap(max_logit: Tensor, logits: Tensor, scale: Tensor, limit: int = MAX_GAP) -> Tensor:
    return ((max_logit - logits) * scale).clamp(max=float(limit)).long()


def log_total(total: Tensor) -> Tensor:
    units: Tensor = right((22 << 40) - depth(total), 16)
    return units


def mean_gap(total: Tensor, moments: Tensor) -> Tensor:
    return (moments.float() / total.float() * 2.0**24).long()


def entropy(total: Tensor, moments: Tensor) -> Tensor:
    return (log_total(total) + mean_gap(total, moments)).float() * NATS_PER_UNIT


def logprob(max_logit: Tensor, logits: Tensor, scale: Tensor, total: Tensor) -> Tensor:
    return (-(gap(max_logit, logits, scale, LIMIT) + log_total(total))).float() * NATS_PER_UNIT
