"""A set of tokens as int32 words, in which token i is bit `i mod 32` of word `i >> 5`."""

import torch
from torch import Tensor

from .batch import BLOCK


def unpack_bits(words: Tensor) -> Tensor:
    bits = torch.arange(BLOCK, device=words.device)
    return (torch.bitwise_right_shift(words.long().unsqueeze(-1), bits) & 1).bool().flatten(-2)


def pack_bits(flags: Tensor) -> Tensor:
    """By way of bytes, so that a large mask needs no int64 for each flag."""
    eights = torch.nn.functional.pad(flags.to(torch.uint8), (0, -flags.shape[-1] % BLOCK)).unflatten(-1, (-1, 4, 8))
    places = torch.arange(8, device=flags.device)
    octets = torch.bitwise_left_shift(eights, places.to(torch.uint8)).sum(-1, dtype=torch.uint8)
    unsigned = torch.bitwise_left_shift(octets.long(), places[:4] * 8).sum(-1)
    return ((unsigned ^ (1 << 31)) - (1 << 31)).int()
