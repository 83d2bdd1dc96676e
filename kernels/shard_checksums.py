"""The checksums that a sharded call's first collective carries, with a program for each row.

They have the bits of _backends/reference/checksums.py, since the ranks need not all run the same backend.
"""

import triton
import triton.language as tl

from rowseed._backends import shard_protocol as protocol

from .arguments import Call, Table, find_entry, kernel, read_integer, table_row
from .order import NO_KEY, long
from .row import IS_REAL, SETTING_COUNT, read_settings, request_and_position

SETTING_FACTORS = tl.constexpr(tuple(protocol.SETTING_FACTORS))
MASK_FACTOR, SCORED_FACTOR = tl.constexpr(protocol.MASK_FACTOR), tl.constexpr(protocol.SCORED_FACTOR)
LANES = tl.constexpr(2 * protocol.MAX_FIRST_TOKENS)  # one rank's entries for a row fit


@triton.jit
def _sum_of(table: Table, request: tl.tensor, position: tl.tensor) -> tl.tensor:
    row, sums, start = table_row(table, request, position), tl.zeros([LANES], tl.int64), long(0)
    while start < table.length:
        places = start + tl.arange(0, LANES)
        odd = 2 * places + 1
        sums += read_integer(row, places, places < table.length) * odd * odd * odd
        start += LANES
    return tl.sum(sums)


@kernel
def shard_seal(
    call: Call,
    allowed: Table,
    scored: Table,
    entries: tl.tensor,
    width: tl.int64,
    start: tl.int64,
    for_largest: tl.int64,
    message: tl.tensor,
) -> None:
    number, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    request, position = request_and_position(call, tl.program_id(0))
    settings = read_settings(call.columns, request, position * 0)[0]
    total = _sum_of(allowed, request, position) * MASK_FACTOR + _sum_of(scored, request, position) * SCORED_FACTOR
    for i in tl.static_range(SETTING_COUNT):
        if IS_REAL[i]:
            total += settings[i].to(tl.int32, bitcast=True).to(tl.int64) * SETTING_FACTORS[i]
        else:
            total += settings[i] * SETTING_FACTORS[i]
    checksum = tl.where(find_entry(call.columns, request)[1], total + start, 0)
    own = tl.load(entries + number * width + lanes, lanes < width)
    message += number * (width + 1)
    tl.store(message + lanes, tl.where(lanes < for_largest, checksum, own), lanes < width)
    tl.store(message + width, tl.where(for_largest != 0, ~checksum, checksum))


@kernel
def shard_unseal(
    messages: tl.tensor, ranks: tl.int64, width: tl.int64, for_largest: tl.int64, entries: tl.tensor
) -> None:
    number, rows, lanes = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, LANES)
    first = messages + number * (width + 1)
    stated = tl.where(for_largest != 0, ~tl.load(first), tl.load(first + width))
    differing, rank = long(0), long(0)
    while rank < ranks:
        differing |= tl.load(first + rank * rows * (width + 1) + width) ^ stated
        rank += 1
    rank = long(0)
    while rank < ranks:
        own = tl.load(first + rank * rows * (width + 1) + lanes, lanes < width)
        tl.store(entries + (rank * rows + number) * width + lanes, tl.where(differing == 0, own, NO_KEY), lanes < width)
        rank += 1
