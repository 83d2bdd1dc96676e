"""The steps of a sharded call that read no logit, with a program for each row.

They take what a collective brought, and move the row's state on. _backends/shard_protocol.py describes the state and
the arguments. All ranks get the same integers, so all come to the same cut.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rowseed._backends import shard_protocol as protocol

from .arguments import Addresses, Call, Settings, Table, kernel, pointer, read_integer, table_row
from .cut import JOINT, floor_cut, is_greedy, top_p_budget, total_cut
from .order import KEEP_ALL, KEEP_NONE, LOWEST_LEVEL, NO_KEY, id_of, logit_of, long, weight_cut
from .row import read_settings, request_and_position
from .score import FILTERED, RAW, Distribution, given_logprobs, store_summary
from .select import first_reaching
from .stream import UNITS_PER_NAT, Softmax, scale_of, weight

MAX_FIRST_TOKENS, MAX_CANDIDATES, MAX_BINS, STATE_FIELDS, CUT = map(
    tl.constexpr,
    (protocol.MAX_FIRST_TOKENS, protocol.MAX_CANDIDATES, protocol.MAX_BINS, protocol.STATE_FIELDS, protocol.CUT),
)
TOP_K, TOP_P, TIES, CANDIDATES = map(tl.constexpr, (protocol.TOP_K, protocol.TOP_P, protocol.TIES, protocol.CANDIDATES))


class State(NamedTuple):
    first: tl.tensor
    scale: tl.tensor
    cut: tl.tensor
    in_total: tl.tensor
    floor: tl.tensor
    low: tl.tensor
    wanted: tl.tensor
    level: tl.tensor
    kept: tl.tensor


@triton.jit
def load_state(states: tl.tensor, number: tl.tensor) -> State:
    fields = ()
    for field in tl.static_range(STATE_FIELDS):
        fields += (tl.load(states + number * STATE_FIELDS + field),)  # type: ignore[assignment]
    return State(*fields)  # type: ignore[call-arg]


@triton.jit
def _store_state(states: tl.tensor, number: tl.tensor, state: State) -> None:
    tl.debug_barrier()  # every thread has read the old one
    for field in tl.static_range(STATE_FIELDS):
        tl.store(states + number * STATE_FIELDS + field, state[field])


@triton.jit
def softmax_of(state: State) -> Softmax:
    return Softmax(logit_of(state.first), state.scale.to(tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def _begin(old: State, settings: Settings, vocab: tl.tensor, search: tl.tensor, dropped_ties: tl.tensor) -> State:
    filtered = (old.cut != KEEP_NONE) & (old.cut != old.first)
    in_total, floor, low, wanted = long(KEEP_NONE), long(KEEP_NONE), long(LOWEST_LEVEL), long(0)
    if (search == TOP_K) & filtered & (settings.top_k > 0):
        floor = long(KEEP_ALL)
    if (search == TOP_P) & filtered & (settings.top_p < 1):
        # The histograms take top-k's last level whole, so the ties that it drops come off the total.
        in_total = total_cut(settings, old.cut, old.level << 32)
        binds = (settings.filter_order != JOINT) & (in_total == old.level << 32)
        wanted = tl.where(binds, dropped_ties * weight(softmax_of(old), logit_of(old.level << 32)), 0)
        # The total is at least 2^40, so top-p drops more than all tokens lighter than this weigh. They need no bins.
        light = (((1 << 20) - (settings.top_p * 1048576.0).to(tl.int64)) << 20) // vocab
        floor = tl.maximum(in_total, weight_cut(softmax_of(old), light))
    if (search == TIES) & (old.kept > 0):
        floor, low = old.level << 32, old.level
    return State(old.first, old.scale, old.cut, in_total, floor >> 32, low, wanted, old.level, old.kept)


@triton.jit
def _load_entries(entries: tl.tensor, ranks: tl.tensor, n: tl.tensor, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Some of the scores and keys that the ranks sent for this program's row."""
    turns, n = start + tl.arange(0, MAX_CANDIDATES), n.to(tl.int32)
    scores = entries + ((turns // n).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * (2 * n) + turns % n
    return tl.load(scores, turns < ranks * n, NO_KEY), tl.load(scores + n, turns < ranks * n, NO_KEY)


@triton.jit
def _cut_among(
    keys: tl.tensor, settings: Settings, softmax: Softmax, by_floor: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """The keys hold all that top-k keeps. `total` is the whole row's, for the joint order."""
    first = tl.maximum(tl.topk(keys, MAX_FIRST_TOKENS), KEEP_ALL - 1)
    by_top_k = first_reaching(first, tl.arange(0, MAX_FIRST_TOKENS) + 1, settings.top_k, long(KEEP_ALL))
    cut = tl.maximum(by_floor, by_top_k)
    if settings.top_p < 1:
        sums = tl.cumsum(weight(softmax, logit_of(first)), 0)
        own_total = tl.max(tl.where(first >= total_cut(settings, by_floor, by_top_k), sums, 0))
        budget = top_p_budget(settings, tl.where(settings.filter_order == JOINT, total, own_total))
        cut = first_reaching(first, sums, budget, cut)
    return cut


@kernel
def shard_open_rows(
    call: Call,
    entries: tl.tensor,
    ranks: tl.int64,
    n: tl.int64,
    totals: tl.int64,
    mode: tl.int64,
    promise: tl.int64,
    vocab: tl.int64,
    then: tl.int64,
    states: tl.tensor,
) -> None:
    """There are at most MAX_CANDIDATES entries."""
    number = tl.program_id(0).to(tl.int64)
    settings, valid = read_settings(call.columns, *request_and_position(call, tl.program_id(0)))
    keys = _load_entries(entries, ranks, n, 0)[1]
    first = tl.max(keys)
    softmax = Softmax(logit_of(first), scale_of(settings.temperature))
    greedy = is_greedy(settings, softmax)
    keeps_promise = (promise == 0) | greedy | ((settings.top_k >= 1) & (settings.top_k <= promise))
    cut = long(KEEP_ALL)
    if ~(valid & (first >= KEEP_ALL) & keeps_promise):
        first, cut = long(KEEP_ALL), long(KEEP_NONE)
    elif mode == FILTERED:
        cut = first
        if ~greedy:
            cut = floor_cut(settings, softmax)
            if then == CANDIDATES:
                cut = _cut_among(
                    keys, settings, softmax, cut, tl.load(pointer(totals, tl.int64) + number, totals != 0, 0)
                )
    scale = tl.where(mode == RAW, UNITS_PER_NAT, softmax.scale).to(tl.int32, bitcast=True).to(tl.int64)
    state = State(first, scale, cut, long(0), long(0), long(0), long(0), long(KEEP_ALL >> 32), long(0))
    _store_state(states, number, _begin(state, settings, vocab, then, long(0)))


@kernel
def shard_descend(
    call: Call, sums: Table, shift: tl.int64, vocab: tl.int64, search: tl.int64, then: tl.int64, states: tl.tensor
) -> None:
    number = tl.program_id(0).to(tl.int64)
    settings = read_settings(call.columns, *request_and_position(call, tl.program_id(0)))[0]
    old = load_state(states, number)
    low, wanted, level, kept, dropped_ties = old.low, old.wanted, old.level, old.kept, long(0)
    if old.floor < (KEEP_NONE >> 32):
        bins, last = tl.arange(0, MAX_BINS), sums.length.to(tl.int64) - 1
        amounts = read_integer(table_row(sums, number), bins, bins < last)
        binned = tl.sum(amounts)
        if (last << shift) == (1 << 32):  # the first digit
            by_top_p = top_p_budget(settings, read_integer(table_row(sums, number), last, last > 0) - wanted)
            wanted = tl.where(search == TOP_K, tl.minimum(settings.top_k, binned), by_top_p)
        digit = tl.sum((binned - tl.cumsum(amounts, 0) >= wanted).to(tl.int32))
        wanted -= tl.sum(tl.where(bins > digit, amounts, 0))
        low += digit.to(tl.int64) << shift
        if then != search:
            found = tl.where(low < 0, low + (long(1) << shift) - 1, low)  # a negative logit's unused bits are ones
            each = tl.where(search == TOP_P, weight(softmax_of(old), logit_of(found << 32)), 1)
            count = (wanted + each - 1) // each
            dropped_ties = tl.sum(tl.where(bins == digit, amounts, 0)) - count
            if (found > level) | ((found == level) & ((count < kept) | (kept == 0))):
                level, kept = found, count
    state = State(old.first, old.scale, old.cut, long(KEEP_NONE), old.floor, low, wanted, level, kept)
    if then != search:
        state = _begin(state, settings, vocab, then, dropped_ties)
    _store_state(states, number, state)


@kernel
def shard_pick(entries: tl.tensor, ranks: tl.int64, n: tl.int64, states: tl.int64, tokens: tl.tensor) -> None:
    number = tl.program_id(0).to(tl.int64)
    cut = tl.load(pointer(states, tl.int64) + number * STATE_FIELDS + CUT, states != 0, KEEP_ALL)
    best, winner = long(NO_KEY), long(NO_KEY)
    start = 0
    while start < ranks * n:  # later ranks have higher ids, so they win no tie
        scores, keys = _load_entries(entries, ranks, n, start)
        scores = tl.where(keys >= cut, scores, NO_KEY)
        if tl.max(scores) > best:
            best = tl.max(scores)
            winner = tl.max(tl.where(scores == best, keys & 0xFFFFFFFF, 0))
        start += MAX_CANDIDATES
    tl.store(tokens + number, id_of(winner))


@kernel
def shard_score(
    call: Call,
    scored: Table,
    states: tl.tensor,
    sums: tl.tensor,
    vocab: tl.int64,
    out: Addresses,
) -> None:
    number, n = tl.program_id(0).to(tl.int64), scored.length
    state = load_state(states, number)
    sums += number * (1 + n + (out.entropy != 0).to(tl.int64))
    moments = tl.load(sums + 1 + n, out.entropy != 0, 0)
    total = tl.maximum(tl.load(sums), 1)
    # Only tokens within their own rank's cut were sent, so every live key counts.
    sent = Distribution(softmax_of(state), tl.where(state.cut == KEEP_NONE, KEEP_NONE, KEEP_ALL), total, moments)
    start = number * 0
    while start < n:
        turns = start + tl.arange(0, MAX_BINS)
        ids = read_integer(table_row(scored, *request_and_position(call, tl.program_id(0))), turns, turns < n)
        keys = (tl.load(sums + 1 + turns, turns < n, 0) + LOWEST_LEVEL) << 32
        tl.store(
            pointer(out.scores, tl.float32) + number * n + turns, given_logprobs(sent, ids, keys, vocab), turns < n
        )
        start += MAX_BINS
    store_summary(out, number, Distribution(sent.softmax, state.cut, total, moments))
