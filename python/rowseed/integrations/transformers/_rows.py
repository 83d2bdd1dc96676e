"""Translates what a logits processor gets, padded ids and scores, to a step of a `SamplingBatch`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowseed import History, SamplingBatch, SamplingParams
from rowseed.integrations._end_token import or_end_token


class Draw(NamedTuple):
    """One step of all the rows: `batch.sample(logits, offset, history=history)` gave `tokens`."""

    length: int  # of the ids before it. A verified position comes after the drafts of that length.
    tokens: Tensor  # with the end token where there is none
    batch: SamplingBatch
    logits: Tensor  # as transformers' own processors left them
    offset: Tensor
    history: History


class Rows:
    """The requests of one batch of prompts. `unseen` counts the tokens of each prompt that do not come as ids."""

    def __init__(
        self, params: list[SamplingParams], mask: Tensor, end_tokens: list[int], unseen: Tensor | int = 0
    ) -> None:
        self.params = [_with_end_tokens(own, end_tokens) for own in params]
        self.is_padding = mask == 0
        self._shift = unseen - self.is_padding.sum(1)  # from the width of the ids to each row's offset
        self._end_token = end_tokens[0] if end_tokens else 0
        self._largest_biased_id = max((token for own in params for token, _ in own.logit_bias), default=-1)
        self._batches: dict[torch.device, SamplingBatch] = {}  # an assistant may sit on another device

    def draw(self, input_ids: Tensor, scores: Tensor) -> Draw:
        (rows, width), length, device = self.is_padding.shape, input_ids.shape[1], scores.device
        if len(input_ids) != rows or length < width:
            raise ValueError(
                f"input_ids of shape {list(input_ids.shape)} do not continue prompts of shape {[rows, width]}. "
                "Another batch needs another processor; num_return_sequences, embeddings and models that drop rows "
                "need rowseed's generate; beam search is not supported"
            )
        if self._largest_biased_id >= scores.shape[1]:
            raise ValueError(f"logit_bias names token {self._largest_biased_id}, but the model has {scores.shape[1]}")
        if device not in self._batches:
            self._batches[device] = SamplingBatch(self.params, device, max_logit_bias=0)
        batch, offset = self._batches[device], self._shift.to(device) + length
        history = History(input_ids[:, :width].masked_fill(self.is_padding.to(device), -1), input_ids[:, width:])
        tokens = or_end_token(batch.sample(scores, offset, history=history), self._end_token)
        return Draw(length, tokens, batch, scores, offset, history)


def _with_end_tokens(params: SamplingParams, end_tokens: list[int]) -> SamplingParams:
    """`min_tokens` holds back the model's end tokens, unless it names its own. With none, it has nothing to do."""
    if not params.min_tokens or params.end_tokens:
        return params
    return dataclasses.replace(params, end_tokens=end_tokens, min_tokens=params.min_tokens if end_tokens else 0)


def token_ids(ids: Any) -> list[int]:
    """A config's `eos_token_id` is None, an id, a list or a tensor."""
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()


def one_for_each_row(params: SamplingParams | Sequence[SamplingParams], rows: int) -> list[SamplingParams]:
    if isinstance(params, SamplingParams):
        if rows > 1:
            raise ValueError(
                f"params is one SamplingParams for {rows} rows, so equal prompts would get equal text: "
                f"pass a list, such as params.split({rows})"
            )
        params = [params]
    if not isinstance(params, Sequence) or not all(isinstance(entry, SamplingParams) for entry in params):
        raise TypeError(f"params must be a list of rowseed.SamplingParams, got {params!r}")
    if len(params) != rows:
        raise ValueError(f"params must have one entry for each of the {rows} rows, got {len(params)}")
    return list(params)
