"""Totals: top-p's sums of weights over much of a row, which would be slow for the row's one program to find exactly.

A float estimate only ever serves as a pair of bounds, so it decides nothing that the exact sum would not. A call that
wants the kept set needs the exact total, and spreads that over the tiles in a launch of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .order import INFINITY, long, precedes
from .row import Row, load_stored
from .stream import LIMIT, MARGIN, Softmax, rough_weight

# What the launches before `draw` leave in a tile's two words: nothing; its maximum and an estimate of its weight under
# that, as two floats in the first word; or also its exact weight, in the second.
UNKNOWN, ESTIMATED, EXACT = map(tl.constexpr, range(3))
TILES_AT_ONCE = tl.constexpr(128)  # one turn of a loop, up to a million tokens
FIRST_WEIGHT = tl.constexpr(2.0**40)
TOO_HEAVY = tl.constexpr(1 << 23)  # in first weights: more than any row has, unless an edit raises a token far above it


class Bounds(NamedTuple):
    """On a sum of weights. They are equal only if it is exact."""

    low: tl.tensor
    high: tl.tensor


@triton.jit
def any_total() -> Bounds:
    return Bounds(long(1 << 40), long(LIMIT))


@triton.jit
def store_estimate(row: Row, tile: tl.tensor, max_logit: tl.tensor, estimate: tl.tensor) -> None:
    floats = (row.workspace.tiles + 2 * tile).to(tl.pointer_type(tl.float32))
    tl.store(floats, max_logit)
    tl.store(floats + 1, estimate)


@triton.jit
def _load_tiles(row: Row, start: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Some tiles' maxima, their words, and which of them exist."""
    tiles = start + tl.arange(0, TILES_AT_ONCE)
    words, exists = row.workspace.tiles + 2 * tiles, tiles * SIZES.tile < row.blocks
    return tl.load(words.to(tl.pointer_type(tl.float32)), exists, -INFINITY), words, exists


@triton.jit
def max_of_tiles(row: Row, SIZES: tl.constexpr) -> tl.tensor:
    largest = tl.full((TILES_AT_ONCE,), -INFINITY, tl.float32)
    start = 0
    while start * SIZES.tile < row.blocks:
        largest = tl.maximum(largest, _load_tiles(row, start, SIZES)[0])
        start += TILES_AT_ONCE
    return tl.max(largest)


@triton.jit
def _bounds(estimate: tl.tensor) -> Bounds:
    margin = (tl.maximum(estimate.to(tl.float32), FIRST_WEIGHT) * MARGIN).to(tl.int64)
    return Bounds(estimate - margin, estimate + margin)


@triton.jit
def total_bounds(row: Row, softmax: Softmax, known: tl.tensor, SIZES: tl.constexpr) -> Bounds:
    """Bounds on the weight of all live tokens, in a row that is not greedy."""
    sums = tl.full((TILES_AT_ONCE,), 0, tl.int64)
    start = 0
    while start * SIZES.tile < row.blocks:
        max_logits, words, exists = _load_tiles(row, start, SIZES)
        if known == EXACT:
            sums += tl.load(words + 1, exists, 0)
        else:
            estimates = tl.load(words.to(tl.pointer_type(tl.float32)) + 1, exists, 0.0)
            sums += (estimates * rough_weight(softmax, max_logits) * FIRST_WEIGHT).to(tl.int64)
        start += TILES_AT_ONCE
    total = tl.sum(sums)
    low, high = _bounds(total)
    return Bounds(tl.where(known == EXACT, total, low), tl.where(known == EXACT, total, high))


@triton.jit
def add_rough(total: tl.tensor, softmax: Softmax, logits: tl.tensor) -> tl.tensor:
    """An int64 in units of 2^-36, so that its error does not grow with the turns. It stops at TOO_HEAVY."""
    more = tl.minimum(tl.sum(rough_weight(softmax, logits)), TOO_HEAVY * 1.0)
    return tl.minimum(total + (more * 2.0**36).to(tl.int64), TOO_HEAVY << 36)


@triton.jit
def bounds_after_edits(stored: Bounds, lost: tl.tensor, gained: tl.tensor, factor: tl.tensor) -> Bounds:
    """From those on the stored logits, and `add_rough`'s sums of the edited tokens before and after.

    All three are under the stored maximum, and `factor` is that one's rough weight under the new maximum. The
    subtraction may cancel, so the margin is a share of what is added and taken together. MARGIN has room for the
    factor's own error of 1.3e-5, and for as much again in the weights under the new maximum.
    """
    total = ((stored.low + stored.high) >> 1).to(tl.float32) * (1 / FIRST_WEIGHT)
    lost, gained = lost.to(tl.float32) * 2.0**-36, gained.to(tl.float32) * 2.0**-36
    size = (total + lost + gained) * factor
    usable = (size < 2.0**21) & (gained < TOO_HEAVY)
    estimate = (tl.where(usable, (total - lost + gained) * factor, 0.0) * FIRST_WEIGHT).to(tl.int64)
    margin = (tl.where(usable, tl.maximum(size, 1.0), 0.0) * (FIRST_WEIGHT * MARGIN)).to(tl.int64)
    return Bounds(tl.maximum(estimate - margin, 1 << 40), tl.where(usable, estimate + margin, LIMIT))


@triton.jit(noinline=True)
def bounds_before(row: Row, softmax: Softmax, key: tl.tensor, SIZES: tl.constexpr) -> Bounds:
    """Bounds on the weight of the tokens before a live one, from a quick pass over the whole row."""
    STEP: tl.constexpr = SIZES.visit if row.logits.dtype.element_ty == tl.uint8 else SIZES.tile
    sums = tl.full((STEP,), 0, tl.int64)
    start = 0
    while start < row.blocks:
        stored, places = load_stored(row, start + tl.arange(0, STEP))
        estimates = tl.sum(tl.where(precedes(stored, places, key), rough_weight(softmax, stored), 0.0), 1)
        sums += (estimates * FIRST_WEIGHT).to(tl.int64)
        start += STEP
    return _bounds(tl.sum(sums))  # type: ignore[no-any-return]
