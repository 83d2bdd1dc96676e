"""The methods of `ShardBackend`, but for the checksums, are the kernels of csrc/cpu/shard.h, argument for argument."""

import functools
from typing import Any

import torch

from rowseed._backends.reference.checksums import Checksums
from rowseed._core.batch import Batch

from . import CpuBackend


class Shards(Checksums):
    def __init__(self, whole_rows: CpuBackend, batch: Batch) -> None:
        self.module, self.batch = whole_rows.module, batch
        words = self.module.shard_kept_words(batch)
        self.kept = batch.logits.new_empty((*batch.logits.shape[:2], words), dtype=torch.float32)

    def __getattr__(self, method: str) -> Any:
        kernel = getattr(self.module, f"shard_{method}")
        return functools.partial(kernel, (torch.get_num_threads(), self.batch, self.kept))
