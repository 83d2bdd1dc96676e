"""Draw, the second launch: cut and race together, with one program a row, which works from the block maxima.

A filter whose cut is costly to find is left open, and the race's winner is checked against it. A winner that the open
filters keep has beaten all that they keep. If they refuse it, they refuse all after it, so the race runs again, with
the same noise, among the tokens before it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Call, Job, Settings, kernel, pointer
from .candidates import Shortlist, first_token, list_prefix, max_logit_of, no_shortlist
from .cut import JOINT, check, close_one, is_greedy, needs_whole_total, open_filters, with_exact_total
from .order import INFINITY, KEEP_ALL, KEEP_NONE, NO_KEY, id_of, long
from .race import race, race_candidates
from .row import Row, key_at, open_row, read_settings
from .score import FILTERED, RAW, Sums, measure
from .stream import UNITS_PER_NAT, Softmax, scale_of
from .totals import UNKNOWN, Bounds, any_total, total_bounds
from .workspace import AHEAD, ARRIVED, CUT, DRAWN, DROPPED, MAX_LOGIT, MOMENT, SCALE, TOTAL


class Drawn(NamedTuple):
    cut: tl.tensor
    winner: tl.tensor  # its key
    sums: Sums  # of the kept set; but with ranks, the count is that of the tokens before the winner


@triton.jit
def nothing_drawn() -> Drawn:
    return Drawn(long(KEEP_NONE), long(NO_KEY), Sums(long(0), long(0)))


@triton.jit
def _cut_and_race(
    row: Row,
    settings: Settings,
    softmax: Softmax,
    bounds: Bounds,
    wants_cut: tl.tensor,
    wants_token: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, Shortlist]:
    """The cut and the token's key, each if wanted. The row is not greedy.

    Each turn takes the next step that the row needs, so that each step's code is there once.
    """
    filters = open_filters(row, settings, softmax, bounds)
    top_k_first = (settings.top_k <= SIZES.candidates // 2) | (filters.top_p_open & (settings.filter_order != JOINT))
    runners, winner = long(KEEP_ALL), long(NO_KEY)
    tries = 0
    undecided, unsure = tries == 0, tries != 0
    while undecided:
        exact = wants_cut | (tries >= SIZES.tries)
        closes_top_p = filters.top_p_open & ~filters.top_k_open & exact
        if (unsure | closes_top_p) & (filters.low_total != filters.high_total):
            filters = with_exact_total(row, softmax, filters, SIZES)
        if closes_top_p | (filters.top_k_open & (exact | top_k_first)):
            filters = close_one(row, settings, softmax, filters, SIZES)
        else:
            if wants_token & ~unsure:
                runners = tl.maximum(runners, filters.cut)
                if filters.gathered > 0:
                    entry = race_candidates(row, settings, softmax, runners, filters.gathered, SIZES)
                else:
                    entry = race(row, settings, softmax, runners, 0, SIZES)
                winner = key_at(row, id_of(entry))
            undecided = filters.top_k_open | filters.top_p_open
            if undecided:
                kept, refused = check(row, settings, softmax, winner, filters, SIZES)
                undecided, unsure = ~kept, ~(kept | refused)
                runners, tries = tl.where(refused, winner + 1, runners), tries + refused.to(tl.int32)
    return filters.cut, winner, filters.shortlist


@triton.jit
def decide(
    row: Row,
    settings: Settings,
    max_logit: tl.tensor,
    bounds: Bounds,
    wants_cut: tl.tensor,
    wants_token: tl.tensor,
    prefixes: tl.tensor,
    SIZES: tl.constexpr,
) -> Drawn:
    """For a row with a live token. It measures that many `prefixes`: the kept set, and the tokens before the winner."""
    softmax = Softmax(max_logit, scale_of(settings.temperature))
    cut, winner, sums = nothing_drawn()
    shortlist = no_shortlist()
    if wants_cut | wants_token:
        if is_greedy(settings, softmax) | (settings.top_k == 1) | (settings.top_p * 1048576.0 < 2):
            winner = first_token(row, max_logit, SIZES)
            cut = winner
        else:
            cut, winner, shortlist = _cut_and_race(row, settings, softmax, bounds, wants_cut, wants_token, SIZES)
    # In the filtered mode these prefixes are short, so `score` needs no tiles.
    prefix = prefixes * 0
    while prefix < prefixes:
        end = tl.where(prefix == 0, cut, winner + 1)
        own = measure(row, softmax, list_prefix(row, shortlist, end, SIZES), end, SIZES)
        sums = Sums(own.count, tl.where(prefix == 0, own.weight, sums.weight))
        prefix += 1
    return Drawn(tl.where(wants_cut, cut, KEEP_ALL), winner, sums)


@triton.jit
def leave_record(row: Row, job: Job, softmax: Softmax, drawn: Drawn) -> None:
    record = row.workspace.record
    tl.store(record + CUT, drawn.cut)
    tl.store(record + DROPPED, KEEP_NONE)
    tl.store(record + MAX_LOGIT, softmax.max_logit.to(tl.int32, bitcast=True))
    tl.store(record + SCALE, tl.where(job.mode == RAW, UNITS_PER_NAT, softmax.scale).to(tl.int32, bitcast=True))
    tl.store(record + TOTAL, drawn.sums.weight)
    tl.store(record + MOMENT, 0)
    tl.store(record + DRAWN, drawn.winner)
    tl.store(record + AHEAD, drawn.sums.count)
    tl.store(record + ARRIVED, 0)


@kernel
def draw(call: Call, job: Job, ELEMENT: tl.constexpr, SIZES: tl.constexpr) -> None:
    """Writes tokens and counts, and the row's record."""
    row = open_row(call, tl.program_id(0), ELEMENT, SIZES)
    max_logit = max_logit_of(row, SIZES)
    settings, valid = read_settings(call.columns, row.request, row.position)
    wants_token, drawn = job.out.tokens != 0, nothing_drawn()
    softmax = Softmax(max_logit, scale_of(settings.temperature))
    if valid & (max_logit > -INFINITY):
        bounds = any_total()
        if (job.totals != UNKNOWN) & needs_whole_total(row, settings):
            bounds = total_bounds(row, softmax, job.totals, SIZES)
        prefixes = ((job.mode == FILTERED) | (job.out.counts != 0)).to(tl.int32) << (job.out.ranks != 0).to(tl.int32)
        drawn = decide(row, settings, max_logit, bounds, job.wants_cut != 0, wants_token, prefixes, SIZES)
    tl.store(pointer(job.out.tokens, tl.int64) + row.number * job.token_stride, id_of(drawn.winner), wants_token)
    tl.store(pointer(job.out.counts, tl.int64) + row.number, drawn.sums.count, job.out.counts != 0)
    leave_record(row, job, softmax, drawn)
