"""A request's settings as vLLM and SGLang take them. Each is stated, since a server has defaults of its own."""

from typing import Any

from rowseed import SamplingParams
from rowseed._core.constants import GREEDY_BELOW

_OF_THE_ENGINES = "temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"
# The server has a filter order of its own, and `min_tokens` holds back the request's stop_token_ids.
_STATED_OTHERWISE = "seed", "top_k", "logit_bias", "filter_order", "min_tokens", "end_tokens"
_OFF = vars(SamplingParams())


def body_of(params: SamplingParams) -> dict[str, Any]:
    """It refuses what vLLM would change without a word."""
    seed = (params.seed + (1 << 63)) % (1 << 64) - (1 << 63)
    if seed == -1:
        raise ValueError(f"a server takes the seed {params.seed} for none: give another")
    if GREEDY_BELOW <= params.temperature < 0.01 or params.temperature == float("inf"):
        raise ValueError(f"a server takes a temperature of 0, or a finite one from 0.01, got {params.temperature}")
    if any(abs(value) > 100 for _, value in params.logit_bias):
        raise ValueError("a server cannot ban a token, or bias it past 100: pass --no-model-defaults")
    body = {name: getattr(params, name) for name in _OF_THE_ENGINES}
    body |= {"seed": seed, "top_k": params.top_k if params.top_k > 0 else -1, "n": 1, "watermarking": False}
    body["temperature"] = params.temperature if params.temperature >= GREEDY_BELOW else 0
    body["logit_bias"] = {str(token): value for token, value in params.logit_bias} or None
    extras = extras_of(params)
    return body | ({"vllm_xargs": extras, "custom_params": extras} if extras else {})


def extras_of(params: SamplingParams) -> dict[str, Any]:
    """The settings that only rowseed's plugin reads."""
    own = {name: it for name, it in vars(params).items() if name not in _OF_THE_ENGINES + _STATED_OTHERWISE}
    return {name: list(it) if isinstance(it, tuple) else it for name, it in own.items() if it != _OFF[name]}
