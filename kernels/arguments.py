"""A call's description on its way into a kernel: integers, in named tuples. A tensor travels as its address.

Kernels are compiled with every integer as an int64 that could be anything (see _backends/triton/launcher.py), so no
batch size, stride or setting ever makes Triton compile again.
"""

import collections
import inspect
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import triton
import triton.language as tl

from rowseed._core.batch import Batch, Outputs, Penalties
from rowseed._core.settings import SETTINGS

# A column's kind is its dtype's place here. The narrow integers come last, in pairs of signed and unsigned.
_KINDS = (
    *(None, torch.int64, torch.uint64, torch.float32, torch.float64, torch.bfloat16, torch.float16),
    *(torch.int32, torch.uint32, torch.int16, torch.uint16, torch.int8, torch.uint8),
)
SCALAR, INT64, UINT64, FLOAT32, FLOAT64, BFLOAT16, FLOAT16, INT32, UINT32, INT16, UINT16, INT8, UINT8 = map(
    tl.constexpr, range(len(_KINDS))
)

_KIND_OF = {dtype: kind for kind, dtype in enumerate(_KINDS)}
_WIDE_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_float32 = struct.Struct("f").pack

Int = Any  # an int on the host, and an int64 scalar in a kernel
Addresses: Any = Outputs  # with each tensor's address or 0


class Column(NamedTuple):
    """A vector of any dtype and stride, or a scalar."""

    base: Int  # its address, or the scalar's bits
    form: Int  # its stride in bytes, then four bits for its kind


class Table(NamedTuple):
    """A [B, n] or [B, T, n] tensor of any dtype and strides."""

    first_row: Column
    request_stride: Int  # in bytes, as is the next
    position_stride: Int
    length: Int


# A field for each setting: on the way in its `Column`, and in a kernel the row's value.
Settings: Any = cast(Any, collections.namedtuple("Settings", SETTINGS))


class Columns(NamedTuple):
    slots: Int
    index: Column  # type: ignore[assignment]  # a scalar stands for no index
    settings: Any  # a Column for each


class Call(NamedTuple):
    """What each launch over a batch's rows is given. A row's column c has place `start + c`."""

    logits: Int  # its address
    kind: Int  # of its dtype
    positions: Int
    start: Int
    stop: Int
    first_id: Int  # the token id of place 0
    request_stride: Int  # in elements, as are the next two
    position_stride: Int
    column_stride: Int
    allowed: Int  # its address, or 0
    allowed_request_stride: Int
    allowed_position_stride: Int
    allowed_word_stride: Int
    workspace: Int  # its address
    workspace_stride: Int  # in int64 words
    capacity: Int  # of each of the workspace's two lists
    columns: Columns


class Job(NamedTuple):
    """What a call wants. Kernels read it at run time, so that one compilation serves every operation."""

    out: Addresses
    token_stride: Int
    top_n: Int
    mode: Int
    wants_cut: Int  # whether the results need the kept set, and not only its winner
    totals: Int  # what earlier launches have left of each row's total weight, as in totals.py


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, specialised only on constexprs."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr])


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def column_of(value: Any) -> Column:
    if type(value) is int:
        return Column(value, 0)
    if type(value) is float:
        return Column(int.from_bytes(_float32(value), "little"), 0)
    strides, dtype = value.stride(), value.dtype
    return Column(value.data_ptr(), (strides[-1] * dtype.itemsize << 4 if strides else 0) | _KIND_OF[dtype])


NO_COLUMN = column_of(0)
_NO_TABLE = Table(NO_COLUMN, 0, 0, 0)


def table_of(tensor: torch.Tensor | None) -> Table:
    if tensor is None or tensor.numel() == 0:
        return _NO_TABLE
    strides = tensor.stride(0) * tensor.itemsize, tensor.stride(-2) * tensor.itemsize
    return Table(column_of(tensor), *strides, tensor.shape[-1])


def columns_of(owner: Batch | Penalties, make: Callable[[Any], Any] = tuple) -> Columns:
    index = NO_COLUMN if owner.index is None else column_of(owner.index)
    return Columns(owner.slots, index, make(map(column_of, owner.settings.values())))


def call_of(batch: Batch, start: int, workspace: tuple[int, int, int], columns: Columns | None = None) -> Call:
    """With `start = batch.first_id % 32`, a shard's blocks of places are the stream's blocks of ids.

    `columns` takes the place of the batch's own settings.
    """
    logits = batch.logits
    _, positions, vocab = logits.shape
    places = positions, start, start + vocab, batch.first_id - start
    allowed = (0, 0, 0, 0) if batch.allowed is None else (batch.allowed.data_ptr(), *batch.allowed.stride())
    integers = logits.data_ptr(), _KIND_OF[logits.dtype], *places, *logits.stride(), *allowed, *workspace
    return Call._make((*integers, columns or columns_of(batch, Settings._make)))


def addresses_of(outputs: Outputs) -> Addresses:
    return Outputs._make([0 if tensor is None else tensor.data_ptr() for tensor in outputs])


def job_of(outputs: Outputs, mode: int, wants_cut: bool, totals: int) -> Job:
    token_stride = outputs.tokens.stride(0) if outputs.tokens is not None and outputs.accepted is None else 1
    top_n = 0 if outputs.top_tokens is None else outputs.top_tokens.shape[1]
    return Job(addresses_of(outputs), token_stride, top_n, mode, int(wants_cut), totals)


def element_of(call: Call, dtype: torch.dtype) -> Any:
    """What a kernel is compiled to read: the logits' dtype if rows can be read 16 bytes at a time, and otherwise
    bytes, which serve for every dtype and stride. The batch size plays no part."""
    counts = call.request_stride | (call.position_stride if call.positions > 1 else 0) | call.start | call.stop
    is_wide = call.column_stride == 1 and (counts * dtype.itemsize | call.logits) % 16 == 0
    return _WIDE_DTYPES[dtype] if is_wide else tl.uint8


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def aligned(address: tl.tensor) -> tl.tensor:
    """The same pointer, which is a multiple of 16, in a form that tells the compiler so."""
    return tl.multiple_of((address.to(tl.int64) & -16).to(address.dtype), 16)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """To float32. The interpreter's own conversion of bfloat16 is slow, and wrong for subnormals."""
    if values.dtype == tl.bfloat16:
        return (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def _load(address: tl.tensor, dtype: tl.constexpr, wanted: tl.tensor) -> tl.tensor:
    return tl.load(pointer(address, dtype), wanted, 0)


@triton.jit
def _load_integer(address: tl.tensor, kind: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if kind <= UINT64:
        value = _load(address, tl.int64, wanted)
    else:
        if kind <= UINT32:
            value = _load(address, tl.uint32, wanted).to(tl.int64)
        elif kind <= UINT16:
            value = _load(address, tl.uint16, wanted).to(tl.int64)
        else:
            value = _load(address, tl.uint8, wanted).to(tl.int64)
        sign = (kind & 1) << ((32 >> ((kind - INT32) >> 1)) - 1)
        value = (value ^ sign) - sign
    return value


@triton.jit
def read_integer(column: Column, entry: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """An int64. A table gives 0 for an entry that does not exist."""
    base, form = column
    kind = form & 15
    if kind == SCALAR:
        value = tl.full(entry.shape, base, tl.int64)
    else:
        value = _load_integer(base + entry * (form >> 4), kind, exists)
    return value


@triton.jit
def read_real(column: Column, entry: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """A float32. A table gives 0 for an entry that does not exist."""
    form = column.form
    kind = form & 15
    if kind == SCALAR:
        value = tl.full(entry.shape, column.base, tl.uint32).to(tl.float32, bitcast=True)
    else:
        address = column.base + entry * (form >> 4)
        if kind == FLOAT32:
            value = _load(address, tl.float32, exists)
        elif kind == FLOAT64:
            value = _load(address, tl.float64, exists).to(tl.float32)
        elif kind == BFLOAT16:
            value = widen(_load(address, tl.bfloat16, exists))
        elif kind == FLOAT16:
            value = widen(_load(address, tl.float16, exists))
        elif kind == UINT64:
            value = _load(address, tl.uint64, exists).to(tl.float32)
        else:
            value = _load_integer(address, kind, exists).to(tl.float32)
    return value


@triton.jit
def find_entry(columns: Columns, request: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A request's entry in the columns, and whether it exists."""
    entry = request
    if (columns.index.form & 15) != SCALAR:
        entry = read_integer(columns.index, request, request >= 0)
    return entry, (entry >= 0) & (entry < columns.slots)


@triton.jit
def table_row(table: Table, request: tl.tensor, position: tl.tensor = 0) -> Column:
    skip = request * table.request_stride + position * table.position_stride
    return Column(table.first_row.base + skip, table.first_row.form)
