"""Reads other programs' settings into one vocabulary. Each key is honoured, passed over, or refused by name."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rowseed._api.storing import load_json
from rowseed._core.settings import PENALTIES, SETTINGS
from rowseed._requests.samplers import SAMPLER_SETTINGS, STATEFUL

_FIELDS = {**SETTINGS, **{f"{name}_penalty": it for name, it in PENALTIES.items()}, **SAMPLER_SETTINGS}
HONOURED = {*_FIELDS, "logit_bias", "samplers", "dry_breakers"} - {"offset"}
_ALIASES = {
    "temperature": "temp",
    "typical_p": "typical typ_p",
    "top_n_sigma": "top_nsigma nsigma",
    "repetition_penalty": "repeat_penalty rep_pen",
    "frequency_penalty": "freq_pen",
    "presence_penalty": "presence_pen",
    "penalty_last_n": "repeat_last_n rep_pen_range",
    "encoder_repetition_penalty": "encoder_rep_pen",
    "dynatemp_exponent": "dynatemp_exp",
    "dry_breakers": "dry_sequence_breakers",
    "seed": "sampling_seed",
}
_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}
# Clients and servers keep settings inside these.
_WRAPPERS = [
    "options",
    "extra_body",
    "body",
    "sampling_params",
    "params",
    "parameters",
    "generation_config",
    "generation_settings",
    "default_generation_settings",
]

# What rowseed cannot honour, with the test of a value that leaves it off. Anything false is off too, but for a number.
_NOT_OFFERED = "is a sampler that rowseed does not have"
_NOT_A_DRAW = "chooses tokens in another way than by drawing one at a time"
_NOT_A_SETTING = "depends on the position or on other inputs: apply it to the logits, or through `allowed`"
_REFUSED: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(["mirostat", "mirostat_mode"], (STATEFUL, lambda value: value == 0)),
    "adaptive_target": (STATEFUL, lambda value: value < 0),
    **dict.fromkeys(["tfs_z", "tfs"], (_NOT_OFFERED, lambda value: value >= 1)),
    **dict.fromkeys(["top_a", "smoothing_factor", "skew"], (_NOT_OFFERED, lambda value: value == 0)),
    "rep_pen_slope": (_NOT_OFFERED, lambda value: value in (0, 1)),
    "min_keep": (_NOT_OFFERED, lambda value: value <= 1),
    **dict.fromkeys(["num_beams", "num_beam_groups", "best_of"], (_NOT_A_DRAW, lambda value: value <= 1)),
    **dict.fromkeys(
        ["use_beam_search", "penalty_alpha", "dola_layers", "constraints", "force_words_ids", "watermarking_config"],
        (_NOT_A_DRAW, lambda value: value == 0),
    ),
    **dict.fromkeys(["guidance_scale", "encoder_repetition_penalty"], (_NOT_A_SETTING, lambda value: value == 1)),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"], (_NOT_A_SETTING, lambda value: False)),
    **dict.fromkeys(
        [
            "encoder_no_repeat_ngram_size",
            "exponential_decay_length_penalty",
            "begin_suppress_tokens",
            "forced_decoder_ids",
            "bad_words",
            "allowed_token_ids",
            "logits_processors",
            "custom_logit_processor",
            "dynatemp",
        ],
        (_NOT_A_SETTING, lambda value: value == 0),
    ),
}
# Any other key of this shape is refused unless it is off, since it is some program's sampler.
_SOUNDS_LIKE_SAMPLING = re.compile(r"penal|(^|_)(pen|temp|temperature|samplers?|dry|xtc|dynatemp|banned)(_|$)|^top_")
# These sound so, but mean nothing to a draw without a key that is refused.
_HARMLESS = [
    "top_logprobs",
    "top_logprobs_num",
    "length_penalty",
    "diversity_penalty",
    "rep_pen_size",
    "min_temp",
    "max_temp",
    "penalize_nl",
    "penalize_newline",
]
_TYPO = 0.88  # of difflib's likeness: one wrong letter in a name of nine


def as_mapping(source: Any) -> dict[str, Any]:
    if isinstance(source, os.PathLike):
        source = load_json(Path(source).read_bytes(), str(source))
    elif isinstance(source, (str, bytes)):
        source = load_json(source, "the settings' text (for a file, pass a Path)")
    elif hasattr(source, "to_dict"):
        source = source.to_dict()
    if not isinstance(source, Mapping):
        raise ValueError(f"the settings must be a JSON object or a dict, got {type(source).__name__}")
    return dict(source)


def flattened(source: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that have a value, out of their wrappers, and in rowseed's spelling: `topP` and `top-p` are `top_p`."""
    keys: dict[str, Any] = {}
    for given, value in source.items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", str(given).strip()).lower()
        name = _NAMES.get(name, name)
        for key, own in (
            flattened(value).items() if name in _WRAPPERS and isinstance(value, Mapping) else [(name, value)]
        ):
            if own is not None and keys.setdefault(key, own) != own and key in HONOURED:
                raise ValueError(f"the settings give {key} twice, as {keys[key]!r} and as {own!r}")
    return keys


def honoured(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are keywords of `SamplingParams`. It raises for one that would change the tokens and is not."""
    for name, value in keys.items():
        is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
        if name in _REFUSED:
            reason, is_off = _REFUSED[name]
            if not is_off(value) if is_number else value:
                raise ValueError(f"cannot honour {name}={value!r}, which {reason}")
        elif name not in HONOURED and name not in _HARMLESS:
            if meant := difflib.get_close_matches(name, [*HONOURED, *_NAMES], 1, _TYPO):
                raise ValueError(f"there is no setting {name!r}: is it {meant[0]!r}?")
            if value and _SOUNDS_LIKE_SAMPLING.search(name):
                raise ValueError(f"cannot honour {name}={value!r}, which {_NOT_OFFERED}")
    found = {name: value for name, value in keys.items() if name in HONOURED}
    for name, value in found.items():
        if (
            name in _FIELDS
            and not _FIELDS[name].dtype.is_floating_point
            and isinstance(value, float)
            and value.is_integer()
        ):
            found[name] = int(value)  # JSON has one kind of number
    return found
