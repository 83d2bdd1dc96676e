"""The table of the settings that a call takes by row. csrc/stream/settings.h is its twin for C++.

The argument checks, the operators' arguments, and the columns of the torch and Triton backends follow from it.
"""

import math
from typing import Any, Literal, NamedTuple, get_args

import torch

from . import values
from .batch import MAX_VOCAB

FilterOrder = Literal["top_k_first", "min_p_first", "joint"]
FILTER_ORDERS: tuple[FilterOrder, ...] = get_args(FilterOrder)
TOP_K_FIRST, MIN_P_FIRST, JOINT = range(3)  # what a backend gets


class Setting(NamedTuple):
    dtype: torch.dtype  # as a backend reads it: int64 or float32
    default: Any  # as a user writes it
    check: values.Check  # of a Python value
    low: float = -math.inf  # a row whose value is outside [low, high], or NaN, has no token
    high: float = math.inf


def real_setting(default: float, low: float, high: float, in_words: str) -> Setting:
    return Setting(torch.float32, default, values.real(low, high, in_words), low, high)


def _top_k(name: str, value: Any) -> int:
    k = value if type(value) is int else values.integer(name, value)
    return k if 0 <= k <= MAX_VOCAB else 0  # a k that covers the vocabulary is off, like 0


def _filter_order(name: str, value: Any) -> int:
    return values.choice(name, value, FILTER_ORDERS)


# In the order of the public signatures. `offset` goes by row even where `index` makes tables of the others.
SETTINGS = {
    "seed": Setting(torch.int64, 0, values.word64),
    "offset": Setting(torch.int64, 0, values.word64),
    "temperature": real_setting(1.0, 0, math.inf, "at least 0"),
    "top_k": Setting(torch.int64, 0, _top_k),
    "top_p": real_setting(1.0, 0, math.inf, "at least 0"),
    "min_p": real_setting(0.0, 0, 1, "between 0 and 1"),
    "filter_order": Setting(torch.int64, "top_k_first", _filter_order, TOP_K_FIRST, JOINT),
}
DEFAULTS = {name: setting.check(name, setting.default) for name, setting in SETTINGS.items()}

PENALTIES = {
    "repetition": real_setting(1.0, 2.0**-126, values.FLOAT32_MAX, "above 0 and finite in float32"),
    "frequency": real_setting(0.0, -values.FLOAT32_MAX, values.FLOAT32_MAX, "finite in float32"),
    "presence": real_setting(0.0, -values.FLOAT32_MAX, values.FLOAT32_MAX, "finite in float32"),
}
