"""Seeded, exact sampling for Hugging Face transformers."""

from ._continuous import continuous_batching
from ._generate import generate
from ._invariant import batch_invariant
from ._pipeline import run_pipeline
from ._processor import RowseedLogitsProcessor
from ._rollout import rollout

__all__ = ["RowseedLogitsProcessor", "batch_invariant", "continuous_batching", "generate", "rollout", "run_pipeline"]
