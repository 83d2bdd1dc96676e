"""The sizes that a launch is compiled for, and the scratch memory through which a row's launches hand on their work."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import aligned

# The int64 fields that `draw` leaves for the launch after it. MAX_LOGIT and SCALE hold a float32's bits. The
# kept set is the tokens within CUT, less those within DROPPED.
RECORD = tl.constexpr(10)  # even, as is each part of the workspace, so that all start on 16 bytes
CUT, DROPPED, MAX_LOGIT, SCALE, TOTAL, MOMENT, DRAWN, AHEAD, ARRIVED = map(tl.constexpr, range(9))
# A list has room for at least this many, which is over half of the blocks of a vocabulary of 12,000.
_LEAST_CAPACITY = 192
LISTED = tl.constexpr(128)  # the least room for candidates, which also takes top-h's first tokens


class Sizes(NamedTuple):
    """Each but `tries` is a power of two. None changes a result. _backends/triton/plans.py gives values and reasons."""

    tile: int  # blocks for a program of a pass over whole rows
    span: int  # block maxima that a row's program holds at once; at least `candidates` and `runners`
    visit: int  # blocks that it rereads at once
    runners: int  # blocks that it scores at once
    candidates: int  # keys that it can sort, and bins of its histogram; at least 16
    tries: int  # races before it finds the exact cut


class Workspace(NamedTuple):
    record: tl.tensor
    maxima: tl.tensor  # float32, one a block
    blocks: tl.tensor  # int32: a list of blocks
    places: tl.tensor  # int32: the shortlist, of tokens
    capacity: tl.tensor  # of each of those two
    candidates: tl.tensor  # int64. A step's table of edits lies over the two lists, and its spare cells over these.
    tiles: tl.tensor  # two int64 words a tile, for totals.py


def workspace_words(stop: int, sizes: Sizes, edits: bool) -> tuple[int, int]:
    """The int64 words of one row, and the lists' capacity. They take what is left of an eighth of 16-bit logits.

    With `edits` they hold at least the table for one read, and lists beside it. That is also room for 1,000 edits.
    """
    blocks = (stop + 127) // 128 * 4
    fixed = RECORD.value + blocks // 2 + max(sizes.candidates, LISTED.value) + 2 * -(-blocks // sizes.tile)
    least = (-(-stop // 256) + sizes.visit * 66) // 2 + 2 * _LEAST_CAPACITY if edits else _LEAST_CAPACITY
    capacity = max(stop // 32 - fixed, least) // 2 * 2
    return fixed + capacity, capacity


@triton.jit
def open_workspace(record: tl.tensor, blocks: tl.tensor, capacity: tl.tensor, SIZES: tl.constexpr) -> Workspace:
    maxima = aligned((record + RECORD).to(tl.pointer_type(tl.float32)))
    lists = (record + RECORD + (blocks >> 1)).to(tl.pointer_type(tl.int32))
    candidates = aligned(record + RECORD + (blocks >> 1) + capacity)
    tiles = candidates + max(SIZES.candidates, LISTED)
    return Workspace(record, maxima, lists, lists + capacity, capacity, candidates, tiles)


@triton.jit
def without_cells(old: Workspace, cells: tl.tensor) -> Workspace:
    """The lists share what a table of edits leaves of them."""
    lists, capacity = old.blocks + cells, old.capacity - ((cells + 1) >> 1)
    return Workspace(old.record, old.maxima, lists, lists + capacity, capacity, old.candidates, old.tiles)
