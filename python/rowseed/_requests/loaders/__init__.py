"""Each source's defaults, order and special values. The results are keywords of `SamplingParams`."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rowseed._api.storing import load_json
from rowseed._requests.samplers import SWITCHES, checked_order

from .keys import as_mapping, flattened, honoured

LLAMA_CPP_ORDER = "penalties", "dry", "top_n_sigma", "top_k", "typical", "top_p", "min_p", "xtc", "temperature"
_LLAMA_CPP = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "penalty_last_n": 64}
_OLLAMA = {**_LLAMA_CPP, "top_p": 0.9, "min_p": 0.0}
_OLLAMA_KEYS = {"options", "num_ctx", "num_predict", "num_keep", "num_gpu", "num_batch", "num_thread"}
BREAKERS = "\n", ":", '"', "*"
_OTHER_ORDERS = "temperature_last", "sampler_order", "sampler_priority"
_FRESH_SEEDS = -1, (1 << 32) - 1
_LETTERS = dict(zip("edskypmxtfia", [*LLAMA_CPP_ORDER, "tfs_z", "infill", "adaptive_p"], strict=True))
_SPELLINGS = {"nucleus": "top_p", "typ": "typical", "temp": "temperature", "tfs": "tfs_z"}


def generation_config(source: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    keys = _keys(as_mapping(source), overrides)
    loaded = {"top_k": 50, **honoured(keys)}
    if not isinstance(keys.get("do_sample", False), bool):
        raise ValueError(f"do_sample must be true or false, got {keys['do_sample']!r}")
    if not keys.get("do_sample"):
        loaded["temperature"] = 0
    for name in "epsilon_cutoff", "eta_cutoff":
        if _is_number(loaded.get(name)) and not 0 < loaded[name] < 1:
            del loaded[name]
    loaded["logit_bias"] = _summed([*_pairs(keys, "logit_bias"), *_transformers_bias(keys)])
    return loaded


def _transformers_bias(keys: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Servers that are built on transformers take these keys in a request too."""
    biased: list[Any] = [("suppress_tokens", [token], -math.inf) for token in _listed(keys, "suppress_tokens")]
    ends = ends if isinstance(ends := keys.get("eos_token_id"), list) else [ends]
    words = [ids for ids in _listed(keys, "bad_words_ids") if ids not in ([end] for end in ends)]  # as in transformers
    biased += [("bad_words_ids", ids, -math.inf) for ids in words]
    biased += [("sequence_bias", *pair) for pair in _pairs(keys, "sequence_bias")]
    for name, ids, _ in biased:
        if not isinstance(ids, (list, tuple)) or len(ids) != 1:
            raise ValueError(f"cannot honour {ids!r} in {name}: a bias is for one token, whatever comes before it")
    return [(ids[0], value) for _, ids, value in biased]


def openai(source: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    body = as_mapping(source)
    if "options" in body or "do_sample" in flattened(body):
        advice = "from_llama_cpp" if "options" in body else "from_generation_config"
        raise ValueError(f"this is not an OpenAI request, and its defaults differ: use {advice}")
    loaded = honoured(keys := _keys(body, overrides))
    if loaded.get("seed") == -1:  # as in vLLM
        del loaded["seed"]
    loaded["logit_bias"] = _summed([*_pairs(keys, "logit_bias"), *_transformers_bias(keys)])
    return loaded


def llama_cpp(source: Any, tokenizer: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    body = as_mapping(source)
    keys = _keys(body, overrides)
    if "samplers" in body:  # a SillyTavern preset has an order for each kind of server
        keys = {name: value for name, value in keys.items() if name not in _OTHER_ORDERS}
    if isinstance(keys.get("dry_breakers"), str):  # and its breakers as JSON text
        keys["dry_breakers"] = load_json(keys["dry_breakers"] or "[]", "dry_sequence_breakers")
    if keys.get("do_sample") is False:
        keys["temperature"] = 0
    loaded: dict[str, Any] = {**(_OLLAMA if _OLLAMA_KEYS & body.keys() else _LLAMA_CPP), **honoured(keys)}
    if keys.get("ignore_eos"):
        raise ValueError(
            "cannot honour ignore_eos, which bans the model's end tokens: give those a logit_bias of false"
        )
    if loaded.get("seed") in _FRESH_SEEDS:
        del loaded["seed"]
    for name in "temperature", "top_p", "min_p", "typical_p", "xtc_probability", "dynatemp_range":
        if _is_number(loaded.get(name)):
            loaded[name] = max(loaded[name], 0)
    if _is_number(loaded.get("dry_base")) and loaded["dry_base"] < 1:  # the server takes that for "the default"
        del loaded["dry_base"]

    loaded["samplers"] = _order(loaded.get("samplers", LLAMA_CPP_ORDER))
    if "samplers" not in overrides:  # there, a sampler that is not listed is off
        for name in {*LLAMA_CPP_ORDER} - {*loaded["samplers"]}:
            loaded = {key: value for key, value in loaded.items() if key not in SWITCHES[name]}
    breakers = _listed(loaded, "dry_breakers") if "dry_breakers" in loaded else BREAKERS
    uses_dry = {**loaded, **overrides}.get("dry_multiplier") and "dry_breakers" not in overrides
    loaded["dry_breakers"] = breaker_ids(breakers, tokenizer) if uses_dry else ()
    pairs = [*_pairs(keys, "logit_bias"), *_transformers_bias(keys)]
    loaded["logit_bias"] = _summed(
        (token, -math.inf if value is False else value) for key, value in pairs for token in _ids_of(key, tokenizer)
    )
    return loaded


def breaker_ids(breakers: Iterable[Any], tokenizer: Any) -> list[int]:
    """As in llama.cpp, a text stands for every token that holds it. A longer text could also span several tokens."""
    texts = [text for text in breakers if isinstance(text, str) and text]
    ids = [token for token in breakers if not isinstance(token, str)]
    if not texts:
        return ids
    if tokenizer is None:
        raise ValueError(
            f"dry_sequence_breakers are texts, {texts}: pass the model's tokenizer=, or ids as dry_breakers="
        )
    for text in texts:
        if len(text.encode(errors="replace")) > 1 and text not in tokenizer.get_added_vocab():
            raise ValueError(
                f"cannot honour {text!r} in dry_sequence_breakers: give an ASCII character or a special token"
            )
    # Decoded after another token, a piece keeps the leading space that some tokenizers drop at a text's start.
    lead = tokenizer.encode("a", add_special_tokens=False)[-1]
    pieces = tokenizer.batch_decode(
        [[lead, token] for token in range(len(tokenizer))], clean_up_tokenization_spaces=False
    )
    skipped = len(tokenizer.decode([lead]))
    return ids + [token for token, piece in enumerate(pieces) if any(text in piece[skipped:] for text in texts)]


def _keys(source: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flattened(source).items() if name not in overrides}


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _listed(keys: Mapping[str, Any], name: str) -> list[Any]:
    if not isinstance(value := keys.get(name, []), (list, tuple)):
        raise ValueError(f"{name} must be a list, got {value!r}")
    return list(value)


def _pairs(keys: Mapping[str, Any], name: str) -> list[Any]:
    """From a mapping, from pairs, or from the objects that llama.cpp's server reports."""
    given = list(keys[name].items()) if isinstance(keys.get(name), Mapping) else _listed(keys, name)
    pairs = [(it.get("token"), it.get("bias")) if isinstance(it, Mapping) else it for it in given]
    if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"{name} must pair tokens with numbers, got {keys[name]!r}")
    return pairs


def _ids_of(token: Any, tokenizer: Any) -> list[Any]:
    if not isinstance(token, str) or re.fullmatch("[0-9]+", token):
        return [token]
    if tokenizer is None:
        raise ValueError(f"logit_bias names the text {token!r}: pass the model's tokenizer=")
    return list(tokenizer.encode(token, add_special_tokens=False))


def _summed(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, float]:
    """Both libraries add up the biases of a token that is named twice."""
    bias: dict[Any, float] = {}
    for key, value in pairs:
        token = int(key) if isinstance(key, str) and re.fullmatch("[0-9]+", key) else key
        if not _is_number(value) or type(token) is not int:
            raise ValueError(f"a logit_bias must be a token id and a number, got {key!r} and {value!r}")
        bias[token] = bias.get(token, 0) + value
    return bias


def _order(samplers: Any) -> tuple[str, ...]:
    """From a list of names, one text of names with semicolons, or one of letters. Tail-free sampling is off by now."""
    if isinstance(samplers, str):
        by_letter = samplers not in ("temp", "typ", "tfs") and set(samplers) <= set(_LETTERS)
        samplers = [_LETTERS[letter] for letter in samplers] if by_letter else samplers.split(";")
    names = [str(name).strip().replace("-", "_") for name in _listed({"samplers": samplers}, "samplers")]
    names = [_SPELLINGS.get(name, name) for name in names]
    # A list that has it is older than the penalties' place in the list. They always ran, and first.
    first = ["penalties"] if "tfs_z" in names and "penalties" not in names else []
    return checked_order(name for name in [*first, *names] if name != "tfs_z")
