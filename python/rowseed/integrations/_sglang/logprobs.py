"""The log-probabilities that SGLang reports, of outputs and of prompts."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers import logprob_processor, logsumexp, sampler
from sglang.srt.sampling.verify_accept import TreeAccept
from sglang.srt.utils.device import async_h2d_tensor
from torch import Tensor

import rowseed
from rowseed.integrations._hooks import around

from .requests import Requests, Step

_SCORES_AT_ONCE = 2**22  # with their ids they take 32 MiB, half of the slack in SGLang's memory plan for prompts


def install() -> None:
    TreeAccept.compute_logprobs = lambda *args, **kwargs: None  # the verifier has reported them
    logprob_processor.compute_row_log_normalizer = _normalise_in_place
    # These two close the ways round that function: deterministic mode's log_softmax, and a fused kernel on a GPU.
    around(logprob_processor.InputLogprobProcessor, "__init__")(_always_use_normaliser)
    logsumexp.FUSED_TOPK_MAX_K = 0


def _encodable(scores: Tensor) -> Tensor:
    """JSON has neither -inf nor NaN, so SGLang reports the lowest float32."""
    return scores.nan_to_num_(torch.finfo(torch.float32).min)


def draw_and_report(
    output: Any, requests: Requests, step: Step, temperatures: Tensor, top_counts: list[int], asked: list[Any]
) -> Tensor:
    """Reports those of each row's token, of its best tokens, and of the ids that it asks about. Returns the tokens."""
    raw, logits = sampler.SGLANG_RETURN_ORIGINAL_LOGPROB, step["logits"]
    top_n = max(top_counts or [0])
    drawn = requests.slots.batch.sample_with_logprobs(**step, mode="raw" if raw else "scaled", top_n=top_n)
    output.next_token_logprobs = _encodable(drawn.logprobs)
    if top_n:  # SGLang cannot decode the -1 that pads a short list, so a dead token stands there
        top = torch.where(drawn.top_tokens < 0, logits.argmin(1, keepdim=True), drawn.top_tokens)
        output.next_token_top_logprobs_idx = _trimmed(top, top_counts)
        output.next_token_top_logprobs_val = _trimmed(_encodable(drawn.top_logprobs), top_counts)
    if any(ids is not None for ids in asked):
        asked = [ids or [] for ids in logprob_processor._drop_token_id_rows(asked)]
        lengths = [len(ids) for ids in asked]
        padded = torch.tensor([[*ids, *[-1] * (max(lengths) - len(ids))] for ids in asked], dtype=torch.int64)
        padded = async_h2d_tensor(padded, logits.device)
        if raw:
            scores = rowseed.logprobs(logits, padded)
        else:
            scores = rowseed.logprobs(requests.edited(step), padded, mode="scaled", temperature=temperatures)
        output.next_token_token_ids_logprobs_idx = asked
        output.next_token_token_ids_logprobs_val = _trimmed(_encodable(scores), lengths)
    return drawn.tokens


def _trimmed(table: Tensor, lengths: list[int]) -> list[Tensor]:
    return [row[:length] for row, length in zip(table, lengths, strict=False)]


def _always_use_normaliser(init: Callable[..., None], processor: Any, *args: Any, **kwargs: Any) -> None:
    init(processor, *args, **kwargs)
    processor.enable_fast_input_logprobs = True


def _normalise_in_place(logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """SGLang subtracts the two results from a prompt's logits, and no such pair would give rowseed's rounding.

    So its float32 copy of the logits becomes the log-probabilities, and it subtracts zeros.
    """
    ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    for rows in logits.split(max(1, _SCORES_AT_ONCE // len(ids))):
        rows.copy_(_encodable(rowseed.logprobs(rows, ids.expand_as(rows))))
    zeros = logits.new_zeros(len(logits))
    return zeros, zeros
