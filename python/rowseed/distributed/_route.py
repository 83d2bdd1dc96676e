"""What the host knows of a sharded call's filters, which decides its collectives."""

import math
from typing import Any

from torch import Tensor

from rowseed._backends.shard_protocol import MAX_CANDIDATES, MAX_FIRST_TOKENS
from rowseed._core import values
from rowseed._core.batch import Batch, Column
from rowseed._core.constants import GREEDY_BELOW
from rowseed._core.settings import JOINT

from ._shard import VocabShard


class Route:
    """The filters that need collectives. It sees only what the host does, so a tensor counts as on."""

    def __init__(self, batch: Batch, shard: VocabShard, max_top_k: Any) -> None:
        def may_be(column: Column, low: float, high: float) -> bool:
            return isinstance(column, Tensor) or low <= column <= high

        # In float32 a temperature just under the limit may reach it, so this leaves room.
        warm = may_be(batch.settings["temperature"], GREEDY_BELOW / 2, math.inf)
        self.top_k = warm and may_be(batch.settings["top_k"], 1, shard.vocab_size - 1)
        self.top_p = warm and may_be(batch.settings["top_p"], 0, math.nextafter(1, 0))
        self.floor = warm and may_be(batch.settings["min_p"], math.ulp(0), 1)
        self.joint = self.top_p and may_be(batch.settings["filter_order"], JOINT, JOINT)
        self.promise = _promise(batch, max_top_k)

        bound = self.promise or (
            batch.settings["top_k"] if self.top_k and isinstance(batch.settings["top_k"], int) else 0
        )
        fits = warm and bound <= min(MAX_FIRST_TOKENS, MAX_CANDIDATES // len(shard._places))
        self.candidates = bound if fits else 0
        self.filters = self.top_k or self.top_p or self.floor or (warm and self.promise is not None)


def _promise(batch: Batch, max_top_k: Any) -> int | None:
    """`max_top_k`, if only the device can tell whether each row keeps to it."""
    if max_top_k is None:
        return None
    bound = values.integer("max_top_k", max_top_k)
    if bound < 1:
        raise ValueError(f"max_top_k must be at least 1, or None, got {bound}")
    if not isinstance(batch.settings["top_k"], Tensor):
        if 1 <= batch.settings["top_k"] <= bound:
            return None
        if not isinstance(batch.settings["temperature"], Tensor) and batch.settings["temperature"] >= GREEDY_BELOW:
            raise ValueError(
                f"with max_top_k={bound}, top_k must be between 1 and {bound}, got {batch.settings['top_k']}"
            )
    return min(bound, (1 << 63) - 1)
