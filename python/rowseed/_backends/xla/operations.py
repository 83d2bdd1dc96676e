"""The methods of `Backend`. What `offers` does not name stays the `torch` backend's."""

from rowseed._backends.reference import operations as reference
from rowseed._core.batch import Batch, Outputs

from .rows import Rows

gradient, apply_penalties = reference.gradient, reference.apply_penalties
narrow, penalise_repeats = reference.narrow, reference.penalise_repeats
_OPERATIONS = "tokens", "counts", "mask", "filtered", "positions"


def offers(operation: str) -> bool:
    return operation in _OPERATIONS


def run(batch: Batch, outputs: Outputs) -> None:
    reference.run(batch, outputs, Rows)
