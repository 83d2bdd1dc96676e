"""One row of a batch: its logits, by blocks of 32 places, and its settings.

Every stage reads logits through this file, so all agree on which tokens are live and on how logits are widened.
In a whole step, this is also where the edits take effect, and where the tokens that earlier filters dropped are dead.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from rowseed._core.settings import SETTINGS

from .arguments import (
    BFLOAT16,
    FLOAT32,
    Call,
    Columns,
    Settings,
    aligned,
    find_entry,
    pointer,
    read_integer,
    read_real,
    widen,
)
from .edits import NOTHING, PART, Sources, build_for, edited
from .order import INFINITY, KEEP_ALL, KEEP_NONE, LARGEST, key_of
from .workspace import Workspace, open_workspace, without_cells

# The table of settings, in a form that a kernel can unroll. Triton's cache key covers these values.
SETTING_COUNT = tl.constexpr(len(SETTINGS))
OFFSET = tl.constexpr(list(SETTINGS).index("offset"))
IS_REAL = tl.constexpr(tuple(setting.dtype is torch.float32 for setting in SETTINGS.values()))
LOWS = tl.constexpr(tuple(setting.low for setting in SETTINGS.values()))
HIGHS = tl.constexpr(tuple(setting.high for setting in SETTINGS.values()))


class Changes(NamedTuple):
    """What a step has done to its row so far. The live tokens are a band: those within `cut`, but not `dropped`."""

    cells: tl.tensor  # the table of edits
    holds: tl.tensor  # NOTHING, WHOLE or PART of them
    cut: tl.tensor
    dropped: tl.tensor
    sources: Sources


class Row(NamedTuple):
    """Its logits have the places [start, stop). Keys hold places, which in a whole row are the token ids."""

    number: tl.tensor  # int64, as are the next two
    request: tl.tensor
    position: tl.tensor
    logits: tl.tensor  # points to place 0: to the logits' dtype, or to bytes if that is known only at run time
    kind: tl.tensor  # of that dtype
    stride: tl.tensor  # in what `logits` points to
    start: tl.tensor
    stop: tl.tensor
    blocks: tl.tensor  # their number, rounded up to a multiple of 4
    masked: tl.tensor
    allowed: tl.tensor
    allowed_stride: tl.tensor
    first_id: tl.tensor  # the token id of place 0
    workspace: Workspace
    changes: Any  # a step's `Changes`. Other kernels have an empty tuple, and are compiled without their code.


@triton.jit
def request_and_position(call: Call, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    positions = call.positions.to(tl.int32)
    return (number // positions).to(tl.int64), (number % positions).to(tl.int64)


@triton.jit
def open_row(call: Call, number: tl.tensor, ELEMENT: tl.constexpr, SIZES: tl.constexpr) -> Row:
    request, position = request_and_position(call, number)
    start, stop = call.start.to(tl.int32), call.stop.to(tl.int32)
    skip = request * call.request_stride + position * call.position_stride
    if tl.uint8 == ELEMENT:
        size = tl.where(call.kind == FLOAT32, 4, 2).to(tl.int64)
        stride = call.column_stride * size
        origin = pointer(call.logits, ELEMENT) + (skip * size - start * stride)
    else:
        # The compiler widens a load only if it can see that the address and the mask allow it.
        WIDTH: tl.constexpr = 128 // ELEMENT.primitive_bitwidth
        stride, start, stop = 1, start // WIDTH * WIDTH, stop // WIDTH * WIDTH
        origin = aligned(pointer(call.logits, ELEMENT) + (skip - start))
    skip = request * call.allowed_request_stride + position * call.allowed_position_stride
    blocks = (stop + 127) // 128 * 4
    record = pointer(call.workspace, tl.int64) + number.to(tl.int64) * call.workspace_stride
    return Row(
        number.to(tl.int64),
        request,
        position,
        origin,
        call.kind.to(tl.int32),
        stride,
        start,
        stop,
        blocks,
        call.allowed != 0,
        pointer(call.allowed, tl.uint32) + skip,
        call.allowed_word_stride,
        call.first_id.to(tl.int32),
        open_workspace(record, blocks, call.capacity.to(tl.int32), SIZES),
        (),
    )


@triton.jit
def with_changes(row: Row, workspace: Workspace, changes: Changes) -> Row:
    return Row(*row[:-2], workspace, changes)  # type: ignore[call-arg]


@triton.jit
def with_edits(row: Row, holds: tl.tensor, cells: tl.tensor) -> Row:
    """The table keeps that many cells."""
    old = row.changes
    changes = Changes(old.cells, old.holds * 0 + holds, old.cut, old.dropped, old.sources)
    return with_changes(row, without_cells(row.workspace, cells), changes)  # type: ignore[no-any-return]


@triton.jit
def with_band(row: Row, cut: tl.tensor, dropped: tl.tensor) -> Row:
    old = row.changes
    return with_changes(row, row.workspace, Changes(old.cells, old.holds, cut, dropped, old.sources))  # type: ignore[no-any-return]


@triton.jit
def open_tile(
    call: Call, tiles: tl.tensor, ELEMENT: tl.constexpr, SIZES: tl.constexpr
) -> tuple[Row, tl.tensor, tl.tensor]:
    """The program's row, tile and blocks. The grid has one axis, since the others end at 65,535."""
    tile = tl.program_id(0) % tiles.to(tl.int32)
    row = open_row(call, tl.program_id(0) // tiles.to(tl.int32), ELEMENT, SIZES)
    return row, tile, tile * SIZES.tile + tl.arange(0, SIZES.tile)


@triton.jit
def places_of(blocks: tl.tensor) -> tl.tensor:
    return blocks[:, None] * 32 + tl.arange(0, 32)[None, :]


@triton.jit
def _allowed_words(row: Row, blocks: tl.tensor) -> tl.tensor:
    """Each block's 32 bits. They span two words if the row starts inside one."""
    shift = row.first_id & 31
    words = row.allowed + ((row.first_id >> 5) + blocks) * row.allowed_stride
    low = tl.load(words, blocks * 32 < row.stop, 0)
    high = tl.load(words + row.allowed_stride, blocks * 32 + 32 - shift < tl.where(shift == 0, 0, row.stop), 0)
    return (low >> shift.to(tl.uint32)) | (high << 1 << (31 - shift).to(tl.uint32))


@triton.jit
def _load_logits(row: Row, places: tl.tensor) -> tl.tensor:
    """float32, and dead outside the row."""
    pointers, inside = (
        row.logits + places * (row.stride if row.logits.dtype.element_ty == tl.uint8 else 1),
        (places >= row.start) & (places < row.stop),
    )
    if pointers.dtype.element_ty == tl.uint8:
        if row.kind == FLOAT32:
            stored = tl.load(pointers.to(tl.pointer_type(tl.float32)), inside, -INFINITY)
        else:
            bits = tl.load(pointers.to(tl.pointer_type(tl.uint16)), inside, 0xFFFF)  # NaN in both dtypes
            as_float16 = widen(bits.to(tl.float16, bitcast=True))
            stored = tl.where(row.kind == BFLOAT16, widen(bits.to(tl.bfloat16, bitcast=True)), as_float16)
    elif pointers.dtype.element_ty == tl.bfloat16:  # by its bits, for the reason in `widen`
        stored = tl.load(pointers, inside, tl.full((), 0xFF80, tl.uint16).to(tl.bfloat16, bitcast=True))
    else:
        stored = tl.load(pointers, inside, -INFINITY)
    logits = widen(stored)
    if len(row.changes) > 0:  # noqa: SIM102  # this condition is known to the compiler, and the next is not
        if row.changes.holds != NOTHING:
            logits = edited(row.changes.cells, places, inside, logits)
    return logits


@triton.jit
def load_stored(row: Row, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[n, 32] float32 logits as they are stored, but -inf where dead; and their places. Blocks may be past the end."""
    places = places_of(blocks)
    if len(row.changes) > 0:  # noqa: SIM102
        if row.changes.holds == PART:
            build_for(row.changes.cells, row.changes.sources, blocks)
    logits = _load_logits(row, places)
    if row.masked:
        bits = tl.full((32,), 1, tl.uint32) << tl.arange(0, 32).to(tl.uint32)
        logits = tl.where((_allowed_words(row, blocks)[:, None] & bits[None, :]) != 0, logits, -INFINITY)
    logits = tl.where(logits > -INFINITY, logits, -INFINITY)
    if len(row.changes) > 0:  # noqa: SIM102
        if (row.changes.cut > KEEP_ALL) | (row.changes.dropped < KEEP_NONE):
            keys = key_of(canonical(logits), places)
            logits = tl.where((keys >= row.changes.cut) & (keys < row.changes.dropped), logits, -INFINITY)
    return logits, places


@triton.jit
def canonical(logits: tl.tensor) -> tl.tensor:
    """With no +inf or -0."""
    return tl.minimum(logits, LARGEST) + 0.0


@triton.jit
def load_blocks(row: Row, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[n, 32] logits as the stream reads them, and their keys."""
    stored, places = load_stored(row, blocks)
    logits = canonical(stored)
    return logits, key_of(logits, places)


@triton.jit
def load_places(row: Row, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits and keys of any int32 places. Those outside the row are dead.

    In a step, the places must be in the band, and the table must hold their edits.
    """
    logits = _load_logits(row, places)
    live = logits > -INFINITY
    if row.masked:
        ids = row.first_id + places
        words = tl.load(row.allowed + (ids >> 5) * row.allowed_stride, live, 0)
        live = ((words >> (ids & 31).to(tl.uint32)) & 1) != 0
    logits = canonical(tl.where(live, logits, -INFINITY))
    return logits, key_of(logits, places)


@triton.jit
def key_at(row: Row, place: tl.tensor) -> tl.tensor:
    """Of one live token."""
    if len(row.changes) > 0:  # noqa: SIM102
        if row.changes.holds == PART:
            build_for(row.changes.cells, row.changes.sources, (place >> 5) + tl.arange(0, 1))
    return load_places(row, place)[1]


@triton.jit
def shortlist_room(row: Row) -> tl.tensor:
    """There is none while the table of edits holds a few blocks at a time, since a shortlist's tokens lie in many."""
    room = row.workspace.capacity
    if len(row.changes) > 0:
        room = tl.where(row.changes.holds == PART, 0, room)
    return room


@triton.jit
def _store_as(DTYPE: tl.constexpr, address: tl.tensor, row: Row, blocks: tl.tensor, values: tl.tensor) -> None:
    if tl.bfloat16 == DTYPE:  # the interpreter's own conversion does not round to nearest even
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    out = pointer(address, DTYPE) + row.number * row.stop
    if row.logits.dtype.element_ty != tl.uint8:
        out = aligned(out)
    places = places_of(blocks)
    tl.store(out + places, values, places < row.stop)


@triton.jit
def store_blocks(address: tl.tensor, row: Row, blocks: tl.tensor, values: tl.tensor) -> None:
    """Rounds [n, 32] float32 values into a contiguous tensor of the logits' dtype. The row starts at place 0."""
    if row.logits.dtype.element_ty != tl.uint8:
        _store_as(row.logits.dtype.element_ty, address, row, blocks, values)
    elif row.kind == FLOAT32:
        _store_as(tl.float32, address, row, blocks, values)
    elif row.kind == BFLOAT16:
        _store_as(tl.bfloat16, address, row, blocks, values)
    else:
        _store_as(tl.float16, address, row, blocks, values)


@triton.jit
def read_settings(columns: Columns, request: tl.tensor, position: tl.tensor) -> tuple[Settings, tl.tensor]:
    """A row's settings, and whether it has an entry whose values are all in range."""
    entry, exists = find_entry(columns, request)
    valid = exists
    values = ()
    for i in tl.static_range(SETTING_COUNT):
        if i == OFFSET:
            value = read_integer(columns.settings[i], request, exists) + position
        elif IS_REAL[i]:
            value = read_real(columns.settings[i], entry, exists)
        else:
            value = read_integer(columns.settings[i], entry, exists)
        valid &= (value >= LOWS[i]) & (value <= HIGHS[i])
        values += (value,)  # type: ignore[assignment]
    return Settings(*values), valid
