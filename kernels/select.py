"""Select: finds where a prefix of the order reaches a count or a weight, with no sort of the row.

The block maxima give a threshold that the prefix cannot pass. If few tokens reach it, they are the candidates, and are
sorted. If many do, a radix select narrows the range of keys until few are left. Keys all differ, and counts and weights
are integers, so neither ties nor the order of the additions can change the answer.
"""

import triton
import triton.language as tl

from .candidates import Listed, Shortlist, gather, lane_maxima, list_prefix, load_listed
from .order import KEEP_ALL, KEEP_NONE, LARGEST, NO_KEY, key_of, logit_of, long
from .row import Row, shortlist_room
from .stream import MARGIN, Softmax, rough_weight, weight

# The search for a threshold ends once it knows the distance from the row's maximum to 7 of its 23 bits.
DISTANCE_STEP = tl.constexpr(1 << (23 - 7))


@triton.jit
def load_candidates(row: Row, count: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """The workspace's first keys, then dead ones."""
    return tl.load(row.workspace.candidates + tl.arange(0, N), tl.arange(0, N) < count, KEEP_ALL - 1)


@triton.jit
def _sort_candidates(row: Row, count: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Sorts the candidates, which all differ, by counting those before each one."""
    STEP: tl.constexpr = 16
    keys = load_candidates(row, count, N)
    ranks = tl.full((N,), 0, tl.int32)
    tl.store(row.workspace.candidates + tl.arange(0, N), NO_KEY, tl.arange(0, N) >= count)  # which saves a mask
    tl.debug_barrier()
    start = 0
    while start < count:
        others = tl.load(row.workspace.candidates + start + tl.arange(0, STEP)[:, None])
        ranks += tl.sum((others > keys[None, :]).to(tl.int32), 0)
        start += STEP
    tl.debug_barrier()
    tl.store(row.workspace.candidates + ranks, keys, tl.arange(0, N) < count)
    tl.debug_barrier()
    return load_candidates(row, count, N)


@triton.jit
def _amounts(softmax: Softmax, by_weight: tl.tensor, keys: tl.tensor) -> tl.tensor:
    amounts = (keys >= KEEP_ALL).to(tl.int64)
    if by_weight:
        amounts = weight(softmax, logit_of(keys))
    return amounts


@triton.jit
def first_reaching(keys: tl.tensor, sums: tl.tensor, budget: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The first of some sorted keys whose running sum reaches the budget, but no less than `floor`."""
    return tl.maximum(tl.max(tl.where(sums >= budget, keys, floor)), floor)


@triton.jit(noinline=True)
def _narrow(
    row: Row,
    softmax: Softmax,
    by_weight: tl.tensor,
    listed: Listed,
    low: tl.tensor,
    high: tl.tensor,
    budget: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One digit of a radix select: the part of [low, high] where the budget runs out, and what is left of it there."""
    bins = tl.arange(0, SIZES.candidates)
    width = (high - low).to(tl.uint64)
    shift = tl.sum(((width >> tl.arange(0, 64).to(tl.uint64)) >= SIZES.candidates).to(tl.uint64))
    tl.debug_barrier()
    tl.store(row.workspace.candidates + bins, 0)
    tl.debug_barrier()
    start = 0
    while start < listed.turns:
        keys = load_listed(row, listed, start, SIZES)[1]
        digits = ((high - keys).to(tl.uint64) >> shift).to(tl.int32)
        inside = (keys >= low) & (keys <= high)
        tl.atomic_add(row.workspace.candidates + digits, _amounts(softmax, by_weight, keys), inside, sem="relaxed")
        start += SIZES.visit
    tl.debug_barrier()
    amounts = tl.load(row.workspace.candidates + bins, volatile=True)
    last = (width >> shift).to(tl.int32)
    passed = (tl.cumsum(amounts, 0) < budget) & (bins < last)
    digit = tl.sum(passed.to(tl.int32))
    high -= digit.to(tl.int64) << shift.to(tl.int64)
    low = tl.where(digit == last, low, high - (long(1) << shift.to(tl.int64)) + 1)
    return low, high, budget - tl.sum(tl.where(passed, amounts, 0))


@triton.jit
def _bisect(maxima: tl.tensor, softmax: Softmax, by_weight: tl.tensor, budget: tl.tensor) -> tl.tensor:
    amounts, enough = tl.full(maxima.shape, 1, tl.int32), budget.to(tl.int32)
    plenty = enough + (enough >> 4)  # a few more tokens cost less than further steps
    if by_weight:  # in units of 2^22, so that the sum fits an int32, and rounded so as to err on the safe side
        amounts = (rough_weight(softmax, maxima) * ((1 - MARGIN) * (1 << 18))).to(tl.int32)
        enough = (tl.minimum(budget >> 22, 1 << 30) + 2).to(tl.int32)
        plenty = enough
    # A bisection on the bits of the distance below the row's maximum. It starts from 0 and infinity.
    near, far = 0, 0x7F800000
    threshold = tl.full((), -LARGEST, tl.float32)
    while far - near > DISTANCE_STEP:
        middle = near + ((far - near) >> 1)
        tried = tl.maximum(softmax.max_logit - tl.cast(middle, tl.float32, bitcast=True), -LARGEST)
        reached = tl.sum(tl.where(maxima >= tried, amounts, 0))
        threshold, far = tl.where(reached >= enough, tried, threshold), tl.where(reached >= enough, middle, far)
        near = tl.where(reached <= plenty, middle, near)
    return threshold


@triton.jit
def _threshold(row: Row, softmax: Softmax, by_weight: tl.tensor, budget: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """A cut at which the lanes' maxima alone reach the budget, or KEEP_ALL. They are tokens, so the row does too."""
    if ~by_weight & (budget <= SIZES.candidates // 2):  # so few tokens seldom share a lane, even among fewer lanes
        threshold = _bisect(lane_maxima(row, SIZES, min(4 * SIZES.candidates, SIZES.span)), softmax, by_weight, budget)
    else:
        threshold = _bisect(lane_maxima(row, SIZES, SIZES.span), softmax, by_weight, budget)
    return key_of(threshold + 0.0, tl.full((), -1, tl.int32))


@triton.jit(noinline=True)
def select(
    row: Row,
    softmax: Softmax,
    shortlist: Shortlist,
    by_weight: tl.tensor,
    budget: tl.tensor,
    floor: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, Shortlist]:
    """The shortest cut, down to `floor`, that keeps a count or a weight of at least `budget`.

    The second result is the number of candidates: the row's first keys, sorted, which include all that the
    cut keeps. It is 0 if they did not fit.
    """
    low, high = tl.maximum(_threshold(row, softmax, by_weight, budget, SIZES), floor), long(KEEP_NONE)
    count = tl.full((), SIZES.candidates + 1, tl.int32)
    while count > SIZES.candidates:  # each turn divides the range by `candidates / 2` or more
        listed = list_prefix(row, shortlist, low, SIZES)
        count, least, greatest = gather(row, listed, low, high, row.workspace.candidates, SIZES.candidates, SIZES)
        if (high == KEEP_NONE) & (listed.shortlisted == 0):
            fits = count <= shortlist_room(row)
            shortlist = Shortlist(tl.where(fits, low, KEEP_NONE), tl.where(fits, count, 0))
            listed = Listed(tl.where(fits, (count + 31) >> 5, listed.turns), shortlist.count)
        if count > SIZES.candidates:
            low, high = tl.min(least), tl.max(greatest)
            low, high, budget = _narrow(row, softmax, by_weight, listed, low, high, budget, SIZES)
    keys = _sort_candidates(row, count, SIZES.candidates)
    cut = first_reaching(keys, tl.cumsum(_amounts(softmax, by_weight, keys), 0), budget, floor)
    return cut, tl.where(high == KEEP_NONE, count, 0), shortlist
