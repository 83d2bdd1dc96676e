"""Cut by select: each filter's prefix of the order is found by bisection, in passes that only compare and add."""

import math
from functools import cached_property

import torch
from torch import Tensor

from rowseed._backends.reference import rows as reference
from rowseed._backends.reference import stream
from rowseed._core import constants
from rowseed._core.batch import BLOCK, MAX_VOCAB, NO_TOKEN, Batch
from rowseed._core.settings import JOINT, MIN_P_FIRST
from rowseed._core.values import FLOAT32_MAX

_DEAD = -0x7F800000  # the level of -inf
_SPAN = 256  # about the square root of a vocabulary


def level_of(logits: Tensor) -> Tensor:
    """An int32 that rises with a finite float32: its magnitude's bits, with its sign.

    torch_xla cannot view a float as an integer, so the exponent is counted out by exact steps of powers of two.
    """
    magnitude = logits.abs()
    small = magnitude < 2
    magnitude, exponent = torch.where(small, magnitude * 2.0**126, magnitude), (~small).int() * 126
    for step in (64, 32, 16, 8, 4, 2, 1):
        large = magnitude >= 2.0**step
        magnitude, exponent = torch.where(large, magnitude * 2.0**-step, magnitude), exponent + large.int() * step
    bits = exponent * (1 << 23) + (magnitude * 2.0**23).int()
    return torch.where(logits < 0, -bits, bits)


def _range(length: int, device: torch.device) -> Tensor:
    """From two short ranges: torch_xla builds each on the host, and a long one takes more time than a select."""
    starts = torch.arange(0, length, _SPAN, device=device)
    return (starts[:, None] + torch.arange(_SPAN, device=device)).flatten()[:length]


def _in_blocks(values: Tensor, filler: int) -> Tensor:
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % BLOCK), value=filler)
    return torch.unflatten(padded, -1, (-1, BLOCK))


def select(levels: Tensor, costs: Tensor, budget: Tensor) -> Tensor:
    """Marks the tokens whose predecessors cost less than the budget in all. Tokens at one level have one cost."""

    def cost_of(counted: Tensor) -> Tensor:
        return torch.where(counted, costs, zero).sum(-1, keepdim=True, dtype=costs.dtype)

    # The highest level at which the budget is reached, a bit at a time from the sign.
    zero = torch.zeros_like(budget)
    last = (cost_of(levels >= 0) < budget).int() * -(1 << 31)
    for bit in reversed(range(31)):
        higher = last + (1 << bit)
        last = torch.where(cost_of(levels >= higher) >= budget, higher, last)
    ties = levels == last
    earlier_ties = ties.cumsum(-1, dtype=torch.int32) - 1
    return (levels > last) | (ties & (cost_of(levels > last) + earlier_ties * costs < budget))


class Rows(reference.Rows):
    """Nothing here reads the reference's `order` or `rank`, which sort."""

    def __init__(self, batch: Batch, chunk: reference.Chunk) -> None:
        # The reference reads the settings beside a single column, so that it builds no long range.
        super().__init__(batch._replace(logits=batch.logits[..., :1], allowed=None), chunk)
        self.places = _range(batch.logits.shape[-1], batch.logits.device)
        self.logits = reference.live_logits(batch, chunk)
        self.live = self.logits > -math.inf
        self.has_token = self.valid & self.live.any(-1, keepdim=True)
        self.max_logit = self.logits.amax(-1, keepdim=True).clamp(min=-FLOAT32_MAX)

    @cached_property
    def levels(self) -> Tensor:
        return torch.where(self.live, level_of(torch.where(self.live, self.logits, 0)), _DEAD)

    @cached_property
    def keys(self) -> Tensor:
        """A larger key comes earlier in the order, and no two are equal."""
        return self.levels.long() * MAX_VOCAB - self.places

    @cached_property
    def kept(self) -> Tensor:
        k = torch.where(self.greedy, 1, torch.where(self.top_k > 0, self.top_k.clamp(max=MAX_VOCAB), MAX_VOCAB)).int()
        by_top_k = select(self.levels, torch.ones_like(k), k)
        weights = self.weights(self.logits, self.scale)
        by_min_p = weights >= self.least_weight

        in_total = (by_top_k | (self.filter_order == JOINT)) & (by_min_p | (self.filter_order != MIN_P_FIRST))
        budget = self.top_p_threshold((weights * in_total).sum(-1, keepdim=True)).clamp(min=1)
        by_top_p = (self.top_p >= 1) | select(self.levels, weights, budget)
        return self.has_token & self.live & by_top_k & by_min_p & by_top_p

    @cached_property
    def count(self) -> Tensor:
        return self.kept.sum(-1, keepdim=True)

    @cached_property
    def noise(self) -> Tensor:
        """The three lanes go through Philox side by side, since the host traces each operation again on every call."""
        vocab = len(self.places)
        blocks = -(-vocab // BLOCK)
        tokens, by_block = blocks * BLOCK, self.places[: -(-blocks // 4)]
        calls = {constants.TOKEN_LANE: _range(tokens // 4, by_block.device), constants.BLOCK_LANE: by_block}
        calls[constants.SPOT_LANE] = by_block
        lanes = torch.cat([torch.full_like(numbers, lane) for lane, numbers in calls.items()])
        words = torch.stack(stream.words(self.seed, self.offset, lanes, torch.cat([*calls.values()])), -1).flatten(-2)
        exponentials = stream.depth((words[..., : tokens + blocks] | 1) * (1 << 30))
        later, first = exponentials[..., :tokens].unflatten(-1, (blocks, BLOCK)), exponentials[..., tokens:, None]
        spots = words[..., -4 * len(by_block) :][..., :blocks, None] & (BLOCK - 1)
        later = torch.where(torch.arange(BLOCK, device=words.device) == spots, 0, later * BLOCK)
        values: Tensor = stream.right(stream.depth(first + later), 16)
        return values.flatten(-2)[..., :vocab]

    @cached_property
    def token(self) -> Tensor:
        """A score and its id share one integer, since XLA would compute the noise again for a second reduction.

        Scores count from the first token's height. No noise makes up for MAX_GAP below it, so they stop there.
        """
        heights = stream.height(self.logits, self.scale) - stream.height(self.max_logit, self.scale)
        scores = heights.clamp(min=-constants.MAX_GAP) + self.noise
        best = torch.where(self.kept, scores * MAX_VOCAB - self.places, -constants.LIMIT).amax(-1, keepdim=True)
        return torch.where(self.has_token, -best & (MAX_VOCAB - 1), NO_TOKEN)

    def rank_from_one(self, ids: Tensor) -> Tensor:
        return (self.keys >= self.keys.gather(-1, ids)).sum(-1, keepdim=True)

    def first_tokens(self, count: int) -> Tensor:
        """The ids that start the order. They lie in the `count` blocks with the largest keys."""
        if count == 0:
            return self.keys[..., :0]
        blocks = _in_blocks(self.keys, (_DEAD - 1) * MAX_VOCAB)
        best = blocks.amax(-1).topk(min(count, blocks.shape[-2])).indices
        candidates = blocks.gather(-2, best.unsqueeze(-1).expand(*best.shape, BLOCK)).flatten(-2)
        return -candidates.topk(count).values & (MAX_VOCAB - 1)
