"""Passes by one program over a prefix of its row's order.

They reread only the blocks whose maximum reaches into the prefix. No token comes before its block's maximum, so the
other blocks hold none of it. A prefix that is read many times is kept as a shortlist of its tokens.

The program's threads hand each other values through the row's workspace. So each write there has a barrier before it,
for those that still read the old values, and one after it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .order import INFINITY, KEEP_NONE, NO_KEY, id_of, key_of, long
from .row import Row, load_blocks, load_places, places_of, shortlist_room


class Shortlist(NamedTuple):
    """The workspace lists the places of the `count` tokens that `cut` keeps. With no shortlist, that is KEEP_NONE."""

    cut: tl.tensor
    count: tl.tensor  # type: ignore[assignment]


class Listed(NamedTuple):
    """What a pass reads, 32 tokens a turn: the shortlist, listed blocks, or all blocks if `turns` is their number."""

    turns: tl.tensor
    shortlisted: tl.tensor  # the shortlist's count, or 0 for blocks


@triton.jit
def no_shortlist() -> Shortlist:
    return Shortlist(long(KEEP_NONE), tl.full((), 0, tl.int32))


@triton.jit
def load_maxima(row: Row, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each block's largest logit, and a key that is 0 to 31 above that of its first token in the order."""
    maxima = tl.load(row.workspace.maxima + blocks, blocks < row.blocks, -INFINITY)
    return maxima, key_of(maxima, blocks * 32)


@triton.jit
def lane_maxima(row: Row, SIZES: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """The largest logit in each lane of blocks. Likely tokens cluster, so neighbouring blocks differ in lane."""
    largest = tl.full((LANES,), -INFINITY, tl.float32)
    start = 0
    while start < row.blocks:
        blocks = start + tl.arange(0, SIZES.span // LANES)[:, None] * LANES + tl.arange(0, LANES)[None, :]
        largest = tl.maximum(largest, tl.max(load_maxima(row, blocks)[0], 0))
        start += SIZES.span
    return largest


@triton.jit
def max_logit_of(row: Row, SIZES: tl.constexpr) -> tl.tensor:
    return tl.max(lane_maxima(row, SIZES, SIZES.span))


@triton.jit
def first_token(row: Row, max_logit: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Its key. It is in the first block that has the row's maximum."""
    first = row.blocks
    start = 0
    while start < first:
        blocks = start + tl.arange(0, SIZES.span)
        first = tl.min(tl.where(load_maxima(row, blocks)[0] == max_logit, blocks, first))
        start += SIZES.span
    return tl.max(load_blocks(row, first + tl.arange(0, 1))[1])


@triton.jit(noinline=True)
def _list_blocks(row: Row, cut: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Lists the blocks that reach the cut, and counts them. It stops once they do not fit."""
    DEPTH: tl.constexpr = min(SIZES.span // SIZES.candidates, 16)
    LANES: tl.constexpr = SIZES.span // DEPTH
    capacity = row.workspace.capacity
    count = 0
    start = 0
    tl.debug_barrier()
    while (start < row.blocks) & (count <= capacity):
        # A lane notes its blocks as bits and writes them one a turn: few of a scatter's stores would be of use.
        lanes, depths = start + tl.arange(0, LANES), tl.arange(0, DEPTH)[:, None]
        reach = load_maxima(row, depths * LANES + lanes[None, :])[1] >= cut
        notes = tl.sum(tl.where(reach, (1 << depths) + (1 << 16), 0), 0)
        bits, found = notes & 0xFFFF, notes >> 16
        ends = count + tl.cumsum(found, 0)
        count = tl.max(ends)
        turns = tl.where(count <= capacity, tl.max(found), 0)
        while turns > 0:
            lowest = bits & -bits
            depth = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            ends -= 1
            tl.store(row.workspace.blocks + ends, depth * LANES + lanes, bits != 0)
            bits -= lowest
            turns -= 1
        start += SIZES.span
    tl.debug_barrier()
    return count


@triton.jit
def list_prefix(row: Row, shortlist: Shortlist, cut: tl.tensor, SIZES: tl.constexpr) -> Listed:
    """Lists at least the tokens that the cut keeps."""
    if cut >= shortlist.cut:
        turns, shortlisted = (shortlist.count + 31) >> 5, shortlist.count
    else:
        turns = _list_blocks(row, cut, SIZES)
        turns, shortlisted = tl.where(turns <= row.workspace.capacity, turns, row.blocks), shortlist.count * 0
    return Listed(turns, shortlisted)


@triton.jit
def load_listed(row: Row, listed: Listed, start: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The logits and keys of `visit` turns."""
    turns = start + tl.arange(0, SIZES.visit)
    if listed.shortlisted > 0:
        entries = places_of(turns)
        logits, keys = load_places(row, tl.load(row.workspace.places + entries, entries < listed.shortlisted, -1))
    else:
        every = listed.turns == row.blocks
        blocks = tl.load(row.workspace.blocks + turns, turns < tl.where(every, 0, listed.turns), row.blocks)
        logits, keys = load_blocks(row, tl.where(every, turns, blocks))
    return logits, keys


@triton.jit
def gather(
    row: Row,
    listed: Listed,
    low: tl.tensor,
    high: tl.tensor,
    out: tl.tensor,
    capacity: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Counts the keys in [low, high], and writes them to `out` if all fit. Also gives lanes' least and greatest.

    A prefix that is read from blocks also becomes the shortlist, if it fits that.
    """
    least = tl.full((SIZES.visit,), KEEP_NONE, tl.int64)
    greatest = tl.full((SIZES.visit,), NO_KEY, tl.int64)
    room = tl.where((listed.shortlisted == 0) & (high == KEEP_NONE), shortlist_room(row), 0)
    count = 0
    start = 0
    tl.debug_barrier()
    while start < listed.turns:
        keys = load_listed(row, listed, start, SIZES)[1]
        inside = (keys >= low) & (keys <= high)
        least = tl.minimum(least, tl.min(tl.where(inside, keys, KEEP_NONE), 1))
        greatest = tl.maximum(greatest, tl.max(tl.where(inside, keys, NO_KEY), 1))
        by_turn = tl.sum(inside.to(tl.int32), 1)
        found = tl.sum(by_turn)
        if (found > 0) & (count + found <= tl.maximum(capacity, room)):
            slots = (count + tl.cumsum(by_turn, 0) - by_turn)[:, None] + tl.cumsum(inside.to(tl.int32), 1) - 1
            if count + found <= capacity:
                tl.store(out + slots, keys, inside)
            if count + found <= room:
                tl.store(row.workspace.places + slots, id_of(keys), inside)
        count += found
        start += SIZES.visit
    tl.debug_barrier()
    return count, least, greatest
