"""The methods of `Backend`. What `offers` does not name stays the `torch` backend's."""

import math

import torch

from rowseed._backends.reference import operations as reference
from rowseed._backends.reference.rows import Distribution
from rowseed._core.batch import NO_TOKEN, Batch, Outputs
from rowseed._core.bitmasks import pack_bits

from .rows import Rows

gradient, apply_penalties = reference.gradient, reference.apply_penalties
narrow, penalise_repeats = reference.narrow, reference.penalise_repeats
_OPERATIONS = "tokens", "counts", "mask", "filtered", "positions"


def offers(operation: str) -> bool:
    return operation in _OPERATIONS


def run(batch: Batch, outputs: Outputs) -> None:
    rows = Rows(batch)
    if outputs.top_tokens is not None:
        results = _drawn(rows, batch.mode, outputs.top_tokens.shape[1])
    elif outputs.tokens is not None:
        results = Outputs(tokens=rows.token)
    elif outputs.counts is not None:
        results = Outputs(counts=rows.count)
    elif outputs.mask is not None:
        results = Outputs(mask=pack_bits(rows.kept))
    else:
        results = Outputs(filtered=torch.where(rows.kept, batch.logits, -math.inf))
    for output, result in zip(outputs, results, strict=True):
        if output is not None and result is not None:
            output[:] = result.reshape(output.shape)
    if batch.drafts is not None and outputs.tokens is not None and outputs.accepted is not None:
        reference.accept_drafts(batch.drafts.long(), outputs.tokens, outputs.accepted)


def _drawn(rows: Rows, mode: int, top_n: int) -> Outputs:
    distribution, drawn, best = Distribution(rows, mode), rows.token.clamp(min=0), rows.first_tokens(top_n)
    ranks = (rows.keys >= rows.keys.gather(-1, drawn)).sum(-1, keepdim=True)
    return Outputs(
        tokens=rows.token,
        logprobs=distribution.logprobs(drawn),
        ranks=torch.where(rows.has_token, ranks, NO_TOKEN),
        top_tokens=torch.where(distribution.counted.gather(-1, best), best, NO_TOKEN),
        top_logprobs=distribution.logprobs(best),
    )
