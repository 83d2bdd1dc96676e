"""A small call for each kernel that the known rows do not reach. Its results have to be those of the `torch` backend.

Each function here takes a backend and the logits on its device, and returns what the kernels wrote.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rowseed._core.batch import BLOCK, FILTERED, SUMMARY_FIELDS, Batch, Outputs, Penalties
from rowseed._core.settings import DEFAULTS, PENALTIES
from rowseed._requests.samplers import SAMPLERS

ROWS, VOCAB = 8, 2048  # a row is a multiple of 16 bytes, as a model's mostly is, so that no other kernel is compiled
_UNWRITTEN = -2


def logits(dtype: torch.dtype) -> Tensor:
    """[ROWS, 1, VOCAB] on the CPU, exact in any dtype. The low ids are the likely ones."""
    ids = torch.arange(ROWS * VOCAB).view(ROWS, 1, VOCAB)
    return ((ids * 37 % 101 - (ids % VOCAB).clamp(max=100)) / 8).to(dtype)


def _history(rows: Tensor) -> Tensor:
    """Likely ids, with repeats."""
    return (torch.arange(ROWS * 24, device=rows.device) % 7 * 3).view(ROWS, 24)


def _new(rows: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    return rows.new_full((ROWS, *shape), _UNWRITTEN, dtype=dtype)


def _penalties(backend: Any, rows: Tensor) -> list[Tensor]:
    out, history = _new(rows, torch.float32, VOCAB), _history(rows)
    settings: dict[str, Any] = dict(zip(PENALTIES, (1.3, 0.25, 0.5), strict=True))
    bias = history[:, :2], history[:, 2:4].float()
    backend.apply_penalties(Penalties(out, settings, rows[:, 0], history[:, :4], history[:, 6:], *bias, None, ROWS))
    return [out]


def _repeats(backend: Any, rows: Tensor) -> list[Tensor]:
    out, history = rows[:, 0].to(torch.float32, copy=True), _history(rows)
    values = out.new_tensor([[0.8, 1.75, 2, -1], [math.inf, 1, 1, -1]]).repeat(ROWS // 2, 1)
    backend.penalise_repeats(out, history, values, history.new_full((1, 1), 8, dtype=torch.int32), history[:, 0] * 0)
    return [out]


def _narrow(backend: Any, rows: Tensor) -> list[Tensor]:
    mask, temperatures = _new(rows, torch.int32, VOCAB // BLOCK), _new(rows, torch.float32)
    cutoffs = SAMPLERS["epsilon"].stage, SAMPLERS["eta"].stage
    stages = [[kind, 0.005 if kind in cutoffs else 0.9, 0.02] for kind in range(ROWS)]
    backend.narrow(Batch(rows, DEFAULTS), temperatures.new_tensor(stages), mask, temperatures)
    return [mask, temperatures]


def _mask(backend: Any, rows: Tensor) -> list[Tensor]:
    mask = _new(rows, torch.int32, VOCAB // BLOCK)
    backend.run(Batch(rows, {**DEFAULTS, "top_p": 0.9}), Outputs(mask=mask))
    return [mask]


def _margins(backend: Any, rows: Tensor) -> list[Tensor]:
    tokens, margins, kept = (_new(rows, dtype) for dtype in (torch.int64, torch.float32, torch.int8))
    batch = Batch(rows, {**DEFAULTS, "top_k": 5}, scored=_history(rows)[:, :1, None])
    backend.run(batch, Outputs(tokens, margins=margins, is_kept=kept))
    return [tokens, margins, kept]


def _gradient(backend: Any, rows: Tensor) -> list[Tensor]:
    batch = Batch(rows, DEFAULTS, scored=_history(rows)[:, :1, None].contiguous())
    scores, summary = _new(rows, torch.float32, 1, 1), _new(rows, torch.float32, 1, SUMMARY_FIELDS)
    backend.run(batch, Outputs(scores=scores, summary=summary))
    grad, pull = torch.full_like(rows, _UNWRITTEN), torch.ones_like(scores)
    backend.gradient(batch, summary, pull, pull[:, 0] * -(2.0**-42), None, grad)
    return [grad]


def _step(backend: Any, rows: Tensor) -> list[Tensor]:
    # These are built on the backends.
    from rowseed import History, SamplingParams
    from rowseed._core import staged
    from rowseed._requests.slots import Slots

    requests: list[dict[str, Any]] = [
        {"top_k": 20, "top_p": 0.9, "logit_bias": {5: 9}, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
        {"min_p": 0.05, "dry_multiplier": 2, "dry_breakers": [3], "xtc_probability": 1, "xtc_threshold": 0.02},
        {"no_repeat_ngram_size": 2, "typical_p": 0.6, "min_tokens": 99, "end_tokens": range(8)},
        {"epsilon_cutoff": 0.005, "presence_penalty": 1, "penalty_last_n": 3},
        {"eta_cutoff": 0.005},
        {"top_h": 0.5, "top_n_sigma": 3},
        {"dynatemp_range": 0.5},
        {},
    ]
    slots = Slots([SamplingParams(seed=seed, **own) for seed, own in enumerate(requests)], rows.device, 1)
    tables = slots.requests(History(*_history(rows).chunk(2, 1)), ROWS)
    step = backend.step if backend.offers("step") else functools.partial(staged.step, backend="torch")
    batch = Batch(rows, DEFAULTS, slots=ROWS, mode=FILTERED)
    drawn = Outputs(
        tokens=_new(rows, torch.int64),
        logprobs=_new(rows, torch.float32),
        ranks=_new(rows, torch.int64),
        top_tokens=_new(rows, torch.int64, 2),
        top_logprobs=_new(rows, torch.float32, 2),
    )
    step(batch, tables, drawn)
    verified = Outputs(_new(rows, torch.int64, 2), _new(rows, torch.int64))
    assert drawn.tokens is not None
    step(Batch(rows.expand(-1, 2, -1), DEFAULTS, slots=ROWS, drafts=drawn.tokens[:, None]), tables, verified)
    return [output for output in (*drawn, *verified) if output is not None]


# By the name of the operation, as in `Backend.offers`.
CALLS: dict[str, Callable[[Any, Tensor], list[Tensor]]] = {
    "step": _step,
    "penalties": _penalties,
    "repeats": _repeats,
    "narrow": _narrow,
    "mask": _mask,
    "margins": _margins,
    "gradient": _gradient,
}
