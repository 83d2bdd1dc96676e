"""The checked description of a call, and the tensors for its results: all that a backend is given."""

from typing import Literal, NamedTuple, TypeAlias, get_args

from torch import Tensor

NO_TOKEN = -1
"""The token of a row that has no live logit, a bad setting, or an index outside the tables."""

STREAM = 1
MAX_VOCAB = 1 << 22
BLOCK = 32
ANY_SLOT = (1 << 63) - 1  # the tables' length in a call with no index, or with no table

Mode = Literal["raw", "scaled", "filtered"]
MODES: tuple[Mode, ...] = get_args(Mode)
RAW, SCALED, FILTERED = range(3)  # what a backend gets

# A valid Python scalar, or an unchecked tensor on the logits' device: 0-d or 1-d, with any stride and fitting dtype.
Column: TypeAlias = Tensor | int | float


class Batch(NamedTuple):
    """B requests with T positions each. Row (b, t) draws at `offset[b] + t`.

    A row's other settings are entry `index[b]`, or entry b without an index. An entry outside [0, slots) has no token.
    Tensors have any strides, and ids any integer dtype.
    """

    logits: Tensor  # [B, T, V]
    settings: dict[str, Column]  # by the names of SETTINGS, in its order
    allowed: Tensor | None = None  # int32 [B, T, W], indexed by token id
    index: Tensor | None = None  # type: ignore[assignment]  # [B]; it hides tuple.index
    slots: int = ANY_SLOT
    first_id: int = 0  # the token id of column 0; only a vocabulary shard sets it
    mode: int = RAW  # of log-probabilities
    drafts: Tensor | None = None  # [B, T - 1], the ids to verify
    scored: Tensor | None = None  # [B, T, n], the ids to score


class Outputs(NamedTuple):
    """A backend fills every element of the tensors that are here. They come in the sets that blank lines part.

    Each is contiguous, except `tokens` when it is alone. R is B * T, and row (b, t) has the number b * T + t.
    """

    tokens: Tensor | None = None  # int64 [R]; alone, or with one of the next three sets

    accepted: Tensor | None = None  # int64 [B], of `drafts`. `tokens` is then [B, T].

    logprobs: Tensor | None = None  # float32 [R], of `tokens`
    ranks: Tensor | None = None  # int64 [R]
    top_tokens: Tensor | None = None  # int64 [R, top_n]
    top_logprobs: Tensor | None = None  # float32 [R, top_n]

    margins: Tensor | None = None  # float32 [R], by which `scored` lost to `tokens`
    is_kept: Tensor | None = None  # int8 [R], of `scored`

    counts: Tensor | None = None  # int64 [R], the kept set's size

    mask: Tensor | None = None  # int32 [R, W], the kept set

    filtered: Tensor | None = None  # [R, V] in the logits' dtype

    scores: Tensor | None = None  # float32 [B, T, n], the log-probabilities of `scored`
    summary: Tensor | None = None  # float32 [B, T, SUMMARY_FIELDS]
    entropy: Tensor | None = None  # float32 [B, T]; the two above can come without it


# What `logprobs` saves of a row for its backward pass. A token is in Z if its logit is above CUT_LOGIT, or equals it
# with an id up to CUT_ID. A row with no token has MAX_LOGIT 0, SCALE 0, TOTAL 1 and CUT_LOGIT +inf. MEAN_GAP is 0
# unless the entropy was computed.
SUMMARY_FIELDS = 6
MAX_LOGIT, SCALE, TOTAL, CUT_LOGIT, CUT_ID, MEAN_GAP = range(SUMMARY_FIELDS)

MAX_ALLOWED_LENGTH = 1024  # of DRY, and the size of an n-gram


class Penalties(NamedTuple):
    """Histories go by row; the bias and the settings go by entry, as in `Batch`."""

    logits: Tensor  # float32 [B, V], any strides, changed in place
    settings: dict[str, Column]  # by the names of PENALTIES, in its order
    source: Tensor | None  # [B, V], to widen into `logits` first
    prompt_tokens: Tensor  # integer [B, any]
    output_tokens: Tensor  # integer [B, any]
    bias_tokens: Tensor | None  # integer [slots, n]
    bias_values: Tensor | None  # [slots, n]
    index: Tensor | None  # type: ignore[assignment]
    slots: int
