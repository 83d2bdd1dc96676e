"""Repair: `scan` and `score` read the logits as they are stored, and a step's one program puts their results right.

An edit can move a block's maximum only if its old or its new logit reaches that, so few blocks are read again. Sums of
weights and counts are integers, so taking the old logits out of one and putting the new ones in is exact.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .candidates import list_prefix, load_maxima, no_shortlist
from .edit_table import MAX_CELLS
from .edits import NAME, NOTHING, PART, WHOLE, Extent, build, cells_used, room_for_a_read, visit
from .order import INFINITY, KEEP_NONE, NO_KEY, long
from .row import Row, canonical, load_places, load_stored, with_edits
from .stream import Softmax, weight
from .totals import add_rough


class Change(NamedTuple):
    """What some edits do to a row's sums. The first two are found before the draw, and the others after it."""

    lost: tl.tensor  # the edited tokens' rough weights as stored, as `add_rough` sums them
    gained: tl.tensor  # and as edited
    ahead: tl.tensor  # to the count of tokens before the drawn one
    weight: tl.tensor  # to the total weight


class Repaired(NamedTuple):
    holds: tl.tensor  # what the table is left with, and how many cells it keeps
    cells: tl.tensor
    change: Change


@triton.jit
def no_change() -> Change:
    return Change(long(0), long(0), long(0), long(0))


@triton.jit(noinline=True)
def _reread(row: Row, listed: tl.tensor, count: tl.tensor, every: tl.tensor, SIZES: tl.constexpr) -> None:
    """Finds the maxima of `count` blocks again: the listed ones, or else `every` one."""
    start = 0
    tl.debug_barrier()
    while start < count:
        turns = start + tl.arange(0, SIZES.visit)
        blocks = tl.where(every, turns, tl.load(listed + turns, turns < tl.where(every, 0, count), row.blocks))
        tl.store(row.workspace.maxima + blocks, canonical(tl.max(load_stored(row, blocks)[0], 1)), blocks < row.blocks)
        start += SIZES.visit
    tl.debug_barrier()


@triton.jit
def _compare(
    row: Row, extent: Extent, softmax: Softmax, drawn: tl.tensor, change: Change, SIZES: tl.constexpr
) -> Change:
    """Sets each edited logit in the table beside the stored one. Their spare cells come holding their ids."""
    STEP: tl.constexpr = SIZES.visit * 8
    before, after = with_edits(row, NOTHING, 0), with_edits(row, WHOLE, 0)
    spare, count = row.changes.cells + extent.end, extent.end - extent.first
    lost, gained, ahead, total = change
    moved, start = count * 0, count * 0
    while start < count:
        turns = start + tl.arange(0, STEP)
        ids = tl.load(spare + turns, turns < count, -1)
        old, old_keys = load_places(before, ids)
        new, new_keys = load_places(after, ids)
        if drawn == NO_KEY:
            maxima = load_maxima(row, tl.where(old != new, ids >> 5, row.blocks))[0]
            moves = ((old != new) & (tl.maximum(old, new) >= maxima)).to(tl.int32)
            tl.debug_barrier()  # the list of blocks takes the place of the ids that have been read
            tl.store(spare + moved + tl.cumsum(moves, 0) - 1, ids >> 5, moves != 0)
            moved += tl.sum(moves)
            lost = add_rough(lost, softmax, old)
            gained = add_rough(gained, softmax, new)
        else:
            ahead += tl.sum((new_keys > drawn).to(tl.int32) - (old_keys > drawn).to(tl.int32))
            total += tl.sum(weight(softmax, new) - weight(softmax, tl.minimum(old, softmax.max_logit)))  # as in `score`
        start += STEP
    _reread(after, spare, moved, moved < 0, SIZES)
    return Change(lost, gained, ahead, total)


@triton.jit(noinline=True)
def repair(row: Row, softmax: Softmax, drawn: tl.tensor, SIZES: tl.constexpr) -> Repaired:
    """Goes through the row's edits, in as few ranges of ids as the table allows. It takes the lists and the candidates.

    Before the draw, with NO_KEY, it repairs the maxima. After it, it finds what the edits change in `score`'s sums.
    """
    cells, sources = row.changes.cells, row.changes.sources
    room = tl.minimum(2 * (row.workspace.capacity + SIZES.candidates), MAX_CELLS)
    low, span = row.stop * 0, row.blocks * 32
    change, whole, end = no_change(), low == 0, low
    while low < row.stop:
        high = tl.minimum(low + span, row.stop)
        extent = build(cells, room, sources, low, high, low * 0)
        if cells_used(extent) > room:  # a range of `visit` blocks always fits
            span, whole = (span + 63) >> 6 << 5, low < 0
        else:
            visit(cells, extent, sources, low, high, tl.full((), NAME, tl.int32))
            change = _compare(row, extent, softmax, drawn, change, SIZES)
            low, end, span = high, extent.end, tl.where(2 * cells_used(extent) <= room, 2 * span, span)
    return Repaired(tl.where(whole, WHOLE, PART), tl.where(whole, end, room_for_a_read(row.stop, SIZES)), change)


@triton.jit(noinline=True)
def repair_band(row: Row, dropped: tl.tensor, SIZES: tl.constexpr) -> None:
    """Makes the maxima those of the row's band, from whose front a filter has just taken the tokens within `dropped`.

    A cut is a whole level or the key of a live token, so a block whose key reaches it keeps its maximum.
    """
    start = 0
    tl.debug_barrier()
    while start < row.blocks:
        blocks = start + tl.arange(0, SIZES.span)
        maxima, keys = load_maxima(row, blocks)
        tl.store(
            row.workspace.maxima + blocks, tl.where(keys < row.changes.cut, -INFINITY, maxima), blocks < row.blocks
        )
        start += SIZES.span
    tl.debug_barrier()
    if dropped < KEEP_NONE:
        count = list_prefix(row, no_shortlist(), dropped, SIZES).turns
        _reread(row, row.workspace.blocks, count, count == row.blocks, SIZES)
