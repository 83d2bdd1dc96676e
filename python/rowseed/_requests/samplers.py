"""The samplers of a request beyond the fused ones: the table of their settings, their names, and their order."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from rowseed._core import values
from rowseed._core.batch import MAX_ALLOWED_LENGTH, MAX_VOCAB
from rowseed._core.requests import MAX_END_TOKENS
from rowseed._core.settings import Setting, real_setting
from rowseed._core.values import FLOAT32_MAX

_LONGEST_WINDOW = (1 << 63) - 1


def _share(default: float, flag: str) -> Setting:
    return real_setting(default, 0, 1, "between 0 and 1", flag)


def _from(least: int, default: float, flag: str) -> Setting:
    return real_setting(default, least, FLOAT32_MAX, f"at least {least} and finite", flag)


def _count(default: int | None, least: int, most: int, flag: str) -> Setting:
    return Setting(torch.int64, default, values.bounded(least, most), flag=flag)


SAMPLER_SETTINGS = {
    "typical_p": real_setting(1.0, 0, math.inf, "at least 0", "keep this probability of the most typical tokens"),
    "epsilon_cutoff": _share(0.0, "keep tokens of at least this probability"),
    "eta_cutoff": _share(0.0, "the same, but lower where the entropy is high"),
    "top_h": _share(0.0, "keep the first tokens that hold this share of the entropy"),
    "top_n_sigma": real_setting(0.0, -math.inf, FLOAT32_MAX, "finite", "keep logits this many deviations from the top"),
    "xtc_probability": _share(0.0, "how often to drop all but the last of the likely tokens"),
    "xtc_threshold": _share(0.1, "the probability that makes a token likely (default: 0.1)"),
    "dynatemp_range": _from(0, 0.0, "how far the entropy moves the temperature each way"),
    "dynatemp_exponent": _from(0, 1.0, "the power of the entropy's share in that (default: 1)"),
    "dry_multiplier": _from(0, 0.0, "what it costs a token to continue a repeat"),
    "dry_base": _from(1, 1.75, "how that grows with each token of the repeat (default: 1.75)"),
    "dry_allowed_length": _count(2, 0, MAX_ALLOWED_LENGTH, "the shortest repeat that costs (default: 2)"),
    "dry_penalty_last_n": _count(-1, -1, _LONGEST_WINDOW, "how far back DRY looks (default: -1, all the way)"),
    "no_repeat_ngram_size": _count(0, 0, MAX_ALLOWED_LENGTH, "ban a token that would repeat an n-gram of this size"),
    "penalty_last_n": _count(None, -1, _LONGEST_WINDOW, "the penalties count this many tokens, the prompt's too"),
    "min_tokens": _count(0, 0, _LONGEST_WINDOW, ""),
}

# The default order, with the settings that turn each sampler on. transformers' own are in transformers' order.
SWITCHES = {
    "penalties": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    "dry": ("dry_multiplier",),
    "no_repeat_ngram": ("no_repeat_ngram_size",),
    "temperature": ("temperature", "dynatemp_range"),
    "top_n_sigma": ("top_n_sigma",),
    "top_h": ("top_h",),
    "top_k": ("top_k",),
    "top_p": ("top_p",),
    "min_p": ("min_p",),
    "typical": ("typical_p",),
    "epsilon": ("epsilon_cutoff",),
    "eta": ("eta_cutoff",),
    "xtc": ("xtc_probability",),
}
ON_HISTORY = "penalties", "dry", "no_repeat_ngram"  # these change logits, and the others only drop tokens
STATEFUL = "carries state from step to step, so its token would not follow from the logits, seed and offset alone"
_ALIASES = {switches[0]: name for name, switches in SWITCHES.items()} | {"typ_p": "typical"}
_STATEFUL_NAMES = "mirostat", "mirostat_v2", "adaptive_p"


def is_on(sampler: str, params: Any) -> bool:
    match sampler, [getattr(params, name) for name in SWITCHES[sampler]]:
        case "penalties", given:
            return bool(given != [1, 0, 0] and params.penalty_last_n != 0)
        case "temperature", given:
            return given != [1, 0]
        case "top_p" | "typical", [value]:
            return bool(value < 1)
        case _, [value]:
            return bool(value > 0 and (sampler != "dry" or params.dry_penalty_last_n != 0))
    raise AssertionError(sampler)


def order_of(params: Any) -> list[str]:
    """The samplers that are on. One that works on the history and is not listed comes first."""
    listed = (
        SWITCHES
        if params.samplers is None
        else [*(n for n in ON_HISTORY if n not in params.samplers), *params.samplers]
    )
    return [name for name in listed if is_on(name, params)]


def checked_order(samplers: Any) -> tuple[str, ...]:
    if isinstance(samplers, (str, set, frozenset)) or not isinstance(samplers, Iterable):
        raise TypeError(f"samplers must be a list of names, got {samplers!r}")
    order: list[str] = []
    for given in samplers:
        if given in _STATEFUL_NAMES:
            raise ValueError(f"samplers names {given}, which {STATEFUL}")
        values.choice(
            "a name in samplers", name := _ALIASES.get(given, given) if isinstance(given, str) else given, (*SWITCHES,)
        )
        if name in order:
            raise ValueError(f"samplers names {name} twice")
        order.append(str.__str__(name))
    return tuple(order)


def check_nothing_is_left_out(params: Any) -> None:
    if params.filter_order != "top_k_first":
        raise ValueError("samplers gives the order of top_k, top_p and min_p, so leave filter_order out")
    for name in SWITCHES:
        if name not in (*params.samplers, *ON_HISTORY) and is_on(name, params):
            raise ValueError(f"{' or '.join(SWITCHES[name])} is set, but samplers does not name {name!r}")


def checked_breakers(breakers: Any) -> tuple[int, ...]:
    ids = list(breakers) if isinstance(breakers, Iterable) else [""]
    if any(isinstance(token, str) for token in ids):
        raise TypeError(f"dry_breakers must be token ids, got {breakers!r}: from_llama_cpp finds those of texts")
    check = values.bounded(0, MAX_VOCAB - 1)
    return tuple(sorted({check("a token id in dry_breakers", token) for token in ids}))


def checked_end_tokens(ids: Any) -> tuple[int, ...]:
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise TypeError(f"end_tokens must be a list of token ids, got {ids!r}")
    check = values.bounded(0, MAX_VOCAB - 1)
    distinct = sorted({check("a token id in end_tokens", token) for token in ids})
    if len(distinct) > MAX_END_TOKENS:
        raise ValueError(f"end_tokens must have at most {MAX_END_TOKENS} ids, got {len(distinct)}")
    return tuple(distinct)
