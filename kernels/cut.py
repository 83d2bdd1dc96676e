"""Cut: the filters. Each keeps a prefix of the order, so together they come down to one key, the cut.

A floor on the weight, such as min-p, gives its cut at once. Top-k and top-p take a select, so they start open, and a
draw may check its winner against them instead of closing them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rowseed._core import settings as table

from .arguments import Call, Settings, kernel
from .candidates import Shortlist, list_prefix, no_shortlist
from .order import KEEP_ALL, KEEP_NONE, LARGEST, logit_of, long, weight_cut
from .row import Row, load_stored, open_tile, read_settings
from .score import measure
from .select import first_reaching, load_candidates, select
from .stream import GREEDY_BELOW, LIMIT, REAL_LIMIT, Softmax, scale_of, weight
from .totals import Bounds, bounds_before, max_of_tiles

MIN_P_FIRST = tl.constexpr(table.MIN_P_FIRST)
JOINT = tl.constexpr(table.JOINT)
# An estimate over the whole row costs about as much as an exact sum over a sixth of it.
EXACT_SHARE = tl.constexpr(6)


class Filters(NamedTuple):
    cut: tl.tensor
    top_k_open: tl.tensor  # on, and not yet part of the cut
    top_p_open: tl.tensor
    in_total: tl.tensor  # the cut of top-p's Z
    low_total: tl.tensor  # bounds on Z
    high_total: tl.tensor
    gathered: tl.tensor  # as `select` left them, as is the next
    shortlist: Shortlist


@triton.jit
def is_greedy(settings: Settings, softmax: Softmax) -> tl.tensor:
    return (settings.temperature < GREEDY_BELOW) | (tl.abs(softmax.max_logit * softmax.scale) >= REAL_LIMIT)


@triton.jit
def least_weight(settings: Settings) -> tl.tensor:
    """The highest of the filters' floors on a token's weight: 0 for none, and at most 2^40."""
    least = (settings.min_p * 1099511627776.0).to(tl.int64)
    return least - (least >> 20)


@triton.jit
def weight_budget(share: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.maximum((total >> 20) * ((share * 1048576.0).to(tl.int64) - 1), 1)


@triton.jit
def top_p_budget(settings: Settings, total: tl.tensor) -> tl.tensor:
    """Top-p keeps each token with less weight than this before it, the first token included."""
    return weight_budget(settings.top_p, total)


@triton.jit
def floor_cut(settings: Settings, softmax: Softmax) -> tl.tensor:
    cut = long(KEEP_ALL)
    least = least_weight(settings)
    if least > 0:
        cut = weight_cut(softmax, least)
    return cut


@triton.jit
def total_cut(settings: Settings, by_floor: tl.tensor, by_top_k: tl.tensor) -> tl.tensor:
    """The cut of top-p's Z, from those of the other filters."""
    in_total = tl.where(settings.filter_order == MIN_P_FIRST, by_floor, KEEP_ALL)
    return tl.where(settings.filter_order == JOINT, in_total, tl.maximum(in_total, by_top_k))


@triton.jit
def _has_top_k(row: Row, settings: Settings) -> tl.tensor:
    return (settings.top_k > 0) & (settings.top_k < row.stop)


@triton.jit
def needs_whole_total(row: Row, settings: Settings) -> tl.tensor:
    by_floor = tl.where(least_weight(settings) > 0, KEEP_NONE, KEEP_ALL)
    by_top_k = tl.where(_has_top_k(row, settings), KEEP_NONE, KEEP_ALL)
    return (settings.top_p < 1) & (total_cut(settings, by_floor, by_top_k) == KEEP_ALL)


@kernel
def weigh_tiles(call: Call, tiles: tl.int64, ELEMENT: tl.constexpr, SIZES: tl.constexpr) -> None:
    """After a `scan` with estimates, it leaves each tile's exact weight, in the rows whose top-p needs them all."""
    row, tile, blocks = open_tile(call, tiles, ELEMENT, SIZES)
    settings, valid = read_settings(call.columns, row.request, row.position)
    if valid & needs_whole_total(row, settings):
        softmax = Softmax(max_of_tiles(row, SIZES), scale_of(settings.temperature))
        weights = weight(softmax, tl.minimum(load_stored(row, blocks)[0], LARGEST))
        tl.store(row.workspace.tiles + 2 * tile + 1, tl.sum(tl.sum(weights, 1)))


@triton.jit
def open_filters(row: Row, settings: Settings, softmax: Softmax, bounds: Bounds) -> Filters:
    """`bounds` are on top-p's Z."""
    cut = floor_cut(settings, softmax)
    total = total_cut(settings, cut, long(KEEP_ALL)), bounds.low, bounds.high
    return Filters(cut, _has_top_k(row, settings), settings.top_p < 1, *total, tl.full((), 0, tl.int32), no_shortlist())


@triton.jit
def close_one(row: Row, settings: Settings, softmax: Softmax, old: Filters, SIZES: tl.constexpr) -> Filters:
    """Makes top-k part of the cut if it is open, and otherwise top-p, whose total is then known."""
    by_weight = ~old.top_k_open
    budget, floor = settings.top_k, long(KEEP_ALL)
    if by_weight:
        budget = top_p_budget(settings, old.low_total)
        # The last kept token and those after it weigh more than the rest of the total, and none outweighs it.
        floor = tl.maximum(old.cut, weight_cut(softmax, (old.low_total - budget) // row.stop))
    found, gathered, shortlist = select(row, softmax, old.shortlist, by_weight, budget, floor, SIZES)

    joint = settings.filter_order == JOINT
    cut, in_total = tl.maximum(old.cut, found), total_cut(settings, old.cut, found)
    top_p_open = old.top_p_open & old.top_k_open
    if top_p_open & (gathered > 0):
        keys = load_candidates(row, gathered, SIZES.candidates)
        sums = tl.cumsum(weight(softmax, logit_of(keys)), 0)
        own_total = tl.max(tl.where(keys >= in_total, sums, 0))
        cut = first_reaching(keys, sums, top_p_budget(settings, tl.where(joint, old.high_total, own_total)), cut)
        top_p_open = joint
        if joint:
            top_p_open = cut != first_reaching(keys, sums, top_p_budget(settings, old.low_total), cut)
    return Filters(
        cut, tl.full((), 0, tl.int1), top_p_open, in_total, old.low_total, old.high_total, gathered, shortlist
    )


@triton.jit
def with_exact_total(row: Row, softmax: Softmax, old: Filters, SIZES: tl.constexpr) -> Filters:
    total = measure(row, softmax, list_prefix(row, old.shortlist, old.in_total, SIZES), old.in_total, SIZES).weight
    return Filters(old.cut, old.top_k_open, old.top_p_open, old.in_total, total, total, old.gathered, old.shortlist)


@triton.jit
def check(
    row: Row, settings: Settings, softmax: Softmax, winner: tl.tensor, filters: Filters, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Whether the open filters are sure to keep a token, and whether to refuse it. With an exact total, one holds."""
    low_budget = tl.where(filters.top_p_open, top_p_budget(settings, filters.low_total), LIMIT)
    high_budget = tl.where(filters.top_p_open, top_p_budget(settings, filters.high_total), LIMIT)
    top_k = tl.where(filters.top_k_open, settings.top_k, LIMIT)
    listed = list_prefix(row, filters.shortlist, winner + 1, SIZES)
    # Each listed block holds a token before the winner, but for one whose maximum may tie with it.
    reaching = tl.where(listed.shortlisted > 0, 0, tl.minimum(listed.turns, row.workspace.capacity))
    refused = reaching > top_k
    kept = reaching < 0
    if ~filters.top_k_open & (listed.turns * EXACT_SHARE > row.blocks):
        low, high = bounds_before(row, softmax, winner, SIZES)
        kept, refused = high < low_budget, low >= high_budget
    if ~(kept | refused):
        ahead, before = measure(row, softmax, listed, winner + 1, SIZES)
        kept, refused = (ahead < top_k) & (before < low_budget), (ahead >= top_k) | (before >= high_budget)
    return kept, refused
