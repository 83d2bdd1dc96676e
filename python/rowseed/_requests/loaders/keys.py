"""Finds the keys in a file or a body, and turns those that rowseed honours into fields of `SamplingParams`."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rowseed._requests.json_values import checked, parsed
from rowseed._requests.samplers import FIELD_OF, FIELDS, id_of_key

from .refused import IN_LLAMA_CPP, Refused, refuse
from .texts import breaker_ids, ids_of

_FIELD_OF = FIELD_OF | {"general.sampling.sequence": "samplers"}
_BIASES = "suppress_tokens", "custom_token_bans", "bad_words_ids", "sequence_bias"
_CHANGE_THE_DRAW = {*_FIELD_OF, *IN_LLAMA_CPP, *_BIASES, "do_sample"}
_GGUF = "general.sampling."
# Clients and servers keep settings inside these, as objects or as JSON text.
_WRAPPERS = (
    *("options", "extra_body", "body", "sampling_params", "params", "parameters"),
    *("generation_config", "generation_kwargs", "generation_settings", "default_generation_settings"),
)
# rowseed's plugins take its settings from these. Their other keys are a custom processor's.
_PLUGIN_WRAPPERS = "vllm_xargs", "extra_args", "custom_params"
_GGUF_WRAPPERS = "metadata", "model_info"  # a request has its user's own tags in the first


def keys_of(source: Any) -> dict[str, Any]:
    """The keys that have a value, out of their wrappers, and in one spelling: `topP` and `top-p` are `top_p`."""
    if isinstance(source, os.PathLike):
        source = parsed(str(source), Path(source).read_bytes())
    elif isinstance(source, (str, bytes)):
        source = parsed("the settings' text (for a file, pass a Path)", source)
    elif hasattr(source, "to_dict"):
        source = source.to_dict()
    if not isinstance(source, Mapping):
        raise ValueError(f"the settings must be a JSON object or a dict, got {type(source).__name__}")
    keys: dict[str, Any] = {}
    for name, value in _flattened(source):
        if value is not None and name in _CHANGE_THE_DRAW:
            _put(keys, name, value)
        elif value is not None:
            keys[name] = value
    return keys


def snake_case(key: Any) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", str(key).strip()).lower()


def _flattened(source: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for given, value in source.items():
        name = snake_case(given)
        if name in _WRAPPERS + _PLUGIN_WRAPPERS and isinstance(value, str) and value:
            value = parsed(name, value)
        if name in ("sampling_params", "custom_params") and isinstance(value, list) and value:  # SGLang's batches
            if any(other != value[0] for other in value):
                raise ValueError(f"{name} lists the settings of {len(value)} requests: load them one at a time")
            value = value[0]
        if name in _PLUGIN_WRAPPERS and isinstance(value, Mapping):
            yield from ((key, own) for key, own in value.items() if key in FIELD_OF)
        elif name in _WRAPPERS and isinstance(value, Mapping):
            yield name, True
            yield from _flattened(value)
        elif name in _GGUF_WRAPPERS and isinstance(value, Mapping):
            yield from _flattened({key: own for key, own in value.items() if str(key).startswith(_GGUF)})
        elif name.startswith(_GGUF):  # gguf-dump prints an object for each key
            value = value.get("value") if isinstance(value, Mapping) else value
            yield name if name in _FIELD_OF else name.removeprefix(_GGUF), value
        else:
            yield name, value


def _put(found: dict[str, Any], name: str, value: Any) -> None:
    if found.setdefault(name, value) != value:
        raise ValueError(f"the settings give {name} twice, as {found[name]!r} and as {value!r}")


def fields_of(
    keys: Mapping[str, Any], refused: Mapping[str, Refused], overrides: Mapping[str, Any], tokenizer: Any = None
) -> dict[str, Any]:
    """What the keys mean in every source. The caller's `overrides` are among the result."""
    fields: dict[str, Any] = {}
    for key, value in keys.items():
        if (name := _FIELD_OF.get(key)) and name not in overrides:
            is_number = FIELDS[name].kind in (int, float) and isinstance(value, (str, float))
            _put(fields, name, checked(key, value, FIELDS[name].kind, strict=False) if is_number else value)
    fields |= overrides
    refuse(keys, fields, refused)
    if "logit_bias" not in overrides:
        fields["logit_bias"] = _bias(keys, tokenizer)
    if fields.get("min_tokens") and "end_tokens" not in fields:
        fields["end_tokens"] = _end_tokens(keys)
    if "dry_breakers" in fields and "dry_breakers" not in overrides:
        breakers = fields["dry_breakers"]
        if isinstance(breakers, str):  # as SillyTavern keeps them
            breakers = parsed("dry_sequence_breakers", breakers or "[]")
        breakers = checked("dry_sequence_breakers", breakers, list[int | str])
        fields["dry_breakers"] = breaker_ids(breakers, tokenizer) if fields.get("dry_multiplier") else ()
    return fields


def _ids(keys: Mapping[str, Any], name: str) -> list[int]:
    """From a list, one id, or a text of ids with commas."""
    given = keys.get(name, [])
    ids = re.findall(r"[^,\s]+", given) if isinstance(given, str) else [given] if isinstance(given, int) else given
    return checked(name, ids, list[int], strict=False)  # type: ignore[no-any-return]


def _end_tokens(keys: Mapping[str, Any]) -> list[int]:
    """A host fills in the model's own where there are none. So a list that lacks those would be taken as whole."""
    ends, stops = _ids(keys, "eos_token_id"), _ids(keys, "stop_token_ids")
    if stops and not ends:
        raise ValueError(
            "min_tokens holds back stop_token_ids and the model's end tokens: pass them all as end_tokens="
        )
    return ends + stops


def _pairs(keys: Mapping[str, Any], name: str, token: Any) -> list[tuple[Any, float]]:
    """From a mapping, from pairs, or from the objects that llama.cpp's server reports. There, false bans a token."""
    given = keys.get(name, [])
    listed = [(id_of_key(key), it) for key, it in given.items()] if isinstance(given, Mapping) else given
    pairs = [(it.get("token"), it.get("bias")) if isinstance(it, Mapping) else it for it in checked(name, listed, list)]
    pairs = [(key, -math.inf if it is False else it) for key, it in checked(name, pairs, list[tuple[token, Any]])]
    return checked(name, pairs, list[tuple[Any, float]])  # type: ignore[no-any-return]


def _bias(keys: Mapping[str, Any], tokenizer: Any) -> dict[int, float]:
    """Both transformers and llama.cpp add up the biases of a token that is named twice."""
    pairs = [(token, it) for key, it in _pairs(keys, "logit_bias", int | str) for token in ids_of(key, tokenizer)]
    pairs += [(token, -math.inf) for name in ("suppress_tokens", "custom_token_bans") for token in _ids(keys, name)]
    ends = [[token] for token in _ids(keys, "eos_token_id")]  # transformers never bans these as bad words
    words = checked("bad_words_ids", keys.get("bad_words_ids", []), list[list[int]])
    sequences = [("bad_words_ids", ids, -math.inf) for ids in words if ids not in ends]
    sequences += [("sequence_bias", *pair) for pair in _pairs(keys, "sequence_bias", list[int])]
    for name, ids, value in sequences:
        if len(ids) != 1:
            raise ValueError(f"cannot honour {ids} in {name}: a bias is for one token, whatever comes before it")
        pairs.append((ids[0], value))
    bias: dict[int, float] = {}
    for token, value in pairs:
        bias[token] = bias.get(token, 0) + value
    return bias
