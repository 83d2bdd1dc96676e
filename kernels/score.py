"""Score: sums of weights, and the log-probabilities and entropy that follow from them.

Counts and weights are integers, so threads, tiles and ranks may add them up in any order. In the last launch each
tile adds its share to Z and to the drawn token's rank, and the program that ends a row's sum writes the row's results.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rowseed._core import batch

from .arguments import Addresses, Call, Job, Table, kernel, pointer, read_integer, table_row
from .candidates import Listed, load_listed
from .order import INFINITY, KEEP_NONE, LARGEST, NO_KEY, id_of, key_of, logit_of, nan, precedes
from .row import Row, load_places, load_stored, open_tile
from .stream import NATS_PER_UNIT, Softmax, log_total, logprob, mean_gap, moment, weight
from .workspace import AHEAD, ARRIVED, CUT, DRAWN, MAX_LOGIT, MOMENT, SCALE, TOTAL

RAW, SCALED, FILTERED, SUMMARY_FIELDS = map(
    tl.constexpr, (batch.RAW, batch.SCALED, batch.FILTERED, batch.SUMMARY_FIELDS)
)
SUMMARY_MAX_LOGIT, SUMMARY_SCALE, SUMMARY_TOTAL, SUMMARY_CUT_LOGIT, SUMMARY_CUT_ID, SUMMARY_MEAN_GAP = map(
    tl.constexpr, (batch.MAX_LOGIT, batch.SCALE, batch.TOTAL, batch.CUT_LOGIT, batch.CUT_ID, batch.MEAN_GAP)
)


class Sums(NamedTuple):
    """Of a set of tokens, as int64; or of one set for each lane."""

    count: tl.tensor  # type: ignore[assignment]
    weight: tl.tensor


class Distribution(NamedTuple):
    softmax: Softmax
    cut: tl.tensor
    total: tl.tensor
    moment: tl.tensor  # 0 unless the entropy is wanted


@triton.jit
def merge(a: Sums, b: Sums) -> Sums:
    return Sums(a.count + b.count, a.weight + b.weight)


@triton.jit
def sums_of(softmax: Softmax, logits: tl.tensor) -> Sums:
    """Of the live tokens along the last axis."""
    return Sums(tl.sum((logits > -INFINITY).to(tl.int32), -1).to(tl.int64), tl.sum(weight(softmax, logits), -1))


@triton.jit(noinline=True)
def measure(row: Row, softmax: Softmax, listed: Listed, cut: tl.tensor, SIZES: tl.constexpr) -> Sums:
    """Of the tokens that the cut keeps, which are all listed, by the row's one program."""
    sums = Sums(tl.full((SIZES.visit,), 0, tl.int64), tl.full((SIZES.visit,), 0, tl.int64))
    start = 0
    while start < listed.turns:
        logits, keys = load_listed(row, listed, start, SIZES)
        sums = merge(sums, sums_of(softmax, tl.where(keys >= cut, logits, -INFINITY)))
        start += SIZES.visit
    return Sums(tl.sum(sums.count), tl.sum(sums.weight))


@triton.jit
def _add_up(row: Row, blocks: tl.tensor, tiles: tl.tensor, job: Job) -> tuple[tl.tensor, Distribution]:
    """Adds this tile to the sums, if `draw` has not. Only the row's last program to arrive gets true, and all of Z."""
    record = row.workspace.record
    cut = tl.load(record + CUT)
    max_logit = tl.load(record + MAX_LOGIT).to(tl.int32).to(tl.float32, bitcast=True)
    scale = tl.load(record + SCALE).to(tl.int32).to(tl.float32, bitcast=True)
    softmax = Softmax(tl.maximum(max_logit, -LARGEST), scale)
    if job.out.entropy != 0:
        stored, places = load_stored(row, blocks)
        logits = tl.minimum(stored, LARGEST)
        if job.mode == FILTERED:
            logits = tl.where(key_of(logits + 0.0, places) >= cut, logits, -INFINITY)
        weights = tl.sum(tl.sum(weight(softmax, logits), 1))
        tl.atomic_add(record + TOTAL, weights, job.mode != FILTERED, sem="relaxed")
        tl.atomic_add(record + MOMENT, tl.sum(tl.sum(moment(softmax, logits), 1)), sem="relaxed")
    elif job.mode != FILTERED:
        stored, places = load_stored(row, blocks)
        logits = tl.minimum(stored, LARGEST)
        # A stored logit is above the maximum only if a step has edited it. repair.py takes its weight out again.
        weights = weight(softmax, tl.minimum(stored, softmax.max_logit))
        tl.atomic_add(record + TOTAL, tl.sum(tl.sum(weights, 1)), sem="relaxed")
        drawn = tl.load(record + DRAWN)
        if drawn != NO_KEY:
            ahead = tl.sum(tl.sum(precedes(logits, places, drawn).to(tl.int32), 1))
            tl.atomic_add(record + AHEAD, ahead.to(tl.int64), sem="relaxed")
    last = tl.atomic_add(record + ARRIVED, 1, sem="acq_rel") == tiles - 1
    total = tl.load(record + TOTAL, last, 1, volatile=True)
    moments = tl.load(record + MOMENT, last & (cut != KEEP_NONE), 0, volatile=True)
    return last, Distribution(softmax, cut, tl.where(cut == KEEP_NONE, 1, total), moments)


@triton.jit
def _logprobs(distribution: Distribution, keys: tl.tensor) -> tl.tensor:
    counted = keys >= distribution.cut
    values = logprob(distribution.softmax, tl.where(counted, logit_of(keys), -INFINITY), distribution.total)
    return tl.where(distribution.cut == KEEP_NONE, nan(), tl.where(counted, values, -INFINITY))


@triton.jit
def _score_drawn(row: Row, job: Job, distribution: Distribution, STEP: tl.constexpr) -> None:
    """`top_tokens` comes holding keys, in a row that has a token."""
    drawn = _logprobs(distribution, tl.load(row.workspace.record + DRAWN))
    tl.store(pointer(job.out.logprobs, tl.float32) + row.number, drawn)
    rank = tl.load(row.workspace.record + AHEAD, volatile=True) + 1
    tl.store(pointer(job.out.ranks, tl.int64) + row.number, tl.where(distribution.cut == KEEP_NONE, -1, rank))
    start, stop = row.number * job.top_n, (row.number + 1) * job.top_n
    while start < stop:
        turns = start + tl.arange(0, STEP)
        top_tokens = pointer(job.out.top_tokens, tl.int64) + turns
        keys = tl.load(top_tokens, turns < tl.where(distribution.cut == KEEP_NONE, 0, stop), NO_KEY)
        tl.debug_barrier()  # several threads may hold one key
        tl.store(top_tokens, tl.where(keys >= distribution.cut, id_of(keys), -1), turns < stop)
        tl.store(pointer(job.out.top_logprobs, tl.float32) + turns, _logprobs(distribution, keys), turns < stop)
        start += STEP


@triton.jit
def given_logprobs(distribution: Distribution, ids: tl.tensor, keys: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """A negative id is padding, and one past the row has NaN."""
    return tl.where(ids < 0, 0.0, tl.where(ids < vocab, _logprobs(distribution, keys), nan()))


@triton.jit
def store_summary(out: Addresses, number: tl.tensor, distribution: Distribution) -> None:
    """And the entropy, if it is wanted. `out` holds addresses."""
    summary = pointer(out.summary, tl.float32) + number * SUMMARY_FIELDS
    has_token, mean = distribution.cut != KEEP_NONE, mean_gap(distribution.total, distribution.moment)
    entropy = (log_total(distribution.total) + mean).to(tl.float32) * NATS_PER_UNIT
    tl.store(pointer(out.entropy, tl.float32) + number, tl.where(has_token, entropy, nan()), out.entropy != 0)
    tl.store(summary + SUMMARY_MEAN_GAP, mean.to(tl.float32))
    tl.store(summary + SUMMARY_MAX_LOGIT, tl.where(has_token, distribution.softmax.max_logit, 0.0))
    tl.store(summary + SUMMARY_SCALE, tl.where(has_token, distribution.softmax.scale, 0.0))
    tl.store(summary + SUMMARY_TOTAL, distribution.total.to(tl.float32))
    tl.store(summary + SUMMARY_CUT_LOGIT, logit_of(distribution.cut))
    tl.store(summary + SUMMARY_CUT_ID, tl.minimum(id_of(distribution.cut).to(tl.uint32), 1 << 22).to(tl.float32))


@triton.jit
def _score_given(row: Row, job: Job, distribution: Distribution, scored: Table, STEP: tl.constexpr) -> None:
    start, n = row.number * 0, scored.length
    while start < n:
        turns = start + tl.arange(0, STEP)
        ids = read_integer(table_row(scored, row.request, row.position), turns, turns < n)
        keys = load_places(row, tl.where(ids < row.stop, ids, 0).to(tl.int32))[1]
        values = given_logprobs(distribution, ids, keys, row.stop)
        tl.store(pointer(job.out.scores, tl.float32) + row.number * n + turns, values, turns < n)
        start += STEP
    store_summary(job.out, row.number, distribution)


@kernel
def score(call: Call, tiles: tl.int64, job: Job, scored: Table, ELEMENT: tl.constexpr, SIZES: tl.constexpr) -> None:
    row, _, blocks = open_tile(call, tiles, ELEMENT, SIZES)
    last, distribution = _add_up(row, blocks, tiles, job)
    if last:
        if job.out.logprobs != 0:
            _score_drawn(row, job, distribution, SIZES.tile)
        else:
            _score_given(row, job, distribution, scored, SIZES.tile)
