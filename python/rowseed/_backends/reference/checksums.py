"""`seal` and `unseal` of `ShardBackend`, which find the rows on which the ranks were given different arguments.

A row's checksum is the sum of its arguments, each times an odd number, modulo 2^64. So a difference in one argument
always shows. Only a row's own entries of the tables count, since the rest may be stale.
"""

import struct

import torch
from torch import Tensor

from rowseed._backends.shard_protocol import MASK_FACTOR, SCORED_FACTOR, SETTING_FACTORS
from rowseed._core import values
from rowseed._core.batch import Batch
from rowseed._core.settings import SETTINGS

from .order import NO_KEY


class Checksums:
    batch: Batch

    def seal(self, entries: Tensor, start: int, for_largest: bool, message: Tensor) -> None:
        checksum = _checksums(self.batch, start)
        parts = [checksum, entries[:, 1:], ~checksum] if for_largest else [entries, checksum]
        torch.cat(parts, 1, out=message)

    def unseal(self, messages: Tensor, for_largest: bool, entries: Tensor) -> None:
        stated = ~messages[..., :1] if for_largest else messages[:1, :, -1:]
        entries.copy_(messages[..., :-1]).masked_fill_((messages[..., -1:] != stated).any(0), NO_KEY)


def _checksums(batch: Batch, start: int) -> Tensor:
    """int64 [R, 1]."""
    requests, positions, _ = batch.logits.shape
    total = batch.logits.new_zeros(requests, dtype=torch.int64)
    entry = None if batch.index is None else batch.index.long().clamp(0, max(batch.slots - 1, 0))
    for (name, column), factor in zip(batch.settings.items(), SETTING_FACTORS, strict=True):
        is_real = SETTINGS[name].dtype.is_floating_point
        if not isinstance(column, Tensor):
            start += factor * (struct.unpack("i", struct.pack("f", column))[0] if is_real else int(column))
        elif column.numel():
            words = column.float().view(torch.int32).long() if is_real else column.long()
            total.add_(words if entry is None or name == "offset" or not words.dim() else words[entry], alpha=factor)
    total = (total + values.word64("", start % (1 << 64)))[:, None].repeat(1, positions)
    for listed, factor in (batch.allowed, MASK_FACTOR), (batch.scored, SCORED_FACTOR):
        if listed is not None:
            odd = torch.arange(1, 2 * listed.shape[2] + 1, 2, device=listed.device)
            total.add_((listed.long() * odd.pow(3)).sum(2), alpha=factor)
    if batch.index is not None and entry is not None:
        total.masked_fill_(batch.index.long().ne(entry)[:, None], 0)
    return total.view(-1, 1)
