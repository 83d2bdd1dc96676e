"""The table of a row's edited logits: a trie of two levels, in int32 cells of the workspace.

A root stands for 256 ids, and has a child for each group of 16 in which some id is edited. A group has a child for each
such id, which holds its logit. A node's low half has a bit for each child that exists, and its high half says where the
first is. So a search takes three loads and no loop, and ids that repeat fall on one cell.

    | roots | groups | logits | a spare cell for each logit

It is built a level at a time: atomics set the nodes' bits, and then `link` gives them their children.
"""

import triton
import triton.language as tl

MAX_CELLS = tl.constexpr(0xFFFF)  # what the high half of a node can reach


@triton.jit
def root_count(vocab: tl.tensor) -> tl.tensor:
    return (vocab + 255) >> 8


@triton.jit
def _count_bits(half: tl.tensor) -> tl.tensor:
    half -= (half >> 1) & 0x5555
    half = (half & 0x3333) + ((half >> 2) & 0x3333)
    half = (half + (half >> 4)) & 0x0F0F
    return (half + (half >> 8)) & 31


@triton.jit
def _bit(digits: tl.tensor) -> tl.tensor:
    return tl.full(digits.shape, 1, tl.int32) << (digits & 15)


@triton.jit
def _child(cells: tl.tensor, nodes: tl.tensor, digits: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    node, bit = tl.load(cells + nodes, wanted, 0), _bit(digits)
    return ((node >> 16) & 0xFFFF) + _count_bits(node & (bit - 1)), (node & bit) != 0


@triton.jit
def find_group(cells: tl.tensor, ids: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The cell of each id's group, and whether it has one."""
    return _child(cells, ids >> 8, ids >> 4, wanted)  # type: ignore[no-any-return]


@triton.jit
def find_logit(cells: tl.tensor, ids: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The cell of each id's logit, and whether it has one."""
    groups, found = find_group(cells, ids, wanted)
    return _child(cells, groups, ids, found)  # type: ignore[no-any-return]


@triton.jit
def logits_in(cells: tl.tensor) -> tl.tensor:
    return cells.to(tl.pointer_type(tl.float32))


@triton.jit
def mark_groups(cells: tl.tensor, ids: tl.tensor, wanted: tl.tensor) -> None:
    tl.atomic_or(cells + (ids >> 8), _bit(ids >> 4), wanted, sem="relaxed")


@triton.jit
def mark_ids(cells: tl.tensor, ids: tl.tensor, wanted: tl.tensor) -> None:
    """It passes over those whose group is not in the table."""
    groups, found = find_group(cells, ids, wanted)
    tl.atomic_or(cells + groups, _bit(ids), found, sem="relaxed")


@triton.jit
def clear(cells: tl.tensor, start: tl.tensor, stop: tl.tensor, STEP: tl.constexpr) -> None:
    tl.debug_barrier()
    while start < stop:
        nodes = start + tl.arange(0, STEP)
        tl.store(cells + nodes, 0, nodes < stop)
        start += STEP
    tl.debug_barrier()


@triton.jit
def link(cells: tl.tensor, start: tl.tensor, stop: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Places the children of the nodes in [start, stop) from `stop` on, and returns where they end."""
    end = stop
    while start < stop:
        nodes = start + tl.arange(0, STEP)
        bits = tl.load(cells + nodes, nodes < stop, 0, volatile=True)
        counts = _count_bits(bits)
        tl.store(cells + nodes, ((end + tl.cumsum(counts, 0) - counts) << 16) | bits, nodes < stop)
        end += tl.sum(counts)
        start += STEP
    tl.debug_barrier()
    return end
