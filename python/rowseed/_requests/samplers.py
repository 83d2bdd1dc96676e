"""The table of samplers: each field of a request, and each sampler that reads some of them.

`SamplingParams`, its JSON, the slots' columns, the checks of `rowseed.filters`, the command line's flags and the
loaders all follow from this file. A field is off by default, so that stored settings keep their tokens.
"""

# ruff: noqa: RUF009 (these calls give a `dataclasses.field`)

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from rowseed._core import values
from rowseed._core.batch import MAX_ALLOWED_LENGTH, MAX_VOCAB
from rowseed._core.settings import FILTER_ORDERS, PENALTIES, SETTINGS, FilterOrder, Setting, real_setting
from rowseed._core.values import FLOAT32_MAX

MAX_END_TOKENS = 128
_LONGEST = (1 << 63) - 1

Given: TypeAlias = Any  # `T | Given` is kept as a T, but may be given in other forms


class Field(NamedTuple):
    kind: Any  # its type in JSON. A flag takes an int or a float.
    default: Any
    check: values.Check  # gives the plain value that is kept
    about: str  # for its docstring entry and its flag
    elsewhere: tuple[str, ...]  # its names in other programs
    setting: Setting | None = None  # of a real number, for a call that takes it by row


def _field(kind: Any, default: Any, check: values.Check, about: str, elsewhere: str = "", setting: Any = None) -> Any:
    field = Field(kind, default, check, about, tuple(elsewhere.split()), setting)
    return dataclasses.field(default=default, metadata={"field": field})


def _real(setting: Setting, about: str, elsewhere: str = "") -> Any:
    return _field(float, setting.default, setting.check, about, elsewhere, setting)


def _count(default: int | None, least: int, most: int, about: str, elsewhere: str = "") -> Any:
    return _field(int, default, values.bounded(least, most), about, elsewhere)


def _share(default: float) -> Setting:
    return real_setting(default, 0, 1, "between 0 and 1")


def _from(least: int, default: float) -> Setting:
    return real_setting(default, least, FLOAT32_MAX, f"at least {least} and finite")


_token_id = values.bounded(0, MAX_VOCAB - 1)
_bias_value = values.real(-math.inf, math.inf, "a number or an infinity")


def _token_ids(name: str, ids: Any) -> tuple[int, ...]:
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} must be a list of token ids, got {ids!r}")
    return tuple(sorted({_token_id(f"a token id in {name}", token) for token in ids}))


def _bias(name: str, bias: Any) -> tuple[tuple[int, float], ...]:
    try:
        pairs = [(token, value) for token, value in (bias.items() if isinstance(bias, Mapping) else bias)]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must map token ids to numbers, got {bias!r}") from None
    checked: dict[int, float] = {}
    for key, value in pairs:
        token = _token_id(f"a token id in {name}", id_of_key(key))
        if token in checked:
            raise ValueError(f"{name} gives token {token} twice")
        checked[token] = _bias_value(f"{name}[{token}]", value)
    return tuple(sorted(checked.items()))


def id_of_key(key: Any) -> Any:
    """The keys of a JSON object are text, even where they are token ids."""
    return int(key) if isinstance(key, str) and key.isdecimal() else key


def _filter_order(name: str, order: Any) -> FilterOrder:
    return FILTER_ORDERS[values.choice(name, order, FILTER_ORDERS)]


def checked_order(name: str, names: Any) -> tuple[str, ...]:
    if isinstance(names, (str, set, frozenset)) or not isinstance(names, Iterable):
        raise TypeError(f"{name} must be a list of names, got {names!r}")
    order: list[str] = []
    for given in names:
        if given in ("mirostat", "mirostat_v2", "adaptive_p"):
            raise ValueError(f"{name} names {given}, which {STATEFUL}")
        spelt = _SPELLINGS.get(given, given) if isinstance(given, str) else given
        if (sampler := [*SAMPLERS][values.choice(f"a name in {name}", spelt, (*SAMPLERS,))]) in order:
            raise ValueError(f"{name} names {sampler} twice")
        order.append(sampler)
    return tuple(order)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fields:
    """The fields of `SamplingParams`. The last text of a line has that field's names in other programs."""

    seed: int | Given = _count(
        None,
        -(1 << 63),
        (1 << 64) - 1,
        "64 bits that name the noise. Without one, a seed is drawn from the operating system, once",
        "sampling_seed sampler_seed random_seed",
    )
    temperature: float = _real(SETTINGS["temperature"], "divides the logits; 0 is greedy", "temp")
    top_k: int = _field(int, 0, values.integer, "keeps this many of the likeliest tokens; 0 or less keeps all")
    top_p: float = _real(SETTINGS["top_p"], "keeps the fewest tokens that reach this probability")
    min_p: float = _real(SETTINGS["min_p"], "keeps tokens with this share of the largest probability")
    filter_order: FilterOrder = _field(str, "top_k_first", _filter_order, "what top-p normalises over")
    repetition_penalty: float = _real(
        PENALTIES["repetition"], "divides a seen token's logit", "repeat_penalty penalty_repeat rep_pen"
    )
    frequency_penalty: float = _real(
        PENALTIES["frequency"], "what each use of a token costs it", "freq_pen penalty_freq"
    )
    presence_penalty: float = _real(
        PENALTIES["presence"], "what any use of a token costs it", "presence_pen penalty_present"
    )
    logit_bias: tuple[tuple[int, float], ...] | Given = _field(
        dict | list, (), _bias, "maps token ids to what is added to their logits. It is kept as pairs, sorted by id"
    )
    typical_p: float = _real(
        real_setting(1.0, 0, math.inf, "at least 0"),
        "keeps this probability of the most typical tokens",
        "typical typ_p",
    )
    epsilon_cutoff: float = _real(_share(0.0), "keeps tokens of at least this probability")
    eta_cutoff: float = _real(_share(0.0), "keeps tokens of at least this probability, or less at a high entropy")
    top_h: float = _real(_share(0.0), "keeps the first tokens that hold this share of the entropy")
    top_n_sigma: float = _real(
        real_setting(0.0, -math.inf, FLOAT32_MAX, "finite"),
        "keeps logits within this many deviations of the largest",
        "top_nsigma nsigma",
    )
    xtc_probability: float = _real(_share(0.0), "how often XTC drops all but the last of the likely tokens")
    xtc_threshold: float = _real(_share(0.1), "the probability that makes a token likely for XTC")
    dynatemp_range: float = _real(_from(0, 0.0), "how far the entropy moves the temperature each way")
    dynatemp_exponent: float = _real(_from(0, 1.0), "the power of the entropy's share in that move", "dynatemp_exp")
    dry_multiplier: float = _real(_from(0, 0.0), "what it costs a token to continue a repeat")
    dry_base: float = _real(_from(1, 1.75), "how that cost grows with each token of the repeat")
    dry_allowed_length: int = _count(2, 0, MAX_ALLOWED_LENGTH, "the shortest repeat that costs")
    dry_penalty_last_n: int = _count(-1, -1, _LONGEST, "how many tokens DRY looks back over; -1 for all")
    dry_breakers: tuple[int, ...] | Given = _field(
        list[int], (), _token_ids, "the token ids that end a repeat", "dry_sequence_breakers"
    )
    no_repeat_ngram_size: int = _count(0, 0, MAX_ALLOWED_LENGTH, "bans a token that would repeat an n-gram this long")
    penalty_last_n: int | None = _count(
        None,
        -1,
        _LONGEST,
        "all three penalties count this many last tokens, of prompt and output alike; -1 for all",
        "repeat_last_n rep_pen_range repetition_penalty_range repetition_range penalty_range",
    )
    samplers: tuple[str, ...] | Given | None = _field(
        list[str],
        None,
        checked_order,
        "their order, such as top_k, min_p, temperature; by default that of transformers",
    )
    min_tokens: int = _count(0, 0, _LONGEST, "the end tokens are dead until the output is this long", "min_new_tokens")
    end_tokens: tuple[int, ...] | Given = _field(list[int], (), _token_ids, "the ids that end a text, at most 128")


FIELDS: dict[str, Field] = {field.name: field.metadata["field"] for field in dataclasses.fields(Fields)}
FIELD_OF = {name: own for own, field in FIELDS.items() for name in (own, *field.elsewhere)}


class Kind(enum.Enum):
    EDIT = "changes logits by the history"
    CUT = "keeps a prefix of the order, and can be part of the draw"
    NARROWING = "works on the whole row before the draw"


class Sampler(NamedTuple):
    name: str  # in `samplers`
    kind: Kind
    stage: int  # its number in a slot's list of stages, as in csrc/stream/request.h. A cut's is a bit.
    is_on: Callable[[Any], Any]  # of a request. A filter's also takes fields that are tensors.
    switches: tuple[str, ...]  # the fields that turn it on
    options: tuple[str, ...] = ()  # the other fields that a narrowing reads

    @property
    def columns(self) -> tuple[str, ...]:
        """A narrowing's one or two values. The temperature is the draw's own column."""
        return tuple(name for name in self.switches + self.options if name != "temperature")


def _has_penalty(p: Fields) -> bool:
    return (p.repetition_penalty, p.frequency_penalty, p.presence_penalty) != (1, 0, 0) and p.penalty_last_n != 0


EDIT, CUT, NARROWING = Kind
# In the default order, which is transformers' for the samplers that it has. The temperature is a stage only where it is
# dynamic.
_TABLE = (
    Sampler("penalties", EDIT, 64, _has_penalty, ("repetition_penalty", "frequency_penalty", "presence_penalty")),
    Sampler("dry", EDIT, 65, lambda p: p.dry_multiplier > 0 and p.dry_penalty_last_n != 0, ("dry_multiplier",)),
    Sampler("no_repeat_ngram", EDIT, 66, lambda p: p.no_repeat_ngram_size > 0, ("no_repeat_ngram_size",)),
    Sampler(
        "temperature",
        NARROWING,
        7,
        lambda p: p.temperature != 1 or p.dynatemp_range > 0,
        ("temperature", "dynatemp_range"),
        ("dynatemp_exponent",),
    ),
    Sampler("top_n_sigma", NARROWING, 5, lambda p: p.top_n_sigma > 0, ("top_n_sigma",)),
    Sampler("top_h", NARROWING, 4, lambda p: p.top_h > 0, ("top_h",)),
    Sampler("top_k", CUT, 1, lambda p: p.top_k > 0, ("top_k",)),
    Sampler("top_p", CUT, 2, lambda p: p.top_p < 1, ("top_p",)),
    Sampler("min_p", CUT, 4, lambda p: p.min_p > 0, ("min_p",)),
    Sampler("typical", NARROWING, 1, lambda p: p.typical_p < 1, ("typical_p",)),
    Sampler("epsilon", NARROWING, 2, lambda p: p.epsilon_cutoff > 0, ("epsilon_cutoff",)),
    Sampler("eta", NARROWING, 3, lambda p: p.eta_cutoff > 0, ("eta_cutoff",)),
    Sampler("xtc", NARROWING, 6, lambda p: p.xtc_probability > 0, ("xtc_probability",), ("xtc_threshold",)),
)
SAMPLERS = {sampler.name: sampler for sampler in _TABLE}
SWITCHES = {sampler.name: sampler.switches for sampler in _TABLE}
ON_HISTORY = tuple(sampler.name for sampler in _TABLE if sampler.kind is EDIT)
STATEFUL = "carries state from step to step, so its token would not follow from the logits, seed and offset alone"
# In an order, a sampler may also go by its first field, under any of that field's names.
_SPELLINGS = {name: it.name for it in _TABLE for name in (it.switches[0], *FIELDS[it.switches[0]].elsewhere)}


def order_of(params: Fields) -> list[str]:
    """The samplers that are on. An edit that `samplers` does not list comes first."""
    listed = SAMPLERS if params.samplers is None else params.samplers
    order = [*(name for name in ON_HISTORY if name not in listed), *listed]
    return [name for name in order if SAMPLERS[name].is_on(params)]
