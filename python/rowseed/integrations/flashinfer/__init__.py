"""The functions of `flashinfer.sampling`, with their arguments, dtypes and results, on any of rowseed's backends."""

from ._draws import (
    get_seed_and_offset,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    softcap_sampling_from_logits,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from ._rows import log_probs, log_softmax, softmax, top_k_mask_logits, top_k_renorm_probs, top_p_renorm_probs
from ._speculative import chain_speculative_sampling

top_k_renorm_prob, top_p_renorm_prob = top_k_renorm_probs, top_p_renorm_probs  # FlashInfer has both spellings

__all__ = [
    "chain_speculative_sampling",
    "get_seed_and_offset",
    "log_probs",
    "log_softmax",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softcap_sampling_from_logits",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
