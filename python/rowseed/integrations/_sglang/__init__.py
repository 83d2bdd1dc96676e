"""rowseed in SGLang: `plugin` installs the hooks, and `workers` sees that every scheduler has them.

In a scheduler, `requests` holds the settings and the tokens so far, `sampler` draws and verifies drafts, and `logprobs`
reports the scores.
"""

from typing import Any

from rowseed import SamplingParams
from rowseed.integrations import _serving

TESTED = "1.0.1"
FILTER_ORDER = "joint"  # that of SGLang's own sampler
_TOP_K_ALL = 1 << 30


def translated(params: Any, seed: int) -> SamplingParams:
    """SGLang has already spelled a greedy request as temperature 1 with top-k 1."""
    top_k = 0 if params.top_k == _TOP_K_ALL else params.top_k
    bias = {int(token): value for token, value in (params.logit_bias or {}).items()}
    settings, is_greedy = {"seed": seed, "top_k": top_k, "logit_bias": bias}, top_k == 1 and params.temperature == 1
    return _serving.translated(params, settings, params.custom_params, FILTER_ORDER, is_greedy=is_greedy)
