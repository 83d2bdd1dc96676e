"""What a logits processor is not told: the prompts and the config of the `generate` call that it serves.

transformers hands a processor only ids and scores. They do not show where a prompt ends, which of it is padding, or
which rows have stopped, and a model's own `generate` may change the prompts before it calls the common one, as
Whisper's does. `custom_generate` would get all that as arguments, but not the streamer, the tokenizer or the assistant.
So it is read from the call's frame, which is on the stack whenever the processor runs.
"""

import dataclasses
import inspect
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from rowseed.integrations._hooks import moved_hook

TESTED = "5.27"

_LOCALS = {"self", "generation_config", "generation_mode", "input_ids", "logits_processor", "model_kwargs", "kwargs"}


@dataclasses.dataclass(frozen=True)
class Run:
    """One call of `GenerationMixin.generate`."""

    config: Any  # a fresh copy for each call, so it also tells one call from the next
    prompts: Tensor  # [B, P], with P = 0 if they came as embeddings
    mask: Tensor | None  # wider than P if embeddings or a cache stand for some of the tokens
    has_drafts: bool = False
    processors: Sequence[Any] = ()  # the caller's

    def prompt_mask(self) -> Tensor:
        """[B, P], 0 at padding. A mask ends where the ids end."""
        mask = self._mask_of_each_row()
        return torch.cat([torch.ones_like(self.prompts), mask], 1)[:, mask.shape[1] :]

    def lengths(self) -> Tensor:
        """The number of tokens in each prompt, whether or not they came as ids."""
        return self._mask_of_each_row().sum(1)

    def _mask_of_each_row(self) -> Tensor:
        if self.mask is None:
            return torch.ones_like(self.prompts)
        return (self.mask != 0).to(self.prompts).repeat_interleave(len(self.prompts) // len(self.mask), 0)

    @property
    def keeps_scores(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_scores)


def current_run() -> Run | None:
    """The innermost call on the stack, or None in another decoding loop. An assistant works for the call above it."""
    for names in _calls_of("generate"):
        if "input_ids" in names and not (config := names["generation_config"]).is_assistant:
            has_drafts = names["generation_mode"] == "assisted_generation"
            return Run(config, names["input_ids"], _mask(names), has_drafts, names["logits_processor"])
    return None


def unfinished_rows() -> Tensor | None:
    """Which rows of the plain decoding loop no stopping criterion has ended yet; None in any other loop."""
    return next((names["unfinished_sequences"] != 0 for names in _calls_of("_sample")), None)


def _calls_of(method: str) -> Iterator[dict[str, Any]]:
    """The variables of each call of `GenerationMixin`'s method, innermost first."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") == GenerationMixin.__module__:
            yield frame.f_locals


def _mask(names: Any) -> Any:
    inputs = names["model_kwargs"]
    if names["self"].config.is_encoder_decoder:
        return inputs.get("decoder_attention_mask")
    # transformers drops a mask that is all ones, so the caller's or the embeddings give the length.
    for mask in inputs.get("attention_mask"), names["kwargs"].get("attention_mask"):
        if mask is not None:
            return mask
    embeddings = inputs.get("inputs_embeds")
    return None if embeddings is None else embeddings.new_ones(embeddings.shape[:2])


_code = inspect.unwrap(GenerationMixin.generate).__code__
# A library may have put a function of its own in that place, around the original.
_is_original = _code.co_name == "generate" and _code.co_filename == inspect.getfile(GenerationMixin)
if _is_original and (_missing := _LOCALS - {*_code.co_varnames, *_code.co_cellvars}):
    raise moved_hook("transformers", TESTED, f"GenerationMixin.generate has no variable {min(_missing)}")
