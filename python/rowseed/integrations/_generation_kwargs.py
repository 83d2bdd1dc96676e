"""The `generation_kwargs` of TRL and lm-eval: one dict for all rows, of rowseed's settings and transformers'."""

from typing import Any

from rowseed import SamplingParams
from rowseed._requests.samplers import FIELDS


def split_off_params(generation_kwargs: dict[str, Any]) -> tuple[SamplingParams, dict[str, Any]]:
    """The settings that are `SamplingParams`' fields, and the other keywords. The caller gives each row its seed."""
    keywords = {name: value for name, value in generation_kwargs.items() if value is not None}
    if "seed" in keywords:
        raise ValueError("each sample's seed is derived from the run's, so leave seed out of the generation settings")
    settings = {name: keywords.pop(name) for name in FIELDS if name in keywords}
    if not keywords.pop("do_sample", True):
        settings |= {"temperature": 0, "dynatemp_range": 0}
    return SamplingParams(seed=0, **settings), keywords
