"""The launch settings of the `triton` backend. They depend on the vocabulary at most, and never change a result."""

import functools
from typing import NamedTuple

from rowseed._core.batch import BLOCK
from rowseed.kernels.workspace import Sizes, workspace_words

WIDEST_WARP = 64  # AMD's


class Plan(NamedTuple):
    sizes: Sizes
    scan_warps: int
    tile_warps: int  # for the other passes over whole rows, which compute more
    row_warps: int
    shrinks: bool = False  # whether sizes follow a short row, which on a GPU would compile again for each


_GPU_SIZES = Sizes(
    tile=256,  # eight 16-byte loads in flight for each of the scan's threads
    span=4096,  # a vocabulary of 128k in one turn
    visit=32,  # eight logits a thread
    runners=16,  # one Philox call a thread
    candidates=128,  # one a thread, and room to spare for a top-k of 64
    tries=12,  # a refusal halves the weight in the race on average, so only a tiny top-p gets this far
)
# Every warp of a row's program repeats its scalar work. Four give each scheduler one, and two such programs fit a
# processor whatever their registers, so a batch of 256 is one wave on an H100.
GPU = Plan(_GPU_SIZES, scan_warps=4, tile_warps=8, row_warps=4)
# The interpreter's time goes by operations more than by elements. The table of edits can hold 512 blocks.
INTERPRETER = Plan(Sizes(tile=8192, span=8192, visit=512, runners=128, candidates=256, tries=3), 4, 8, 8, shrinks=True)


@functools.cache
def layout_for(plan: Plan, vocab: int, edits: bool = False) -> tuple[Sizes, int, int, int]:
    """The sizes, a row's tiles, and the two results of `workspace_words`."""
    sizes = plan.sizes
    if plan.shrinks:
        blocks = max(sizes.candidates, 1 << ((vocab + 31) // 32).bit_length())
        sizes = sizes._replace(**{n: min(getattr(sizes, n), blocks) for n in ("tile", "span", "visit", "runners")})
    return sizes, -(-vocab // (BLOCK * sizes.tile)), *workspace_words(vocab, sizes, edits)
