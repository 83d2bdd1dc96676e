"""rowseed as a transformers logits processor."""

from collections.abc import Sequence

from torch import Tensor
from transformers import LogitsProcessor

from rowseed import SamplingParams

from ._forcing import forcing
from ._rows import Rows, one_for_each_row, token_ids
from ._run import Run, current_run
from ._settings import bias_pairs


class RowseedLogitsProcessor(LogitsProcessor):
    """Applies each row's penalties and samplers, draws its token, and returns scores whose argmax is that token.

    Put it last in `logits_processor`, and pass `do_sample=False`. It counts no calls, so drafts may be dropped.
    It belongs to one batch: `model.generate` on prompts for which it would draw other tokens raises an error. So
    do `output_scores`, and a repetition penalty or a second copy of a bias in the generation config.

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
        self._params, self._mask = one_for_each_row(params, len(attention_mask)), attention_mask != 0
        self._eos_token_id = eos_token_id
        self._rows = Rows(self._params, self._mask, [eos_token_id])
        self._prompts: list[list[int]] | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        run = current_run()
        if run is not None and run.prompts.shape == input_ids.shape and len(input_ids) == len(self._mask):
            self._check_prompts(run)
            self._check_settings(run)
            self._rows = Rows(self._params, self._mask, [self._eos_token_id, *token_ids(run.config.eos_token_id)])
        return forcing(self._rows.draw(input_ids, scores).tokens, scores)

    def _check_prompts(self, run: Run) -> None:
        """Is this the batch that the processor was made for, or one as good?"""
        width, lengths = self._mask.shape[1], self._mask.sum(1).to(run.prompts.device)
        # These settings take the ids past `width` for output, which they are if the run continues an earlier one.
        counts_output = any(own.frequency_penalty or own.presence_penalty or own.min_tokens for own in self._params)
        if run.prompts.shape[1] == width:
            self._prompts = run.prompts.tolist()
        other_output = counts_output and run.prompts[:, :width].tolist() != self._prompts
        if other_output or (run.lengths() != lengths + run.prompts.shape[1] - width).any():
            raise ValueError(
                f"this RowseedLogitsProcessor was made for prompts of {lengths.tolist()} tokens in {width} columns, "
                f"but these have {run.lengths().tolist()} in {run.prompts.shape[1]}: make one for each batch, or use "
                "rowseed's generate or run_pipeline"
            )

    def _check_settings(self, run: Run) -> None:
        """A processor can neither turn off those before it, nor force a token and report the real scores too."""
        bias = bias_pairs(run.config.sequence_bias)
        remedies = {
            "pass repetition_penalty=1.0, since params take its place": run.config.repetition_penalty not in (None, 1),
            "pass sequence_bias=None, since params have it too": any(bias & {*own.logit_bias} for own in self._params),
            "pass output_logits in place of output_scores, which would only mark the token": run.keeps_scores,
            "put it last in logits_processor": self in run.processors[:-1],
        }
        if needed := [remedy for remedy, is_needed in remedies.items() if is_needed]:
            raise ValueError(f"with RowseedLogitsProcessor, {'; '.join(needed)}. Or use rowseed's generate")
