"""lm-eval's `hf` model, with a seed for each sample: `python -m rowseed.integrations.lm_eval --model rowseed ...`.

lm-eval has no way to find a plugin. Importing this module registers the model, and running it starts lm-eval's command.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch import Tensor

from rowseed import derive_seed
from rowseed._core import values

from ._generation_kwargs import split_off_params
from .transformers import batch_invariant as make_batch_invariant
from .transformers import generate

__all__ = ["RowseedLM"]


class _Prompt(str):
    """lm-eval sorts and batches the prompts without their requests, so each carries its seed."""

    seed: int


@register_model("rowseed")
class RowseedLM(HFLM):
    """Samples `generate_until` tasks with rowseed. Their `generation_kwargs` may have the fields of `SamplingParams`.

    A sample's seed is `derive_seed(seed, task, document, request, repeat)`, where `request` numbers the prompts of one
    document, and is 0 in most tasks.

    Args:
        *args: as for lm-eval's `HFLM`.
        seed: the run's. By default it is torch's, which lm-eval sets from `--seed`.
        batch_invariant: applies `rowseed.integrations.transformers.batch_invariant`, for a model on the CPU.
        **kwargs: as for `HFLM`, such as `pretrained`.
    """

    def __init__(self, *args: Any, seed: int | None = None, batch_invariant: bool = False, **kwargs: Any) -> None:
        if not isinstance(batch_invariant, bool):
            raise TypeError(f"batch_invariant must be True or False, got {batch_invariant!r}")
        self._seed = None if seed is None else values.word64("seed", seed)
        super().__init__(*args, **kwargs)
        if batch_invariant:
            make_batch_invariant(self.model)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        seed = torch.initial_seed() if self._seed is None else self._seed
        seen, seeded = collections.Counter[tuple[str, int, int]](), []
        for request in requests:  # a task's repeats are one request, several times
            settings = request.args[1]
            # The cache's key has no seed and no repeat. It passes over a request only if that says `do_sample`.
            if self.cache_hook.dbdict is not None and settings.get("do_sample") is None and settings.get("temperature"):
                raise ValueError(f"--use_cache would keep one sample for all seeds: give {request.task_name} do_sample")
            name = request.task_name or "", request.doc_id or 0, request.idx
            prompt = _Prompt(request.args[0])
            prompt.seed = derive_seed(seed, *name, seen[name])
            seen[name] += 1
            seeded.append(dataclasses.replace(request, arguments=(prompt, *request.args[1:])))
        return super().generate_until(seeded, disable_tqdm)

    def tok_batch_encode(self, strings: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        self._prompts = strings  # of the batch that `_model_generate` gets next
        return super().tok_batch_encode(strings, *args, **kwargs)

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **generation_kwargs: Any) -> Any:
        shared, keywords = split_off_params(generation_kwargs)
        params = [dataclasses.replace(shared, seed=prompt.seed) for prompt in self._prompts]
        criteria = stop_sequences_criteria(self.tokenizer, stop, context.shape[1], len(context))

        def has_stopped(input_ids: Tensor, scores: Any, **unused: Any) -> Tensor:
            """lm-eval's own criteria wait for the whole batch, so a text could run on because of its neighbours."""
            criteria(input_ids, scores)
            stopped = [any(criterion.done_tracker[row] for criterion in criteria) for row in range(len(context))]
            return torch.tensor(stopped, device=input_ids.device)

        keywords = {"pad_token_id": self.tokenizer.pad_token_id, "use_cache": True, **keywords}
        dtype = self.mixed_precision_dtype
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            return generate(
                self.model, context, params, max_length=max_length, stopping_criteria=[has_stopped], **keywords
            )


if __name__ == "__main__":
    cli_evaluate()
