"""What a backend is given for a whole step: each slot's request, as a row of named columns, and the histories.

csrc/stream/request.h is this file's twin for C++.
"""

import enum
from typing import NamedTuple

from torch import Tensor

from rowseed._requests import samplers
from rowseed._requests.samplers import SAMPLERS

MAX_STAGES = 24
MAX_END_TOKENS = samplers.MAX_END_TOKENS

# The columns that hold the values of each narrowing, by its stage.
NARROWING_VALUES = dict(sorted((it.stage, it.columns) for it in SAMPLERS.values() if it.kind is samplers.NARROWING))

# A row of the int64 table has these, then MAX_STAGES stages, MAX_END_TOKENS end tokens, and the ids of the bias.
INTEGER_COLUMNS = (
    *("seed", "top_k", "filter_order"),  # of the draw
    "needs",
    *("stage_count", "edit_count"),  # all stages, and the edits that they start with
    *("bias_count", "end_count", "min_tokens"),
    "penalty_last_n",  # 0 for no window, which tells the prompt from the output; -1 for a window over all
    *("dry_allowed_length", "dry_penalty_last_n", "breaker_words"),
    "no_repeat_ngram_size",
    *("cut_top_k", "cut_filter_order"),  # of the CUT stages
)
# A row of the float32 table has these, and then the values of the bias.
REAL_COLUMNS = (
    *("temperature", "top_p", "min_p"),  # of the draw
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("dry_multiplier", "dry_base"),
    *("cut_top_p", "cut_min_p"),
    *(name for names in NARROWING_VALUES.values() for name in names),
)
FIRST_STAGE = len(INTEGER_COLUMNS)
FIRST_END_TOKEN = FIRST_STAGE + MAX_STAGES
FIRST_BIAS_TOKEN = FIRST_END_TOKEN + MAX_END_TOKENS
FIRST_BIAS_VALUE = len(REAL_COLUMNS)

# A stage is a sampler that comes before the draw. Below CUT, it is a narrowing.
KEEP = 0  # the narrowing that keeps every live token
DYNAMIC_TEMPERATURE = SAMPLERS["temperature"].stage
CUT = 32  # plus a bit for each filter that it applies. With none, it only settles a greedy row.
CUT_TOP_K, CUT_TOP_P, CUT_MIN_P = (SAMPLERS[name].stage for name in ("top_k", "top_p", "min_p"))
PENALISE, DRY, BAN_NGRAMS = (SAMPLERS[name].stage for name in samplers.ON_HISTORY)  # the edits
TEMPERED = 128  # added to a stage that comes after the temperature. An edit there is a late one.


class Need(enum.IntEnum):
    """The bits of `needs`: the kinds of work that a request has, beyond the plain draw."""

    BIAS = 1  # a bias, or end tokens
    PENALTIES = 2
    REPEATS = 4  # DRY, or the ban on n-grams
    FILTERS = 8  # a stage that is no edit
    LATE_EDITS = 16  # an edit after such a stage
    HISTORY = 32


class Requests(NamedTuple):
    """It comes with a `Batch`, whose settings but the offset are replaced by the columns of the same names.

    Row (b, t) takes the slot that `Batch` calls its entry. Its output so far ends with the first t of `drafts[b]`.
    Anywhere in a history, a negative id is padding. An id of V or more has no logit, but keeps its place.

    Beside the causes in docs/stream.md, a row has no token if its slot needs more than `served`; or, by slot, if its
    offset as an unsigned number is past the table's width, or its prompt's length is negative.
    """

    integers: Tensor  # int64 [slots, FIRST_BIAS_TOKEN + n], contiguous
    reals: Tensor  # float32 [slots, FIRST_BIAS_VALUE + n], contiguous. A slot's bias has distinct ids, in rising order.
    breakers: Tensor  # int32 [slots, W], contiguous: DRY's, as a bitmask. Only the first `breaker_words` are set up.
    served: int  # bits of `Need`. They cover every slot, but for one that is assigned after a graph's capture.

    # Histories by row, of any integer dtype and strides. One with no columns is None.
    prompt_tokens: Tensor | None = None  # [B, any]
    output_tokens: Tensor | None = None  # [B, any]
    # Or by slot. Row b has `slot_tokens[slot, :offset[b]]`, of which up to `prompt_lengths[slot]` are its prompt.
    slot_tokens: Tensor | None = None  # [slots, longest]
    prompt_lengths: Tensor | None = None  # [slots]; only this one says whether the histories go by slot

    # For staged.py alone. Bit i is set if stage i of some slot may be of that kind.
    penalise_at: int = 0
    repeats_at: int = 0
    cut_at: int = 0
    narrow_at: int = 0
