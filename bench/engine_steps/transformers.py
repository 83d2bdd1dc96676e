"""What `generate` does between the logits and the tokens."""

import contextlib
from collections.abc import Iterator

import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from rowseed import SamplingParams
from rowseed.integrations.transformers import RowseedLogitsProcessor
from rowseed.integrations.transformers._step import Step

from ..timing import Contender
from ..workloads import MIN_P, TEMPERATURE, TOP_K_TOP_P, TOP_P
from . import OFFSET

ABOUT = (
    "transformers' warpers, softmax and multinomial, beside the step of rowseed's generate, and beside "
    "RowseedLogitsProcessor with its argmax. Before any of them, model.generate makes a copy of the logits."
)
SETTINGS = (TEMPERATURE, MIN_P, TOP_K_TOP_P, TOP_P)
TARGET = 10


@contextlib.contextmanager
def steps(params: list[SamplingParams], vocab: int) -> Iterator[dict[str, Contender]]:
    shared = params[0]  # transformers has one setting for all rows
    warpers = LogitsProcessorList(
        warper(value)
        for warper, value, off in [
            (TemperatureLogitsWarper, shared.temperature, 1),
            (TopKLogitsWarper, shared.top_k, 0),
            (TopPLogitsWarper, shared.top_p, 1),
            (MinPLogitsWarper, shared.min_p, 0),
        ]
        if value != off
    )
    ids = torch.ones(len(params), OFFSET, dtype=torch.int64)
    in_generate = LogitsProcessorList([Step(params, end_tokens=[])])
    processor = LogitsProcessorList([RowseedLogitsProcessor(params, ids, eos_token_id=0)])
    yield {
        "engine": lambda logits: torch.multinomial(warpers(ids, logits).softmax(-1), 1).squeeze(1),
        "rowseed": lambda logits: torch.argmax(in_generate(ids, logits), dim=-1),
        "processor": lambda logits: torch.argmax(processor(ids, logits), dim=-1),
        "copy": torch.clone,
    }
