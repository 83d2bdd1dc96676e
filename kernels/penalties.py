"""Logit bias and penalties in place: one program a row, at a cost that follows the length of its history.

Repeated ids meet in the logit's own cell. Each entry of a list saves its logit, the cell serves as an integer that all
of them update, each works out the same new logit, and all write it back. A barrier ends each of those steps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Columns, Table, find_entry, kernel, read_integer, read_real, table_row
from .order import INFINITY, nan


class Cells(NamedTuple):
    """A row's logits, and a float32 of workspace for each entry of a list."""

    logits: tl.tensor
    stride: tl.tensor
    vocab: tl.tensor
    saved: tl.tensor


@triton.jit
def _read_ids(table: Table, number: tl.tensor, turns: tl.tensor) -> tl.tensor:
    """Entries of one row, and -1 outside it."""
    inside = (turns >= 0) & (turns < table.length)
    return tl.where(inside, read_integer(table_row(table, number), turns, inside), -1)


@triton.jit
def cells_of(cells: Cells, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return cells.logits + ids * cells.stride, (ids >= 0) & (ids < cells.vocab)


@triton.jit
def shared_step(step: tl.constexpr, cell: tl.tensor, saved: tl.tensor, listed: tl.tensor) -> None:
    """Steps 0, 1 and 4: save the logit, clear its cell, and write the new logit."""
    if step == 0:
        tl.store(saved, tl.load(cell, listed, volatile=True), listed)
    if step == 1:
        tl.store(cell, 0.0, listed)
    if step == 4:
        tl.store(cell, tl.load(saved, listed), listed)


@triton.jit
def _add_bias(cells: Cells, ids: Table, values: Table, entry: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The last entry for an id counts. Returns whether all were valid."""
    bad = tl.full((STEP,), 0, tl.int32)
    for step in tl.static_range(5):
        start = entry * 0
        while start < ids.length:
            turns = start + tl.arange(0, STEP)
            tokens = _read_ids(ids, entry, turns)
            cell, listed = cells_of(cells, tokens)
            shared_step(step, cell, cells.saved + turns, listed)
            counter = cell.to(tl.pointer_type(tl.int32))
            if step == 2:
                tl.atomic_max(counter, turns.to(tl.int32), listed, sem="relaxed")
                own = read_real(table_row(values, entry), turns, listed)
                bad |= ((tokens >= cells.vocab) | (own != own)).to(tl.int32)
            if step == 3:
                last = tl.load(counter, listed, 0, volatile=True).to(tl.int64)
                bias = read_real(table_row(values, entry), last, listed)
                tl.store(cells.saved + turns, tl.load(cells.saved + turns, listed) + bias, listed)
            start += STEP
        tl.debug_barrier()
    return tl.max(bad) == 0


@triton.jit
def penalised(
    logits: tl.tensor, counts: tl.tensor, repetition: tl.tensor, frequency: tl.tensor, presence: tl.tensor
) -> tl.tensor:
    """The logits of tokens that the history has, `counts` times in its output."""
    logits = tl.where(logits > 0, tl.div_rn(logits, repetition), logits * repetition)
    return tl.where(counts > 0, logits - frequency * counts.to(tl.float32) - presence, logits)


@triton.jit
def _penalise(
    cells: Cells,
    prompt: Table,
    output: Table,
    request: tl.tensor,
    repetition: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    outputs = output.length
    # The prompt matters only to the repetition penalty.
    length = outputs + tl.where(repetition == 1, 0, prompt.length)
    for step in tl.static_range(5):
        start = request * 0
        while start < length:
            turns = start + tl.arange(0, STEP)
            generated = turns < outputs
            ids = tl.where(generated, _read_ids(output, request, turns), _read_ids(prompt, request, turns - outputs))
            cell, listed = cells_of(cells, tl.where(turns < length, ids, -1))
            shared_step(step, cell, cells.saved + turns, listed)
            counter = cell.to(tl.pointer_type(tl.int32))
            if step == 2:
                tl.atomic_add(counter, 1, listed & generated, sem="relaxed")
            if step == 3:
                counts = tl.load(counter, listed, 0, volatile=True)
                logits = penalised(tl.load(cells.saved + turns, listed, 0.0), counts, repetition, frequency, presence)
                tl.store(cells.saved + turns, logits, listed)
            start += STEP
        tl.debug_barrier()


@kernel
def apply_penalties(
    logits: tl.tensor,
    request_stride: tl.int64,
    column_stride: tl.int64,
    vocab: tl.int64,
    saved: tl.tensor,
    saved_stride: tl.int64,
    prompt: Table,
    output: Table,
    bias_ids: Table,
    bias_values: Table,
    columns: Columns,
    STEP: tl.constexpr,
) -> None:
    """STEP is at least the number of threads, so that no two of them hold one entry."""
    request = tl.program_id(0).to(tl.int64)
    cells = Cells(logits + request * request_stride, column_stride, vocab, saved + request * saved_stride)
    entry, valid = find_entry(columns, request)
    repetitions, frequencies, presences = columns.settings
    repetition = read_real(repetitions, entry, valid)
    frequency, presence = read_real(frequencies, entry, valid), read_real(presences, entry, valid)
    valid &= (repetition > 0) & (repetition < INFINITY) & (tl.abs(frequency) < INFINITY) & (tl.abs(presence) < INFINITY)
    if valid:
        valid = _add_bias(cells, bias_ids, bias_values, entry, STEP)
    if valid:
        _penalise(cells, prompt, output, request, repetition, frequency, presence, STEP)
    else:
        start = request * 0
        while start < vocab:
            cell, inside = cells_of(cells, start + tl.arange(0, STEP))
            tl.store(cell, nan(), inside)
            start += STEP
