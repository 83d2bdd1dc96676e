"""Step: all that a request asks for between `scan` and its token, with one program a row.

The row's edits go into a table, through which every later read passes. Each filter then narrows a band of the order,
outside which reads find only dead tokens. The block maxima are repaired after both, so the filters and the draw are the
very code that serves a plain row. What a slot holds decides the work, so a graph serves any request.

It reads few logits, so it is compiled only once, to read bytes.
"""

import triton
import triton.language as tl

from rowseed._core import requests as layout

from .arguments import Call, Column, Job, Settings, find_entry, kernel, pointer
from .candidates import max_logit_of
from .cut import needs_whole_total
from .draw import Drawn, decide, leave_record, nothing_drawn
from .edits import NOTHING, open_sources
from .narrow import DYNAMIC_TEMPERATURE, band_of
from .order import INFINITY, KEEP_ALL, KEEP_NONE, NO_KEY, id_of, long
from .repair import Change, no_change, repair, repair_band
from .request import FIRST_BIAS_TOKEN, FIRST_STAGE, Slot, Tables, open_history, open_slot, read_request
from .row import Changes, Row, load_places, open_row, read_settings, with_band, with_changes, with_edits
from .score import FILTERED, RAW, SCALED, Sums
from .stream import Softmax, rough_weight, scale_of
from .top import write_top
from .totals import Bounds, any_total, bounds_after_edits, total_bounds

CUT, CUT_TOP_K, CUT_TOP_P, CUT_MIN_P, TEMPERED = map(
    tl.constexpr, (layout.CUT, layout.CUT_TOP_K, layout.CUT_TOP_P, layout.CUT_MIN_P, layout.TEMPERED)
)
EDITS = tl.constexpr(layout.Need.BIAS | layout.Need.PENALTIES | layout.Need.REPEATS)
HISTORY = tl.constexpr(layout.Need.HISTORY.value)
# The real columns that hold the first and the last value of each narrowing, from number 1 on.
VALUES = tl.constexpr(
    tuple(
        layout.REAL_COLUMNS.index(names[end]) for _, names in sorted(layout.NARROWING_VALUES.items()) for end in (0, -1)
    )
)
NARROWING_COUNT = tl.constexpr(len(layout.NARROWING_VALUES))


@triton.jit
def _open(call: Call, tables: Tables, SIZES: tl.constexpr) -> tuple[Row, Settings, tl.tensor]:
    """The row with nothing changed yet, the settings of its draw, and whether it may have a token."""
    row = open_row(call, tl.program_id(0), tl.uint8, SIZES)
    settings, valid = read_settings(call.columns, row.request, row.position)
    entry, exists = find_entry(call.columns, row.request)
    slot = open_slot(tables, entry, exists)
    request = read_request(slot)
    history, fits = open_history(tables, row.request, row.position, entry, exists, settings.offset - row.position)
    last_biased = tl.load(slot.integers + FIRST_BIAS_TOKEN + request.bias_count - 1, request.bias_count > 0, 0)
    valid &= fits & ((request.needs | tables.served) == tables.served) & (last_biased < row.stop)
    logits = Column(row.logits.to(tl.int64), (row.stride << 4) | row.kind)
    sources = open_sources(slot, logits, row.stop, history, valid & ((request.needs & HISTORY) != 0))
    changes = Changes(row.workspace.blocks, tl.full((), NOTHING, tl.int32), long(KEEP_ALL), long(KEEP_NONE), sources)
    return with_changes(row, row.workspace, changes), settings, valid


@triton.jit
def _values_of(slot: Slot, narrowing: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, last = narrowing * 0, narrowing * 0
    for i in tl.static_range(NARROWING_COUNT):
        first = tl.where(narrowing == i + 1, VALUES[2 * i], first)
        last = tl.where(narrowing == i + 1, VALUES[2 * i + 1], last)
    return tl.load(slot.reals + first), tl.load(slot.reals + last)


@triton.jit
def _settings_of(slot: Slot, stage: tl.tensor, draw: Settings, temperature: tl.tensor) -> Settings:
    """Those of a stage, or of the draw for a negative one. `temperature` is the request's, or its dynamic one."""
    request, is_draw = read_request(slot), stage < 0
    return Settings(
        seed=draw.seed,
        offset=draw.offset,
        temperature=tl.where(is_draw | (stage >= TEMPERED), temperature, 1.0),
        top_k=tl.where(is_draw, draw.top_k, tl.where((stage & CUT_TOP_K) != 0, request.cut_top_k, 0)),
        top_p=tl.where(is_draw, draw.top_p, tl.where((stage & CUT_TOP_P) != 0, request.cut_top_p, 1.0)),
        min_p=tl.where(is_draw, draw.min_p, tl.where((stage & CUT_MIN_P) != 0, request.cut_min_p, 0.0)),
        filter_order=tl.where(is_draw, draw.filter_order, request.cut_filter_order),
    )


@triton.jit
def _bounds_of(
    row: Row, draw: Settings, stored: Softmax, max_logit: tl.tensor, change: Change, job: Job, SIZES: tl.constexpr
) -> Bounds:
    """On top-p's Z. The scan's estimates serve only the draw, and only if no filter comes before it."""
    request, bounds = read_request(row.changes.sources.slot), any_total()
    if (request.edit_count == request.stage_count) & needs_whole_total(row, draw) & (max_logit > -INFINITY):
        factor = rough_weight(Softmax(max_logit, stored.scale), stored.max_logit)
        scanned = total_bounds(row, stored, job.totals, SIZES)
        bounds = bounds_after_edits(scanned, change.lost, change.gained, factor)
    return bounds  # type: ignore[no-any-return]


@triton.jit
def _filter_and_draw(
    whole: Row, draw: Settings, max_logit: tl.tensor, bounds: Bounds, job: Job, SIZES: tl.constexpr
) -> tuple[Drawn, Softmax]:
    """Also gives the softmax of the draw. That is the loop's last turn, so that it shares its code with the cuts."""
    slot = whole.changes.sources.slot
    request = read_request(slot)
    cut, dropped, temperature, drawn = long(KEEP_ALL), long(KEEP_NONE), draw.temperature, nothing_drawn()
    place = request.edit_count
    while (place <= request.stage_count) & (max_logit > -INFINITY):
        stage = tl.load(slot.integers + FIRST_STAGE + place, place < request.stage_count, -1).to(tl.int32)
        row, settings = with_band(whole, cut, dropped), _settings_of(slot, stage, draw, temperature)
        kind, is_draw = stage & (TEMPERED - 1), stage < 0
        own_cut, own_dropped = cut, long(KEEP_NONE)
        if kind < CUT:
            value, second = _values_of(slot, kind)
            own_cut, own_dropped, dynamic = band_of(row, settings, max_logit, kind, value, second, SIZES)
            temperature = tl.where(kind == DYNAMIC_TEMPERATURE, dynamic, temperature)
        else:
            filtered = job.mode == FILTERED
            if is_draw & filtered & (job.top_n > 0):
                write_top(row, job, SIZES)
            prefixes = tl.where(is_draw & filtered, 2, 0)
            drawn = decide(row, settings, max_logit, bounds, filtered | ~is_draw, is_draw, prefixes, SIZES)
            own_cut = drawn.cut
        if ~is_draw & ((own_cut > cut) | (own_dropped < dropped)):
            cut, dropped = tl.maximum(cut, own_cut), tl.minimum(dropped, own_dropped)
            repair_band(with_band(whole, cut, dropped), own_dropped, SIZES)
            max_logit = max_logit_of(whole, SIZES)
        place += 1
    return drawn, Softmax(max_logit, scale_of(temperature))


@kernel
def step(call: Call, job: Job, tables: Tables, SIZES: tl.constexpr) -> None:
    """Writes tokens, the keys of the top tokens, and the row's record for `score`."""
    stored, settings, valid = _open(call, tables, SIZES)
    stored_max = max_logit_of(stored, SIZES)
    valid &= stored_max > -INFINITY  # no edit brings a dead token to life
    has_edits = valid & ((read_request(stored.changes.sources.slot).needs & EDITS) != 0)
    if (job.mode == RAW) & (job.top_n > 0):
        write_top(stored, job, SIZES)

    as_stored, max_logit = Softmax(stored_max, scale_of(settings.temperature)), tl.where(valid, stored_max, -INFINITY)
    holds, cells, change = stored.changes.holds, stored.stop * 0, no_change()
    if has_edits:
        holds, cells, change = repair(stored, as_stored, long(NO_KEY), SIZES)
        max_logit = max_logit_of(stored, SIZES)
    row = with_edits(stored, holds, cells)
    if (job.mode == SCALED) & (job.top_n > 0):
        write_top(row, job, SIZES)

    bounds = _bounds_of(row, settings, as_stored, max_logit, change, job, SIZES)
    drawn, softmax = _filter_and_draw(row, settings, max_logit, bounds, job, SIZES)
    cut, winner, sums = drawn
    tl.store(pointer(job.out.tokens, tl.int64) + row.number * job.token_stride, id_of(winner))
    if job.out.logprobs != 0:
        if job.mode != FILTERED:
            softmax = Softmax(tl.where(job.mode == RAW, stored_max, max_logit), softmax.scale)
        if (job.mode == RAW) & (winner != NO_KEY):
            winner = load_places(stored, id_of(winner))[1]
        if (job.mode == SCALED) & (winner != NO_KEY) & has_edits:
            change = repair(stored, softmax, winner, SIZES).change
            sums = Sums(change.ahead, change.weight)
        leave_record(row, job, softmax, Drawn(tl.where(winner == NO_KEY, KEEP_NONE, cut), winner, sums))
