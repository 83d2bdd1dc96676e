"""A row's request in a whole step: its slot's columns, which _core/requests.py lays out, and its history."""

import collections
import functools
from typing import Any, NamedTuple, cast

import triton
import triton.language as tl

from rowseed._core import requests as layout
from rowseed._core.batch import Batch
from rowseed._core.settings import SETTINGS

from .arguments import (
    FLOAT32,
    INT64,
    NO_COLUMN,
    SCALAR,
    Column,
    Columns,
    Int,
    Settings,
    Table,
    column_of,
    pointer,
    read_integer,
    table_of,
    table_row,
)
from .history import History

FIRST_STAGE, FIRST_END_TOKEN, FIRST_BIAS_TOKEN, FIRST_BIAS_VALUE = map(
    tl.constexpr, (layout.FIRST_STAGE, layout.FIRST_END_TOKEN, layout.FIRST_BIAS_TOKEN, layout.FIRST_BIAS_VALUE)
)
# A field for each named column.
Request: Any = cast(Any, collections.namedtuple("Request", (*layout.INTEGER_COLUMNS, *layout.REAL_COLUMNS)))


class Tables(NamedTuple):
    """`Requests` on its way into a kernel: each table of the slots by its address and its width."""

    integers: Int
    integer_width: Int
    reals: Int
    real_width: Int
    breakers: Int
    breaker_width: Int
    served: Int
    prompt: Table  # by slot, the output is here too
    output: Table
    drafts: Table
    prompt_lengths: Column  # a scalar stands for histories by row


class Slot(NamedTuple):
    """Points to its row of each table."""

    integers: tl.tensor
    reals: tl.tensor
    breakers: tl.tensor
    exists: tl.tensor


def tables_of(batch: Batch, requests: layout.Requests) -> Tables:
    integers, reals, breakers, served, prompt, output, slot_tokens, prompt_lengths = requests[:8]
    return Tables(
        *(integers.data_ptr(), integers.shape[1], reals.data_ptr(), reals.shape[1]),
        *(breakers.data_ptr(), breakers.shape[1], served),
        table_of(prompt if prompt_lengths is None else slot_tokens),
        table_of(output),
        table_of(batch.drafts),
        NO_COLUMN if prompt_lengths is None else column_of(prompt_lengths),
    )


@functools.lru_cache
def _slot_columns(integers: int, integer_width: int, reals: int, real_width: int) -> dict[str, Column]:
    def column(name: str) -> Column:
        if name in layout.REAL_COLUMNS:
            return Column(reals + 4 * layout.REAL_COLUMNS.index(name), 4 * real_width << 4 | FLOAT32.value)
        return Column(integers + 8 * layout.INTEGER_COLUMNS.index(name), 8 * integer_width << 4 | INT64.value)

    return {name: column(name) for name in SETTINGS if name != "offset"}


def draw_columns(batch: Batch, tables: Tables, slots: int) -> Columns:
    """The settings of the draw, where they lie in the slots."""
    settings = Settings(offset=column_of(batch.settings["offset"]), **_slot_columns(*tables[:4]))
    return Columns(slots, NO_COLUMN if batch.index is None else column_of(batch.index), settings)


@triton.jit
def open_slot(tables: Tables, entry: tl.tensor, exists: tl.tensor) -> Slot:
    return Slot(
        pointer(tables.integers, tl.int64) + entry * tables.integer_width,
        pointer(tables.reals, tl.float32) + entry * tables.real_width,
        pointer(tables.breakers, tl.int32) + entry * tables.breaker_width,
        exists,
    )


@triton.jit
def read_request(slot: Slot) -> Request:
    """Zeros if the slot does not exist. The compiler drops the loads of the fields that go unused."""
    values = ()
    for i in tl.static_range(FIRST_STAGE):
        values += (tl.load(slot.integers + i, slot.exists, 0),)  # type: ignore[assignment]
    for i in tl.static_range(FIRST_BIAS_VALUE):
        values += (tl.load(slot.reals + i, slot.exists, 0.0),)  # type: ignore[assignment]
    return Request(*values)


@triton.jit
def open_history(
    tables: Tables, request: tl.tensor, position: tl.tensor, entry: tl.tensor, exists: tl.tensor, offset: tl.tensor
) -> tuple[History, tl.tensor]:
    """A row's history, and whether that lies within the tables. `offset` is that of the request's first position."""
    by_slot = (tables.prompt_lengths.form & 15) != SCALAR
    prompt_length = read_integer(tables.prompt_lengths, entry, exists)
    fits = ~by_slot | ((offset >= 0) & (offset <= tables.prompt.length) & (prompt_length >= 0))
    prompt, own_output = table_row(tables.prompt, tl.where(by_slot, entry, request)), table_row(tables.output, request)
    first_output = tl.where(by_slot, tl.minimum(prompt_length, offset), tables.prompt.length)
    first_draft = tl.where(by_slot, offset, first_output + tables.output.length)
    output = Column(
        tl.where(by_slot, prompt.base + first_output * (prompt.form >> 4), own_output.base),
        tl.where(by_slot, prompt.form, own_output.form),
    )
    stop = first_draft + tl.minimum(position, tables.drafts.length)
    places = first_output.to(tl.int32), first_draft.to(tl.int32), stop.to(tl.int32)
    return History(prompt, output, table_row(tables.drafts, request), *places), fits
