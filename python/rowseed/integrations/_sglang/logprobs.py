"""The log-probabilities that SGLang reports, of outputs and of prompts."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logprob_processor import _drop_token_id_rows
from sglang.srt.layers.sampler import SGLANG_RETURN_ORIGINAL_LOGPROB
from sglang.srt.utils.device import async_h2d_tensor
from torch import Tensor

import rowseed
from rowseed.integrations._hooks import Hooks

from .requests import Requests, Step

_SCORES_AT_ONCE = 2**22  # with their ids they take 32 MiB, half of the slack in SGLang's memory plan for prompts
_LOGPROBS = "sglang.srt.layers.logprob_processor"
HOOKS = Hooks({f"{_LOGPROBS}:_drop_token_id_rows": "token_ids_logprobs"})
# The verifier has reported them.
HOOKS.replace("sglang.srt.sampling.verify_accept:TreeAccept.compute_logprobs", lambda *args, **kwargs: None)
HOOKS.replace("sglang.srt.layers.logsumexp:FUSED_TOPK_MAX_K", 0)  # its fused kernel would go round the normaliser


def _encodable(scores: Tensor) -> Tensor:
    """JSON has neither -inf nor NaN, so SGLang reports the lowest float32."""
    return scores.nan_to_num_(torch.finfo(torch.float32).min)


def draw_and_report(
    output: Any, requests: Requests, step: Step, temperatures: Tensor, top_counts: list[int], asked: list[Any]
) -> Tensor:
    """Reports those of each row's token, of its best tokens, and of the ids that it asks about. Returns the tokens."""
    raw, logits = SGLANG_RETURN_ORIGINAL_LOGPROB, step["logits"]
    top_n = max(top_counts or [0])
    drawn = requests.slots.batch.sample_with_logprobs(**step, mode="raw" if raw else "scaled", top_n=top_n)
    output.next_token_logprobs = _encodable(drawn.logprobs)
    if top_n:  # SGLang cannot decode the -1 that pads a short list, so a dead token stands there
        top = torch.where(drawn.top_tokens < 0, logits.argmin(1, keepdim=True), drawn.top_tokens)
        output.next_token_top_logprobs_idx = _trimmed(top, top_counts)
        output.next_token_top_logprobs_val = _trimmed(_encodable(drawn.top_logprobs), top_counts)
    if any(ids is not None for ids in asked):
        asked = [ids or [] for ids in _drop_token_id_rows(asked)]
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


@HOOKS.around(f"{_LOGPROBS}:InputLogprobProcessor.__init__")
def _always_use_normaliser(init: Callable[..., None], processor: Any, *args: Any, **kwargs: Any) -> None:
    """Deterministic mode would take a log_softmax."""
    init(processor, *args, **kwargs)
    processor.enable_fast_input_logprobs = True


@HOOKS.around(f"{_LOGPROBS}:compute_row_log_normalizer", "logits ...")
def _normalise_in_place(unused: Any, logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """SGLang subtracts the two results from a prompt's logits, and no such pair would give rowseed's rounding.

    So its float32 copy of the logits becomes the log-probabilities, and it subtracts zeros.
    """
    ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    for rows in logits.split(max(1, _SCORES_AT_ONCE // len(ids))):
        rows.copy_(_encodable(rowseed.logprobs(rows, ids.expand_as(rows))))
    zeros = logits.new_zeros(len(logits))
    return zeros, zeros
