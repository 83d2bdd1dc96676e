"""Narrow: the filters that stay out of the fused draw, as "More filters" in docs/stream.md defines them.

Each keeps a band of the order, whose ends follow from integer sums. One program a row finds them after `scan`, and
leaves them for `write_kept`, or goes on with its step. Its passes read only the blocks with a live token,
which are few after an earlier filter.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rowseed._backends.reference import narrowing
from rowseed._core import requests

from .arguments import Call, Settings, kernel
from .candidates import Listed, first_token, list_prefix, load_listed, max_logit_of, no_shortlist
from .cut import is_greedy, weight_budget
from .order import INFINITY, KEEP_ALL, KEEP_NONE, LARGEST, key_of, logit_of, long
from .row import Row, open_row, read_settings
from .stream import (
    COIN_LANE,
    MAX_GAP,
    UNITS_PER_NAT,
    Softmax,
    depth,
    gap_of,
    log_total,
    mean_gap,
    moment,
    scale_of,
    weight,
    weight_at,
    whole_gap,
    words,
)
from .top import list_first
from .workspace import CUT, DROPPED, LISTED

KEEP = tl.constexpr(requests.KEEP)
TYPICAL, EPSILON, ETA, TOP_H, TOP_N_SIGMA, XTC, DYNAMIC_TEMPERATURE = map(tl.constexpr, requests.NARROWING_VALUES)
FIRST_TOKENS, SPAN, LEAN = map(tl.constexpr, (narrowing.FIRST_TOKENS, narrowing.SPAN, narrowing.LEAN))


class Survey(NamedTuple):
    """Of a prefix of the order."""

    count: tl.tensor  # type: ignore[assignment]
    weight: tl.tensor  # or the sum of the gaps
    moment: tl.tensor  # or that of their squares
    last: tl.tensor  # its key


@triton.jit(noinline=True)
def _survey(
    row: Row, softmax: Softmax, listed: Listed, cut: tl.tensor, of_gaps: tl.tensor, SIZES: tl.constexpr
) -> Survey:
    zeros = tl.full((SIZES.visit,), 0, tl.int64)
    count, firsts, seconds, last = zeros, zeros, zeros, zeros + KEEP_NONE
    start = 0
    while start < listed.turns:
        logits, keys = load_listed(row, listed, start, SIZES)
        inside = keys >= cut
        if of_gaps:
            first = tl.minimum(gap_of(softmax, logits), SPAN).to(tl.int64)
            second = first * first
        else:
            first, second = weight(softmax, logits), moment(softmax, logits)
        count += tl.sum(inside.to(tl.int32), 1)
        firsts += tl.sum(tl.where(inside, first, 0), 1)
        seconds += tl.sum(tl.where(inside, second, 0), 1)
        last = tl.minimum(last, tl.min(tl.where(inside, keys, KEEP_NONE), 1))
        start += SIZES.visit
    return Survey(tl.sum(count), tl.sum(firsts), tl.sum(seconds), tl.min(last))


@triton.jit(noinline=True)
def _within_gap(softmax: Softmax, most: tl.tensor) -> tl.tensor:
    """The cut that keeps the tokens of at most this gap, by bisection on their level."""
    low, high = long(KEEP_ALL >> 32), key_of(softmax.max_logit, tl.full((), 0, tl.int32)) >> 32
    while low < high:
        middle = (low + high) >> 1
        near = whole_gap(softmax, logit_of(middle << 32)) <= most
        low, high = tl.where(near, low, middle + 1), tl.where(near, middle, high)
    return tl.where(most < 0, KEEP_NONE, high << 32)


@triton.jit
def _surprisal_of(probability: tl.tensor) -> tl.tensor:
    return (depth(tl.maximum((probability * 4611686018427387904.0).to(tl.int64), 1)) >> 16) + LEAN


@triton.jit(noinline=True)
def _typical_distance(
    row: Row, softmax: Softmax, listed: Listed, mean: tl.tensor, budget: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """The least distance from the mean gap within which the tokens weigh `budget`: a radix select, as in select.py."""
    BITS: tl.constexpr = 6
    bins = tl.arange(0, 1 << BITS)
    low, shift = long(0), long(30 - BITS)
    while shift >= 0:
        tl.debug_barrier()
        tl.store(row.workspace.candidates + bins, 0)
        tl.debug_barrier()
        start = 0
        while start < listed.turns:
            gaps = gap_of(softmax, load_listed(row, listed, start, SIZES)[0])
            digits, weights = (tl.abs(gaps - mean) - low) >> shift, weight_at(gaps)
            inside = (digits >= 0) & (digits < (1 << BITS)) & (weights > 0)
            tl.atomic_add(row.workspace.candidates + digits, weights, inside, sem="relaxed")
            start += SIZES.visit
        tl.debug_barrier()
        amounts = tl.load(row.workspace.candidates + bins, volatile=True)
        passed = tl.cumsum(amounts, 0) < budget
        low += tl.sum(passed.to(tl.int64)) << shift
        budget -= tl.sum(tl.where(passed, amounts, 0))
        shift -= BITS
    return low


@triton.jit
def _top_h(row: Row, softmax: Softmax, share: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    room = row.workspace.candidates
    count = list_first(row, tl.full((), FIRST_TOKENS, tl.int32), room, SIZES)
    tl.debug_barrier()
    places = tl.arange(0, LISTED)
    keys = tl.load(room + places, places < count, KEEP_ALL - 1)
    weights = weight(softmax, logit_of(keys))
    costs = moment(softmax, logit_of(keys)) + ((weights >> 8) * log_total(tl.sum(weights)) >> 16)
    limit = tl.where(share >= 1, tl.sum(costs), (tl.sum(costs).to(tl.float32) * share).to(tl.int64))
    return tl.min(tl.where((places < count) & ((places == 0) | (tl.cumsum(costs, 0) <= limit)), keys, KEEP_NONE))


@triton.jit
def _top_n_sigma(
    row: Row, max_logit: tl.tensor, listed: Listed, live: Survey, n: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    span = tl.minimum(tl.maximum(max_logit - logit_of(live.last), 2.0**-100), LARGEST)
    ruler = Softmax(max_logit, tl.div_rn(tl.full((), SPAN, tl.float32), span))
    count, total, squares, _ = _survey(row, ruler, listed, long(KEEP_ALL), tl.full((), 1, tl.int1), SIZES)
    mean = total // count
    variance = (squares - mean * (2 * total - count * mean)) // count
    limit = tl.minimum(tl.minimum(n * n, 2.0**41) * variance.to(tl.float32), 2.0**40).to(tl.int64)
    root, bit = long(0), long(SPAN)
    while bit > 0:
        root = tl.where((root + bit) * (root + bit) <= limit, root + bit, root)
        bit >>= 1
    return tl.where(root == SPAN, KEEP_ALL, _within_gap(ruler, root))


@triton.jit
def _dynamic_temperature(settings: Settings, live: Survey, reach: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    entropy = log_total(live.weight) + mean_gap(live.weight, live.moment)
    most = (long(62 << 40) - depth(live.count)) >> 16
    bits = tl.maximum(depth(tl.maximum(entropy, 1)) - depth(tl.maximum(most, 1)), 0) >> 16
    share = weight_at(tl.minimum(bits.to(tl.float32) * exponent, MAX_GAP).to(tl.int32)).to(tl.float32) * 2.0**-40
    low = tl.minimum(tl.maximum(settings.temperature - reach, 0.0), 16777216.0)
    return low + (tl.minimum(settings.temperature + reach, 16777216.0) - low) * share


@triton.jit(noinline=True)
def band_of(
    row: Row,
    settings: Settings,
    max_logit: tl.tensor,
    kind: tl.tensor,
    value: tl.tensor,
    second: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A narrowing's cut, the cut of what it drops from the front, and a dynamic temperature or 0. A token is live."""
    softmax = Softmax(max_logit, tl.where(kind == DYNAMIC_TEMPERATURE, UNITS_PER_NAT, scale_of(settings.temperature)))
    coin = words(settings.seed, settings.offset, tl.full((), COIN_LANE, tl.uint32), tl.full((), 0, tl.uint32))[0]
    idle = (kind == KEEP) | ((kind == XTC) & (coin.to(tl.uint32).to(tl.int64) >= (value * 4294967296.0).to(tl.int64)))

    cut, dropped, temperature, no = long(KEEP_ALL), long(KEEP_NONE), tl.full((), 0, tl.float32), tl.full((), 0, tl.int1)
    if (kind != DYNAMIC_TEMPERATURE) & is_greedy(settings, softmax):
        cut = first_token(row, max_logit, SIZES)
    elif kind == TOP_H:
        cut = _top_h(row, softmax, value, SIZES)
    elif ~idle:
        listed = list_prefix(row, no_shortlist(), long(KEEP_ALL), SIZES)
        live = _survey(row, softmax, listed, long(KEEP_ALL), no, SIZES)
        mean = mean_gap(live.weight, live.moment)
        if kind == TYPICAL:
            distance = _typical_distance(row, softmax, listed, mean, weight_budget(value, live.weight), SIZES)
            cut, dropped = _within_gap(softmax, mean + distance), _within_gap(softmax, mean - distance - 1)
        elif kind == TOP_N_SIGMA:
            cut = _top_n_sigma(row, max_logit, listed, live, value, SIZES)
        elif kind == XTC:
            likely = _within_gap(softmax, _surprisal_of(second) - log_total(live.weight))
            dropped = _survey(row, softmax, listed, likely, no, SIZES).last + 1
        elif kind == DYNAMIC_TEMPERATURE:
            temperature = _dynamic_temperature(settings, live, value, second)
        else:
            by_entropy = tl.where(kind == ETA, (_surprisal_of(value) >> 1) + mean, 0)
            cut = _within_gap(softmax, tl.maximum(_surprisal_of(value) - log_total(live.weight), by_entropy))
    return cut, dropped, temperature


@kernel
def narrow(call: Call, stages: tl.tensor, temperatures: tl.tensor, ELEMENT: tl.constexpr, SIZES: tl.constexpr) -> None:
    row = open_row(call, tl.program_id(0), ELEMENT, SIZES)
    max_logit = max_logit_of(row, SIZES)
    settings, valid = read_settings(call.columns, row.request, row.position)
    stages += 3 * row.request
    kind, value, second = tl.load(stages).to(tl.int32), tl.load(stages + 1), tl.load(stages + 2)
    cut, dropped, temperature = long(KEEP_NONE), long(KEEP_NONE), tl.full((), 0, tl.float32)
    if valid & (kind >= 0) & (max_logit > -INFINITY):
        cut, dropped, temperature = band_of(row, settings, max_logit, kind, value, second, SIZES)
    tl.store(row.workspace.record + CUT, cut)
    tl.store(row.workspace.record + DROPPED, dropped)
    tl.store(temperatures + row.number, temperature)
