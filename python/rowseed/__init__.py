"""Fused sampling kernels in which a token is a pure function of one row's logits, settings, seed and offset."""

from ._batch import NO_TOKEN
from ._filtering import count_kept, filter_logits, kept_mask
from ._logprobs import logprobs, sample_with_logprobs
from ._params import SamplingParams
from ._penalties import apply_penalties
from ._results import DraftResult, SampleResult
from ._sampling import sample, verify_draft
from ._sampling_batch import SamplingBatch
from ._seeds import derive_seed

__version__ = "0.1.0"

__all__ = [
    "NO_TOKEN",
    "DraftResult",
    "SampleResult",
    "SamplingBatch",
    "SamplingParams",
    "apply_penalties",
    "count_kept",
    "derive_seed",
    "filter_logits",
    "kept_mask",
    "logprobs",
    "sample",
    "sample_with_logprobs",
    "verify_draft",
]
