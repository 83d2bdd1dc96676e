"""The "Repeats" of docs/stream.md: DRY, and the ban on repeated n-grams."""

import torch
from torch import Tensor

from rowseed._core.batch import BLOCK, MAX_ALLOWED_LENGTH

from .rows import may_hold
from .stream import unfused

EXPONENT_BITS = 10
_MAX_EXPONENT = (1 << EXPONENT_BITS) - 1


def penalise_repeats(logits: Tensor, history: Tensor, values: Tensor, breakers: Tensor, entries: Tensor) -> None:
    multiplier, base, allowed, window = values.split(1, 1)
    (rows, vocab), width = logits.shape, history.shape[1]
    recent = history.long().flip(1)
    recent = recent.gather(1, (recent < 0).long().sort(stable=True).indices)  # the padding goes last
    recent = torch.where((window < 0) | (torch.arange(width, device=recent.device) < window), recent, -1)
    bits = torch.nn.functional.pad(breakers[entries].long(), (0, 1))  # a last word of zeros, for any later id
    words = bits.gather(1, (recent // BLOCK).clamp(0, breakers.shape[1]))
    breaks = (torch.bitwise_right_shift(words, recent % BLOCK) & 1 == 1) | (recent < 0)

    # Token k would continue a repeat that is as long as the history agrees with itself from k + 1 on.
    shifted = torch.nn.functional.pad(recent, (0, width), value=-1)
    going, lengths = torch.ones_like(breaks), torch.zeros_like(recent)
    for j in range(min(width, MAX_ALLOWED_LENGTH + _MAX_EXPONENT)):
        going = going & ~breaks[:, j, None] & (shifted[:, j + 1 : j + 1 + width] == recent[:, j, None])
        lengths = lengths + going
        if not may_hold(going & (multiplier > 0)):
            break
    exponents = (lengths - allowed.long()).clamp(max=_MAX_EXPONENT)
    columns = torch.where(breaks | (recent >= vocab), vocab, recent)
    longest = recent.new_full((rows, vocab + 1), -1).scatter_reduce(1, columns, exponents, "amax")[:, :vocab]

    power = torch.ones_like(logits)
    for bit in range(EXPONENT_BITS):
        power, base = torch.where(longest & (1 << bit) != 0, power * base, power), base * base
    penalty = unfused((multiplier * power).minimum(multiplier.clamp(min=2.0**126)))
    logits.copy_(torch.where((longest >= 0) & (multiplier > 0), logits - penalty, logits))
