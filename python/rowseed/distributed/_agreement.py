"""Finds the rows on which the ranks were given different arguments, within a call's first collective.

A row's checksum is the sum of its arguments, each times an odd number, modulo 2^64. So a difference in one argument
always shows. The host never reads it: a row that the ranks differ on loses its entries, and so has no token.
"""

import struct

import torch
from torch import Tensor

from rowseed._backends.reference.order import NO_KEY
from rowseed._core import values
from rowseed._core.batch import Batch
from rowseed._core.settings import SETTINGS

from ._shard import VocabShard

_FACTORS = [pow(0x9E3779B97F4A7C15, power, 1 << 63) for power in range(1, len(SETTINGS) + 4)]


def checksums(batch: Batch, promise: int) -> Tensor:
    """int64 [R, 1]. Only a row's own entries of the tables count, since the rest may be stale."""
    (requests, positions, _), slots = batch.logits.shape, batch.slots
    *of_settings, of_mode, of_mask, of_ids = _FACTORS
    total = batch.logits.new_zeros(requests, dtype=torch.int64)
    entry, of_scalars = None, (batch.mode + 3 * promise) * of_mode
    if batch.index is not None:
        entry = batch.index.long().clamp(0, max(slots - 1, 0))
        total += entry != batch.index.long()
    for (name, column), factor in zip(batch.settings.items(), of_settings, strict=True):
        is_real = SETTINGS[name].dtype.is_floating_point
        if not isinstance(column, Tensor):
            of_scalars += factor * (struct.unpack("i", struct.pack("f", column))[0] if is_real else int(column))
        elif column.numel():
            words = column.float().view(torch.int32).long() if is_real else column.long()
            total.add_(words if entry is None or name == "offset" or not words.dim() else words[entry], alpha=factor)
    total = (total + values.word64("", of_scalars % (1 << 64)))[:, None].repeat(1, positions)
    for listed, factor in (batch.allowed, of_mask), (batch.scored, of_ids):
        if listed is not None:
            odd = torch.arange(1, 2 * listed.shape[2] + 1, 2, device=listed.device)
            total.add_((listed.long() * odd.pow(3)).sum(2), alpha=factor)
    return total.view(-1, 1)


def gather_agreed(shard: VocabShard, entries: Tensor, checksum: Tensor) -> Tensor:
    parts = shard._gather(torch.cat([entries, checksum], 1))
    return torch.where((parts[..., -1:] == checksum).all(0), parts[..., :-1], NO_KEY).contiguous()


def largest_agreed(shard: VocabShard, first_tokens: Tensor, checksum: Tensor) -> Tensor:
    """The largest key. The largest checksum is also the least, only where all are equal."""
    largest = shard._reduce(torch.cat([checksum, first_tokens[:, 1:], ~checksum], 1), largest=True)
    return torch.where(largest[:, :1] == ~largest[:, 2:], largest[:, :2], NO_KEY).contiguous()
