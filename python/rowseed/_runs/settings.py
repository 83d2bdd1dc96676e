"""A prompt's settings: those that are given, over those of the model's generation config."""

from typing import Any

from rowseed import SamplingParams
from rowseed._requests.samplers import ON_HISTORY, SWITCHES

# Penalties change greedy draws too, so they are not among these.
_ASK_FOR_SAMPLING = {name for sampler, names in SWITCHES.items() if sampler not in ON_HISTORY for name in names}
_ON_THE_END = "min_length", "min_new_tokens", "stop_strings"


def params_for(stated: dict[str, Any], given: dict[str, Any], ends: list[int], prompt_length: int) -> SamplingParams:
    """As in vLLM, what the model does not state is off. It is greedy only if it says so, and no sampler is given."""
    least = given.get("min_tokens", stated.get("min_new_tokens", max(stated.get("min_length", 0) - prompt_length, 0)))
    given = given | ({"min_tokens": least, "end_tokens": ends} if least and ends else {"min_tokens": 0})
    config = {"top_k": 0, **{name: value for name, value in stated.items() if name not in _ON_THE_END}}
    config["do_sample"] = stated.get("do_sample") is not False or bool(given.keys() & _ASK_FOR_SAMPLING)
    try:
        return SamplingParams.from_generation_config(config, **given)
    except ValueError as error:
        raise ValueError(f"with the model's generation config, {error}. --no-model-defaults leaves it out") from None


def stops_of(stated: dict[str, Any]) -> list[str]:
    stops = stated.get("stop_strings", [])
    return [stops] if isinstance(stops, str) else list(stops)
