"""Edits: the bias, the end tokens, the penalties, DRY and the n-gram ban, worked out into the table of edit_table.py.

Each edit names its ids by a list or by the history, and the table is built in passes over all of those. If a row's
edits do not fit, the table holds a part of the vocabulary at a time, and each read of some blocks first builds it for
them. That is slower, but needs no more memory, however long the history is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rowseed._core import requests as layout

from .arguments import INT32, INT64, Column, read_real
from .edit_table import clear, find_logit, link, logits_in, mark_groups, mark_ids, root_count
from .history import (
    Breakers,
    History,
    breaks,
    nth_before,
    read_history,
    repeat_lengths,
    window_start,
    without_last_padding,
)
from .order import INFINITY
from .penalties import penalised
from .repeats import MAX_EXPONENT, repeat_penalty
from .request import FIRST_BIAS_TOKEN, FIRST_BIAS_VALUE, FIRST_END_TOKEN, FIRST_STAGE, Request, Slot, read_request

# The kinds of edit. The first two come before a request's stages, and are numbered as their places would be.
BIAS, END_TOKENS, PENALISE, DRY = map(tl.constexpr, (-2, -1, layout.PENALISE, layout.DRY))
# What a pass does for each id. The first four build the table. NAME leaves each logit's id in its spare cell.
MARK_GROUPS, MARK_IDS, LOAD, APPLY, NAME = map(tl.constexpr, range(5))
# What the table holds: no edit, all that a read will meet, or only those of the blocks that were read last.
NOTHING, WHOLE, PART = map(tl.constexpr, range(3))
STEP = tl.constexpr(512)  # ids at once. It is at least the number of threads, so that no two of them hold one cell.


class Sources(NamedTuple):
    """All that a row's edits follow from."""

    slot: Slot
    logits: Column
    vocab: tl.tensor
    history: History
    end_count: tl.tensor  # 0 once the output has `min_tokens`
    penalties_start: tl.tensor  # the first place that they read
    dry_start: tl.tensor


class Extent(NamedTuple):
    """The table's logits are the cells [first, end)."""

    first: tl.tensor
    end: tl.tensor


@triton.jit
def open_sources(slot: Slot, logits: Column, vocab: tl.tensor, history: History, is_read: tl.tensor) -> Sources:
    """It leaves the history alone unless that `is_read`."""
    request = read_request(slot)
    end_count, penalties_start, dry_start = vocab * 0, vocab * 0, vocab * 0
    if is_read:
        history = without_last_padding(history, STEP)
        if request.end_count > 0:
            too_soon = nth_before(history, history.stop, request.min_tokens, STEP) < history.first_output
            end_count = tl.where(too_soon, request.end_count.to(tl.int32), 0)
        penalties_start = window_start(history, request.penalty_last_n, STEP)
        if (request.penalty_last_n == 0) & (request.repetition_penalty == 1):  # no other reads the prompt
            penalties_start = history.first_output
        dry_start = history.stop
        if request.dry_multiplier > 0:
            dry_start = window_start(history, request.dry_penalty_last_n, STEP)
    return Sources(slot, logits, vocab, history, end_count, penalties_start, dry_start)


@triton.jit
def _list_of(sources: Sources, request: Request, kind: tl.tensor) -> tuple[History, tl.tensor]:
    """Where an edit finds its ids, and their first place. A slot's own list stands as a prompt with nothing after."""
    history = sources.history
    if kind < 0:
        ids = sources.slot.integers + tl.where(kind == BIAS, FIRST_BIAS_TOKEN, FIRST_END_TOKEN)
        count = tl.where(kind == BIAS, request.bias_count.to(tl.int32), sources.end_count)
        column = Column(ids.to(tl.int64), tl.full((), 8 << 4, tl.int64) | INT64)
        history = History(column, history.output, history.drafts, count, count, count)
    return history, tl.where(kind == PENALISE, sources.penalties_start, tl.where(kind == DRY, sources.dry_start, 0))


@triton.jit
def _exponents(
    sources: Sources,
    request: Request,
    is_dry: tl.tensor,
    places: tl.tensor,
    ids: tl.tensor,
    wanted: tl.tensor,
    most: tl.tensor,
) -> tl.tensor:
    """By how much the repeat that each id continues passes the allowed length, up to `most`; or negative."""
    words = Column(sources.slot.breakers.to(tl.int64), tl.full((), 4 << 4, tl.int64) | INT32)
    breakers = Breakers(words, tl.where(is_dry, request.breaker_words, 0))
    allowed = tl.where(is_dry, request.dry_allowed_length, request.no_repeat_ngram_size - 1).to(tl.int32)
    wanted &= ~breaks(breakers, ids)
    first = tl.where(is_dry, sources.dry_start, 0)
    lengths = repeat_lengths(sources.history, first, breakers, places, wanted, allowed + most)
    return tl.where(wanted, lengths - allowed, -1)


@triton.jit(noinline=True)
def _apply(cells: tl.tensor, extent: Extent, slot: Slot, kind: tl.tensor) -> None:
    """Edits each logit by the tally in its spare cell, which it clears for the next edit."""
    request = read_request(slot)
    start, end = extent
    tl.debug_barrier()
    while start < end:
        own = start + tl.arange(0, STEP)
        spare = cells + own + (end - extent.first)
        tallies = tl.load(spare, own < end, 0, volatile=True)
        logits = tl.load(logits_in(cells) + own, tallies > 0, 0.0)
        if kind == BIAS:
            logits += tl.load(slot.reals + FIRST_BIAS_VALUE + tallies - 1, tallies > 0, 0.0)
        elif kind == PENALISE:
            penalties = request.repetition_penalty, request.frequency_penalty, request.presence_penalty
            logits = penalised(logits, tallies >> 1, *penalties)
        elif kind == DRY:
            logits -= repeat_penalty(request.dry_multiplier, request.dry_base, tallies - 1)
        else:
            logits -= INFINITY
        tl.store(logits_in(cells) + own, logits, tallies > 0)
        tl.store(spare, 0, tallies > 0)
        start += STEP
    tl.debug_barrier()


@triton.jit(noinline=True)
def visit(
    cells: tl.tensor,
    extent: Extent,
    sources: Sources,
    low: tl.tensor,
    high: tl.tensor,
    task: tl.tensor,
) -> None:
    """One pass over the ids in [low, high) of each edit, in the request's order.

    An id's tally is positive if the edit changes it: for the bias, one more than its place in the list; for the
    penalties, twice its count, and 1 if it is in the prompt; for a repeat, one more than the largest exponent.
    """
    request = read_request(sources.slot)
    edit = tl.full((), BIAS, tl.int32)
    while edit < request.edit_count:
        kind = tl.load(sources.slot.integers + FIRST_STAGE + edit, edit >= 0, edit).to(tl.int32)
        history, first = _list_of(sources, request, kind)
        stop = history.stop
        while stop > first:
            places = stop - STEP + tl.arange(0, STEP)
            tokens = read_history(history, places, places >= first)
            ids, listed = tokens.to(tl.int32), (tokens >= low) & (tokens < high)
            own, tallies = ids, places + 1
            if task >= LOAD:
                own, listed = find_logit(cells, ids, listed)
            spare = cells + own + (extent.end - extent.first)
            if (kind >= DRY) & (task != LOAD) & (task != NAME):
                most = tl.where((kind == DRY) & (task == APPLY), MAX_EXPONENT, 0)
                if most > 0:  # in a history that loops, this spares all but the last turn the longest search
                    listed &= tl.atomic_max(spare, 0, listed, sem="relaxed") <= most
                tallies = _exponents(sources, request, kind == DRY, places, tokens, listed, most) + 1
                listed = tallies > 0
            if task == MARK_GROUPS:
                mark_groups(cells, ids, listed)
            elif task == MARK_IDS:
                mark_ids(cells, ids, listed)
            elif task != APPLY:
                if task == LOAD:
                    tl.store(logits_in(cells) + own, read_real(sources.logits, ids, listed), listed)
                tl.store(spare, tl.where(task == NAME, ids, 0), listed)
            elif kind == PENALISE:
                counted = places >= tl.where(request.penalty_last_n == 0, history.first_output, 0)
                tl.atomic_add(spare, 2, listed & counted, sem="relaxed")
                tl.atomic_or(spare, 1, listed & ~counted, sem="relaxed")
            else:
                tl.atomic_max(spare, tallies, listed, sem="relaxed")
            stop -= STEP
        if (task == APPLY) & (history.stop > first):
            _apply(cells, extent, sources.slot, kind)
        edit += 1
    tl.debug_barrier()


@triton.jit
def cells_used(extent: Extent) -> tl.tensor:
    """With the spare ones."""
    return 2 * extent.end - extent.first


@triton.jit(noinline=True)
def build(
    cells: tl.tensor,
    room: tl.tensor,
    sources: Sources,
    low: tl.tensor,
    high: tl.tensor,
    blocks: tl.tensor,
) -> Extent:
    """Builds the table for the ids in [low, high). It stops short if it would use more than `room` cells.

    If `blocks` is not 0, it takes only the ids of that many blocks, which are listed after the roots.
    """
    roots = root_count(sources.vocab)
    clear(cells, roots * 0, roots, STEP)
    task = tl.where(blocks > 0, MARK_IDS, MARK_GROUPS)
    start, extent = roots * 0, Extent(roots * 0, roots)
    while start < 2 * blocks:
        halves = start + tl.arange(0, STEP)
        ids = tl.load(cells + roots + (halves >> 1), halves < 2 * blocks, 0) * 32 + (halves & 1) * 16
        mark_groups(cells, ids, (halves < 2 * blocks) & (ids < high))
        start += STEP
    tl.debug_barrier()
    while task <= APPLY:
        if (task == MARK_IDS) | (task == LOAD):  # the level that the last pass marked gets its children
            extent = Extent(extent.end, link(cells, extent.first, extent.end, STEP))
            clear(cells, extent.first, tl.where(task == LOAD, 0, tl.minimum(extent.end, room)), STEP)
        if (task > MARK_GROUPS) & (cells_used(extent) > room):
            task = tl.full((), APPLY, tl.int32)
        else:
            visit(cells, extent, sources, low, high, task)
        task += 1
    return extent


@triton.jit
def room_for_a_read(vocab: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """The cells that a table for `visit` blocks can need. `workspace_words` has the same sum."""
    return root_count(vocab) + SIZES.visit * 66


@triton.jit
def build_for(cells: tl.tensor, sources: Sources, blocks: tl.tensor) -> None:
    """For at most `visit` blocks, which always fit."""
    N: tl.constexpr = blocks.shape[0]
    tl.debug_barrier()
    tl.store(cells + root_count(sources.vocab) + tl.arange(0, N), blocks)
    room, count = tl.full((), 1 << 30, tl.int32), tl.full((), N, tl.int32)
    build(cells, room, sources, count * 0, sources.vocab, count)


@triton.jit
def edited(cells: tl.tensor, ids: tl.tensor, inside: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """Stored logits, with the table's in their places."""
    own, found = find_logit(cells, ids, inside)
    return tl.where(found, tl.load(logits_in(cells) + own, found, 0.0), logits)
