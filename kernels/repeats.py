"""DRY and the ban on repeated n-grams, in place: one program a row.

history.py finds the repeats. The definition caps their length, so the time is linear in the history. Entries for one id
then meet in its logit's own cell, as in penalties.py.
"""

import triton
import triton.language as tl

from rowseed._backends.reference.repeats import EXPONENT_BITS as _BITS

from .arguments import Table, kernel, read_integer, table_row
from .history import Breakers, History, breaks, read_history, repeat_lengths, window_start, without_last_padding
from .penalties import Cells, cells_of, shared_step

EXPONENT_BITS = tl.constexpr(_BITS)
MAX_EXPONENT = tl.constexpr((1 << _BITS) - 1)


@triton.jit
def repeat_penalty(multiplier: tl.tensor, base: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    power = tl.full(exponents.shape, 1, tl.float32)
    for bit in tl.static_range(EXPONENT_BITS):
        power = tl.where(((exponents >> bit) & 1) != 0, power * base, power)
        base *= base
    return tl.minimum(multiplier * power, tl.maximum(multiplier, 2.0**126))


@kernel
def penalise_repeats(
    logits: tl.tensor,
    vocab: tl.int64,
    history: Table,
    values: tl.tensor,
    breakers: Table,
    entries: tl.tensor,
    lengths: tl.tensor,
    saved: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """The last two have an entry for each of the history's. STEP is at least the number of threads."""
    request = tl.program_id(0).to(tl.int64)
    values, entry, own = values + 4 * request, tl.load(entries + request), request * history.length
    multiplier, base = tl.load(values), tl.load(values + 1)
    allowed, window = tl.load(values + 2).to(tl.int32), tl.load(values + 3).to(tl.int64)
    lengths, cells = lengths + own, Cells(logits + request * vocab, 1, vocab, saved + own)
    column, stop = (
        table_row(history, request),
        tl.where((multiplier > 0) & (window != 0), history.length, 0).to(tl.int32),
    )
    tokens = without_last_padding(History(column, column, column, stop, stop, stop), STEP)
    first, count = window_start(tokens, window, STEP), tokens.stop
    own_breakers = Breakers(table_row(breakers, entry), breakers.length)

    start = first
    while start < count:
        turns = start + tl.arange(0, STEP)
        ids = read_history(tokens, turns, turns < count)
        wanted = (ids >= 0) & ~breaks(own_breakers, ids)
        matched = repeat_lengths(tokens, first, own_breakers, turns, wanted, allowed + MAX_EXPONENT)
        tl.store(lengths + turns, tl.where(wanted, matched - allowed, -1), turns < count)
        start += STEP
    tl.debug_barrier()

    for step in tl.static_range(5):
        start = first
        while start < count:
            turns = start + tl.arange(0, STEP)
            exponents = tl.load(lengths + turns, turns < count, -1)
            cell, listed = cells_of(cells, tl.where(exponents >= 0, read_integer(column, turns, exponents >= 0), -1))
            shared_step(step, cell, cells.saved + turns, listed)
            longest = cell.to(tl.pointer_type(tl.int32))
            if step == 2:
                tl.atomic_max(longest, exponents, listed, sem="relaxed")
            if step == 3:
                penalty = repeat_penalty(multiplier, base, tl.load(longest, listed, 0, volatile=True))
                tl.store(cells.saved + turns, tl.load(cells.saved + turns, listed) - penalty, listed)
            start += STEP
        tl.debug_barrier()
