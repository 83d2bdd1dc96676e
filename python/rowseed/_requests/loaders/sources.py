"""Each source's defaults, order and special values. The caller's overrides are put over what these return."""

from collections.abc import Mapping
from typing import Any

from rowseed._requests.json_values import checked
from rowseed._requests.samplers import SWITCHES, checked_order

from .keys import fields_of, keys_of
from .refused import EVERYWHERE, IN_LLAMA_CPP
from .texts import BREAKERS

_ORDER = "penalties", "dry", "top_n_sigma", "top_k", "typical", "top_p", "min_p", "xtc", "temperature"
_LLAMA_CPP = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "penalty_last_n": 64}
_OLLAMA = {**_LLAMA_CPP, "top_p": 0.9, "min_p": 0.0}
_DRY = {"dry_penalty_last_n": 64}
_OLLAMA_KEYS = {"options", "num_ctx", "num_predict", "num_keep", "num_gpu", "num_batch", "num_thread"}
_NOT_SENT_BY_SILLYTAVERN = "do_sample", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_length"
_LETTERS = dict(zip("edskypmxtfia", [*_ORDER, "tfs_z", "infill", "adaptive_p"], strict=True))
_SPELLINGS = {"nucleus": "top_p", "typ": "typical", "tfs": "tfs_z"}


def generation_config(source: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    keys = _without_empty_window(keys_of(source))
    fields = {"top_k": 50, **fields_of(keys, EVERYWHERE, overrides)}
    if not checked("do_sample", keys.get("do_sample", False), bool):
        fields["temperature"] = 0
    for name in "epsilon_cutoff", "eta_cutoff":
        if isinstance(fields.get(name), (int, float)) and not 0 < fields[name] < 1:
            del fields[name]
    return fields


def openai(source: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    keys = _without_empty_window(keys_of(source))
    if "options" in keys or "do_sample" in keys:
        advice = "from_llama_cpp" if "options" in keys else "from_generation_config"
        raise ValueError(f"this is not an OpenAI request, and its defaults differ: use {advice}")
    fields = fields_of(keys, EVERYWHERE, overrides)
    if fields.get("seed") == -1:  # as in vLLM
        del fields["seed"]
    return fields


def _without_empty_window(keys: dict[str, Any]) -> dict[str, Any]:
    """SillyTavern sends its range of 0 under several names. It turns the penalties off in llama.cpp alone."""
    ranges = "rep_pen_range", "repetition_penalty_range", "repetition_range", "penalty_range"
    if all(keys.get(name) != 0 for name in ranges):
        return keys
    return {name: value for name, value in keys.items() if value != 0 or name not in (*ranges, "repeat_last_n")}


def llama_cpp(source: Any, tokenizer: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    keys = keys_of(source)
    if "rep_pen" in keys:  # a SillyTavern preset, which has the settings of every kind of server
        keys = {name: value for name, value in keys.items() if name not in _NOT_SENT_BY_SILLYTAVERN}
    if not keys.keys() & {"dry_breakers", "dry_sequence_breakers"}:
        keys["dry_sequence_breakers"] = BREAKERS
    fields = fields_of(keys, IN_LLAMA_CPP, overrides, tokenizer)
    defaults = _OLLAMA if _OLLAMA_KEYS & keys.keys() else _LLAMA_CPP
    fields = {**defaults, **(_DRY if fields.get("dry_multiplier") else {}), **fields}
    if keys.get("do_sample") is False:
        fields["temperature"] = 0
    if fields.get("seed") in (-1, (1 << 32) - 1):  # these ask for a fresh one
        del fields["seed"]
    for name in "temperature", "top_p", "min_p", "typical_p", "xtc_probability", "dynatemp_range":
        if isinstance(fields.get(name), (int, float)) and fields[name] < 0:
            fields[name] = 0
    if isinstance(fields.get("dry_base"), (int, float)) and fields["dry_base"] < 1:  # it stands for the default
        del fields["dry_base"]
    if "samplers" in overrides:
        return fields
    fields["samplers"] = _order(fields.get("samplers", _ORDER))
    off = {switch for name in _ORDER if name not in fields["samplers"] for switch in SWITCHES[name]}
    return {name: value for name, value in fields.items() if name not in off}


def _order(samplers: Any) -> tuple[str, ...]:
    """From a list of names, one text of names with semicolons, or one of letters."""
    if isinstance(samplers, str):
        by_letter = samplers not in ("temp", "typ", "tfs") and set(samplers) <= set(_LETTERS)
        samplers = [_LETTERS[letter] for letter in samplers] if by_letter else samplers.split(";")
    names = [name.strip().replace("-", "_") for name in checked("samplers", samplers, list[str])]
    names = [_SPELLINGS.get(name, name) for name in names]
    # A list that has tail-free sampling is older than the penalties' place in the list. They always ran, and first.
    first = ["penalties"] if "tfs_z" in names and "penalties" not in names else []
    # Those two do nothing, since a key that turns one on is refused. SillyTavern lists typical under two names.
    idle = "tfs_z", "adaptive_p", *(["typical_p"] if "typ_p" in names else [])
    return checked_order("samplers", (name for name in [*first, *names] if name not in idle))
