"""rowseed as a transformers logits processor."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

import rowseed
from rowseed import SamplingBatch, SamplingParams
from rowseed._requests.samplers import ON_HISTORY, is_on

from ._forcing import forcing
from ._run import Run, current_run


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


def reads_history(params: SamplingParams) -> bool:
    return any(is_on(name, params) for name in ON_HISTORY)


class RowseedLogitsProcessor(LogitsProcessor):
    """Applies each row's penalties and samplers, draws its token, and returns scores whose argmax is that token.

    Put it last in `logits_processor`, and pass `do_sample=False`. It counts no calls, so drafts may be dropped.
    It belongs to one batch: `model.generate` on prompts for which it would draw other tokens raises an error.

    Args:
        params: one `SamplingParams` for each row.
        attention_mask: [B, P], the mask of the prompts; for an encoder-decoder model, of the decoder's prompts.
        eos_token_id: what a row with no token to draw gets instead.

    Example:
        >>> import torch
        >>> from transformers import AutoModelForCausalLM
        >>> from rowseed import SamplingParams
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> prompt = torch.tensor([[7454, 2402, 257, 640]])  # "Once upon a time"
        >>> processor = RowseedLogitsProcessor(SamplingParams(seed=1), torch.ones_like(prompt), eos_token_id=50256)
        >>> model.generate(prompt, logits_processor=[processor], do_sample=False, max_new_tokens=4)[0, 4:].tolist()
        [618, 2726, 30303, 765]
    """

    def __init__(
        self, params: SamplingParams | Sequence[SamplingParams], attention_mask: Tensor, *, eos_token_id: int
    ) -> None:
        if not isinstance(attention_mask, Tensor) or attention_mask.dim() != 2:
            raise ValueError(f"attention_mask must be a [B, P] tensor, got {attention_mask!r}")
        if not isinstance(eos_token_id, int) or eos_token_id < 0:
            raise ValueError(f"eos_token_id must be one token id, got {eos_token_id!r}")
        self._params = one_for_each_row(params, len(attention_mask))
        self._is_padding = attention_mask == 0
        self._eos_token_id = eos_token_id
        self._largest_biased_id = max((token for p in self._params for token, _ in p.logit_bias), default=-1)
        self._reads_history = any(map(reads_history, self._params))
        self._prompts: list[list[int]] | None = None
        self._on_device: dict[torch.device, tuple[SamplingBatch, Tensor]] = {}  # an assistant may sit on another one

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        run = current_run()
        if run is not None and run.prompts.shape == input_ids.shape:
            self._check(run)
        return forcing(self._draw(self._before_the_draw(input_ids, scores)), scores)

    def _check(self, run: Run) -> None:
        """At the first step: is this the batch that the processor was made for, or one as good?"""
        rows, width = self._is_padding.shape
        padding = self._is_padding.sum(1).to(run.prompts.device)
        if len(run.prompts) != rows:
            return  # `_before_the_draw` refuses it
        # These penalties take the ids past `width` for output, which they are if the run continues an earlier one.
        counts_output = any(p.frequency_penalty or p.presence_penalty for p in self._params)
        if run.prompts.shape[1] == width:
            self._prompts = run.prompts.tolist()
        if (counts_output and run.prompts[:, :width].tolist() != self._prompts) or (
            run.lengths() != run.prompts.shape[1] - padding
        ).any():
            raise ValueError(
                f"this RowseedLogitsProcessor was made for prompts of {(width - padding).tolist()} tokens in {width} "
                f"columns, but these have {run.lengths().tolist()} in {run.prompts.shape[1]}: make one for each "
                "batch, or use rowseed's generate or run_pipeline"
            )
        if run.keeps_scores:
            warnings.warn(
                "with RowseedLogitsProcessor, output_scores only marks the drawn token: for the model's scores, "
                "use output_logits=True or rowseed's generate",
                stacklevel=1,
            )
        if run.config.repetition_penalty not in (None, 1):
            warnings.warn(
                f"transformers applies repetition_penalty={run.config.repetition_penalty} before "
                "RowseedLogitsProcessor applies its own: pass repetition_penalty=1.0 to model.generate",
                stacklevel=1,
            )

    def _tables(self, device: torch.device) -> tuple[SamplingBatch, Tensor]:
        if device not in self._on_device:
            self._on_device[device] = SamplingBatch(self._params, device, max_logit_bias=0), self._is_padding.to(device)
        return self._on_device[device]

    def _before_the_draw(self, input_ids: Tensor, scores: Tensor, unseen: Tensor | int = 0) -> dict[str, Any]:
        """The keywords of `rowseed.sample`. `unseen` counts each row's earlier tokens that did not come as ids."""
        batch, is_padding = self._tables(scores.device)
        rows, width = is_padding.shape
        if len(input_ids) != rows or input_ids.shape[1] < width:
            raise ValueError(
                f"input_ids of shape {list(input_ids.shape)} do not continue prompts of shape {[rows, width]}. "
                "Another batch needs another processor; num_return_sequences, embeddings and models that drop rows "
                "need rowseed's generate; beam search is not supported"
            )
        if self._largest_biased_id >= scores.shape[1]:
            raise ValueError(f"logit_bias names token {self._largest_biased_id}, but the model has {scores.shape[1]}")
        prompts = input_ids[:, :width].masked_fill(is_padding, -1) if self._reads_history else input_ids[:, :0]
        offsets = input_ids.shape[1] - is_padding.sum(1) + unseen
        return batch._before_the_draw(scores, prompts, input_ids[:, width:], offsets)

    def _draw(self, keywords: dict[str, Any]) -> Tensor:
        tokens = rowseed.sample(**keywords)
        return tokens.masked_fill_(tokens == rowseed.NO_TOKEN, self._eos_token_id)
