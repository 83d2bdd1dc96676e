"""A row's first n tokens, in order. A select finds the last of them, and only they are sorted."""

import triton
import triton.language as tl

from .arguments import Call, Job, kernel, pointer
from .candidates import gather, list_prefix, max_logit_of, no_shortlist
from .order import INFINITY, KEEP_ALL, KEEP_NONE, NO_KEY, long
from .row import Row, open_row
from .select import load_candidates, select
from .stream import Softmax


@triton.jit
def _sort_in_place(keys: tl.tensor, count: tl.tensor, N: tl.constexpr) -> None:
    """A bitonic network whose pairs all point one way, so that it takes any count."""
    run = 1
    while run < count:
        distance = run
        while distance > 0:
            start = 0
            while 2 * start < count + distance:
                pairs = start + tl.arange(0, N)
                front = 2 * pairs - (pairs & (distance - 1))
                back = front ^ tl.where(distance == run, 2 * run - 1, distance)
                a, b = tl.load(keys + front, back < count), tl.load(keys + back, back < count)
                tl.debug_barrier()  # several threads may hold one pair
                tl.store(keys + front, tl.maximum(a, b), back < count)
                tl.store(keys + back, tl.minimum(a, b), back < count)
                start += N
            tl.debug_barrier()
            distance >>= 1
        run *= 2


@triton.jit(noinline=True)
def list_first(row: Row, n: tl.tensor, out: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Writes the keys of the first n live tokens in order, and counts them. `out` may be the candidates."""
    max_logit = max_logit_of(row, SIZES)
    count = n * 0
    if max_logit > -INFINITY:
        by_count = Softmax(max_logit, 1.0), no_shortlist(), tl.full((), 0, tl.int1)
        cut, gathered, shortlist = select(row, *by_count, n.to(tl.int64), long(KEEP_ALL), SIZES)
        if gathered > 0:
            count = tl.minimum(gathered, n)
            turns, keys = tl.arange(0, SIZES.candidates), load_candidates(row, count, SIZES.candidates)
            tl.debug_barrier()
            tl.store(out + turns, keys, turns < count)
        else:
            count = gather(row, list_prefix(row, shortlist, cut, SIZES), cut, KEEP_NONE, out, n, SIZES)[0]
            _sort_in_place(out, count, SIZES.visit * 8)
    return count


@triton.jit
def write_top(row: Row, job: Job, SIZES: tl.constexpr) -> None:
    """Leaves keys in `top_tokens`, padded with NO_KEY, for `score` to finish."""
    keys = pointer(job.out.top_tokens, tl.int64) + row.number * job.top_n
    listed = list_first(row, job.top_n.to(tl.int32), keys, SIZES)
    while listed < job.top_n:
        turns = listed + tl.arange(0, SIZES.candidates)
        tl.store(keys + turns, NO_KEY, turns < job.top_n)
        listed += SIZES.candidates


@kernel
def list_top(call: Call, job: Job, ELEMENT: tl.constexpr, SIZES: tl.constexpr) -> None:
    """One program a row, after `scan`."""
    write_top(open_row(call, tl.program_id(0), ELEMENT, SIZES), job, SIZES)
