"""A row's tokens so far, read where they lie. No memory here grows with their number.

A place counts through the prompt, the output and the drafts, padding included.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Column, read_integer
from .order import long


class History(NamedTuple):
    prompt: Column
    output: Column
    drafts: Column
    first_output: tl.tensor  # int32 places, as are the next two
    first_draft: tl.tensor
    stop: tl.tensor


class Breakers(NamedTuple):
    """DRY's, as a bitmask."""

    words: Column
    width: tl.tensor


@triton.jit
def read_history(history: History, places: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """int64 ids, which are negative at padding, outside the history, and where they are not wanted."""
    ids = tl.full(places.shape, -1, tl.int64)
    start = history.stop * 0
    while start < history.stop:  # a turn for each part, since their dtypes may differ
        in_prompt, in_output = start < history.first_output, start < history.first_draft
        base = tl.where(in_prompt, history.prompt.base, tl.where(in_output, history.output.base, history.drafts.base))
        form = tl.where(in_prompt, history.prompt.form, tl.where(in_output, history.output.form, history.drafts.form))
        stop = tl.where(in_prompt, history.first_output, tl.where(in_output, history.first_draft, history.stop))
        inside = wanted & (places >= start) & (places < stop)
        ids = tl.where(inside, read_integer(Column(base, form), places - start, inside), ids)
        start = stop
    return ids


@triton.jit(noinline=True)
def nth_before(history: History, stop: tl.tensor, n: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The place of the nth token before `stop`, or -1 if there are fewer, or if the int64 n is not positive."""
    found = tl.full((), -1, tl.int32)
    while (stop > 0) & (n > 0):
        places = stop - 1 - tl.arange(0, STEP)
        held = (read_history(history, places, places >= 0) >= 0).to(tl.int32)
        found = tl.max(tl.where((held != 0) & (tl.cumsum(held, 0) == n), places, -1))
        n -= tl.sum(held)
        stop -= STEP
    return found


@triton.jit
def window_start(history: History, length: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The first place of the last `length` tokens. A length that is not positive takes them all."""
    start = history.stop * 0
    if (length > 0) & (length < history.stop):
        start = tl.maximum(nth_before(history, history.stop, length, STEP), 0)
    return start


@triton.jit
def without_last_padding(history: History, STEP: tl.constexpr) -> History:
    stop = history.stop
    if read_history(history, stop - 1, stop > 0) < 0:
        stop = nth_before(history, stop, long(1), STEP) + 1
    return History(history.prompt, history.output, history.drafts, history.first_output, history.first_draft, stop)


@triton.jit
def breaks(breakers: Breakers, ids: tl.tensor) -> tl.tensor:
    inside = (ids >= 0) & ((ids >> 5) < breakers.width)
    return inside & (((read_integer(breakers.words, ids >> 5, inside) >> (ids & 31)) & 1) != 0)


@triton.jit
def repeat_lengths(
    history: History, first: tl.tensor, breakers: Breakers, places: tl.tensor, going: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    """For each place that is `going`: how many tokens before it equal the history's last ones, up to `limit`.

    A repeat ends at a breaker, and at the place `first`. Each thread walks backwards until its tokens differ.
    """
    STEP: tl.constexpr = places.shape[0]
    lengths, cursors, tail = tl.full((STEP,), 0, tl.int32), places - 1, history.stop
    gap = tail * 0
    while gap >= 0:
        going &= (cursors >= first) & (lengths < limit)
        ids = read_history(history, cursors, going)
        # One past the last cursor that is at padding; or else 0; or -1 once every repeat has ended.
        gap = tl.max(tl.where(going, tl.where(ids < 0, cursors + 1, 0), -1))
        if gap > 0:  # those in that run of padding leave it at once, and those in others by a place a turn
            before = nth_before(history, gap, long(1), STEP)
            cursors = tl.where(ids < 0, tl.where(cursors > before, before, cursors - 1), cursors)
        elif gap == 0:
            tail -= 1
            token = read_history(history, tail, tail >= 0)
            if token < 0:
                tail = nth_before(history, tail, long(1), STEP)
                token = read_history(history, tail, tail >= 0)
            going &= ids == tl.where(breaks(breakers, token), -1, token)
            lengths += going.to(tl.int32)
            cursors -= 1
    return lengths
