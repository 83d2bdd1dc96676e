"""The keys of other programs that change the draw in a way that no field of `SamplingParams` does."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from rowseed._requests.json_values import checked
from rowseed._requests.samplers import FIELDS, STATEFUL

_SAMPLER = "is a sampler that rowseed does not have"
_SEARCH = "chooses tokens in another way than by drawing one at a time"
_INPUT = "depends on the position or on other inputs: apply it to the logits, or through `allowed`"
_ENDS = "bans the model's end tokens: give those a logit_bias of -inf, or of false for llama.cpp"
_ORDER = "is an order of another program's samplers: give `samplers` in its place"
_DYNAMIC = "asks for a dynamic temperature: give `temperature` and `dynatemp_range` in its place"
_DRY_WINDOW = "is DRY's window: give `dry_penalty_last_n` in its place"
_WINDOW = "is the window of one penalty alone: give `penalty_last_n`, which is for all three"


class Refused(NamedTuple):
    reason: str
    off: tuple[float, float] = (0, 0)  # the range of numbers that turn it off. False and anything empty do too.
    unless: str = ""  # a field that takes its place, where both are given
    only_with: str = ""  # a field without which it does nothing


_ONE, _TO_ONE, _FROM_ONE = (1, 1), (-math.inf, 1), (1, math.inf)
_NEGATIVE, _NO_NUMBER = (-math.inf, -math.ulp(0)), (1, 0)

TRANSFORMERS = {
    "num_beams": Refused(_SEARCH, _TO_ONE),
    "num_beam_groups": Refused(_SEARCH, _TO_ONE),
    "penalty_alpha": Refused(_SEARCH),
    "dola_layers": Refused(_SEARCH),
    "constraints": Refused(_SEARCH),
    "force_words_ids": Refused(_SEARCH),
    "watermarking_config": Refused(_SEARCH),
    "token_healing": Refused(_SEARCH),
    "assistant_ensemble_weight": Refused(_SEARCH, _NO_NUMBER),
    "guidance_scale": Refused(_INPUT, _ONE),
    "encoder_repetition_penalty": Refused(_INPUT, _ONE),
    "encoder_no_repeat_ngram_size": Refused(_INPUT),
    "forced_bos_token_id": Refused(_INPUT, _NO_NUMBER),
    "forced_eos_token_id": Refused(_INPUT, _NO_NUMBER),
    "forced_decoder_ids": Refused(_INPUT),
    "begin_suppress_tokens": Refused(_INPUT),
    "exponential_decay_length_penalty": Refused(_INPUT),
    "min_length": Refused("counts the prompt too: give min_new_tokens in its place", _TO_ONE, unless="min_tokens"),
}
VLLM_AND_SGLANG = {
    "use_beam_search": Refused(_SEARCH),
    "beam_width": Refused(_SEARCH, _TO_ONE),
    "best_of": Refused(_SEARCH, _TO_ONE),
    "watermark": Refused(_SEARCH),
    "watermarking": Refused(_SEARCH),
    "trace_decode_token_ids": Refused(_SEARCH),
    "thinking_token_budget": Refused(_INPUT, _NEGATIVE),
    "bad_words": Refused(_INPUT),
    "allowed_token_ids": Refused(_INPUT),
    "logits_processors": Refused(_INPUT),
    "custom_logit_processor": Refused(_INPUT),
}
LLAMA_CPP = {
    "mirostat": Refused(STATEFUL),
    "adaptive_target": Refused(STATEFUL, _NEGATIVE),
    "tfs_z": Refused(_SAMPLER, _FROM_ONE),
    "min_keep": Refused(_SAMPLER, _TO_ONE),
}
# And the servers that it talks to: text-generation-webui, KoboldCpp, TabbyAPI and Aphrodite.
SILLYTAVERN = {
    "mirostat_mode": Refused(STATEFUL),
    "tfs": Refused(_SAMPLER, _FROM_ONE),
    "top_a": Refused(_SAMPLER),
    "smoothing_factor": Refused(_SAMPLER),
    "skew": Refused(_SAMPLER),
    "rep_pen_slope": Refused(_SAMPLER, (0, 1)),
    "rep_pen_decay": Refused(_SAMPLER),
    "repetition_decay": Refused(_SAMPLER),
    "encoder_rep_pen": Refused(_INPUT, _ONE),
    "banned_tokens": Refused(_INPUT),
    "global_banned_tokens": Refused(_INPUT),
    "banned_strings": Refused(_INPUT),
    "ban_eos_token": Refused(_ENDS),
    "temperature_last": Refused(_ORDER, unless="samplers"),
    "sampler_order": Refused(_ORDER, unless="samplers"),
    "sampler_priority": Refused(_ORDER, unless="samplers"),
    "samplers_priorities": Refused(_ORDER, unless="samplers"),
    "dynatemp": Refused(_DYNAMIC, unless="dynatemp_range"),
    "dynamic_temperature": Refused(_DYNAMIC, unless="dynatemp_range"),
    "dynatemp_max": Refused(_DYNAMIC, unless="dynatemp_range"),
    "cfg_scale": Refused(_INPUT, _ONE),
    "allowed_tokens": Refused(_INPUT),
    "dry_range": Refused(_DRY_WINDOW, (-1, 0), unless="dry_penalty_last_n", only_with="dry_multiplier"),
}
MLX_LM = {
    f"{penalty}_context_size": Refused(_WINDOW, unless="penalty_last_n", only_with=f"{penalty}_penalty")
    for penalty in ("repetition", "presence", "frequency")
}
EVERYWHERE = TRANSFORMERS | VLLM_AND_SGLANG | LLAMA_CPP | SILLYTAVERN | MLX_LM
# Elsewhere it only keeps a text from ending at the token that was drawn.
IN_LLAMA_CPP = EVERYWHERE | {"ignore_eos": Refused(_ENDS)}


def refuse(keys: Mapping[str, Any], fields: Mapping[str, Any], table: Mapping[str, Refused]) -> None:
    # TabbyAPI has no switch for it. A preset has one, beside limits that are idle.
    if not keys.keys() & {"dynatemp", "dynamic_temperature", "temp"} and "dynatemp_range" not in fields:
        low, high = (checked(name, keys.get(name, 1), float, strict=False) for name in ("min_temp", "max_temp"))
        if low < high:
            raise ValueError(f"cannot honour min_temp={low} with max_temp={high}, which {_DYNAMIC}")
    for name, value in keys.items():
        if name not in table or table[name].unless in fields:
            continue
        reason, (low, high), _, switch = table[name]
        if switch and fields.get(switch) in (None, FIELDS[switch].default):
            continue
        is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
        if not low <= value <= high if is_number else value:
            raise ValueError(f"cannot honour {name}={reprlib.repr(value)}, which {reason}")
