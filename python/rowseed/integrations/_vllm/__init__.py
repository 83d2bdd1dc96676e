"""rowseed in vLLM: `plugin` installs the hooks, and `sampler` runs in each worker; in older releases, `processor`."""

from typing import Any

from rowseed import SamplingParams
from rowseed.integrations import _serving

TESTED = "0.19.1 and 0.36.0"
FILTER_ORDER = "min_p_first"  # that of vLLM's own sampler


def translated(params: Any, seed: int | None, logit_bias: Any) -> SamplingParams:
    settings = {"seed": seed, "top_k": max(params.top_k, 0), "logit_bias": logit_bias}
    is_greedy = params.sampling_type.name == "GREEDY"
    return _serving.translated(params, settings, params.extra_args, FILTER_ORDER, is_greedy=is_greedy)


def end_token(params: Any) -> int:
    """What a request with no token to draw gets. Its `eos_token_id` is None with `ignore_eos`."""
    token: int = min(params.all_stop_token_ids, default=0) if params.eos_token_id is None else params.eos_token_id
    return token
