"""Fused sampling kernels in which a token is a pure function of one row's logits, settings, seed and offset."""

from . import filters as filters
from ._api.audit import audit_tokens
from ._api.filtering import count_kept, filter_logits, kept_mask, kept_tokens
from ._api.linear import linear_logprobs
from ._api.logprobs import logprobs, logprobs_with_entropy, sample_with_logprobs
from ._api.penalties import apply_penalties
from ._api.results import AuditResult, DraftResult, LogprobsResult, RolloutResult, SampleResult
from ._api.sampling import sample, verify_draft
from ._api.sampling_batch import SamplingBatch
from ._api.seeds import derive_seed
from ._api.storing import _new as _new
from ._api.warm_up import warm_up
from ._core.batch import NO_TOKEN
from ._requests.history import History
from ._requests.params import SamplingParams

__version__ = "0.2.0"

__all__ = [
    "NO_TOKEN",
    "AuditResult",
    "DraftResult",
    "History",
    "LogprobsResult",
    "RolloutResult",
    "SampleResult",
    "SamplingBatch",
    "SamplingParams",
    "apply_penalties",
    "audit_tokens",
    "count_kept",
    "derive_seed",
    "filter_logits",
    "kept_mask",
    "kept_tokens",
    "linear_logprobs",
    "logprobs",
    "logprobs_with_entropy",
    "sample",
    "sample_with_logprobs",
    "verify_draft",
    "warm_up",
]
