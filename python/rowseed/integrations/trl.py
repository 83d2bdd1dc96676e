"""Reproducible rollouts for TRL's `GRPOTrainer`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from trl.models import unwrap_model_for_generation
from trl.trainer.utils import pad

from rowseed import SamplingParams, derive_seed
from rowseed._core import values

from .transformers import rollout
from .transformers._settings import IN_PARAMS

__all__ = ["rollout_func"]

_TRAINING, _EVALUATION = range(2)


def rollout_func(seed: int, *, batch_size: int | None = None) -> Callable[[list[Any], Any], dict[str, Any]]:
    """What to pass as `GRPOTrainer(rollout_func=...)`. It samples with the settings of the trainer's `GRPOConfig`.

    A sample's seed follows from `seed`, the optimizer's step, and the sample's place among all processes' samples of
    that step. So it does not depend on how they are split into batches or over processes.

    Args:
        seed: the run's.
        batch_size: the most rows to generate at once; by default, all of a process's.

    Example:
        >>> callable(rollout_func(seed=1234, batch_size=8))  # GRPOTrainer(..., rollout_func=rollout_func(1234))
        True
    """
    values.word64("seed", seed)
    if batch_size is not None and values.integer("batch_size", batch_size) < 1:
        raise ValueError(f"batch_size must be at least 1, or None, got {batch_size}")

    def roll_out(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        if trainer.use_vllm or trainer.tools or getattr(trainer, "environment_factories", None):
            raise ValueError(
                "rowseed's rollout_func runs one turn on the trainer's model: leave out use_vllm and tools"
            )
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if images:
            raise ValueError("rowseed's rollout_func takes prompts of text alone")
        keywords = {name: value for name, value in trainer.generation_kwargs.items() if value is not None}
        settings = {name: keywords.pop(name) for name in IN_PARAMS if name in keywords}
        if not keywords.pop("do_sample", True):
            settings["temperature"] = 0
        shared = SamplingParams(seed=0, **settings)
        params = [dataclasses.replace(shared, seed=own) for own in _seeds(seed, prompt_ids, trainer)]

        completions, logprobs, step = [], [], batch_size or len(prompts)
        with _generating(trainer) as model:
            for start in range(0, len(prompts), step):
                padded = pad(list(map(torch.tensor, prompt_ids[start : start + step])), -1, "left").to(model.device)
                ids, mask = padded.masked_fill(padded < 0, keywords["pad_token_id"]), (padded >= 0).long()
                drawn = rollout(
                    model, ids, params[start : start + step], attention_mask=mask, disable_compile=True, **keywords
                )
                for tokens, scores in zip(drawn.tokens.cpu(), drawn.logprobs.cpu(), strict=True):
                    completions.append(tokens[tokens >= 0].tolist())
                    logprobs.append(scores[tokens >= 0].tolist())
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": logprobs}

    return roll_out


def _seeds(seed: int, prompt_ids: list[list[int]], trainer: Any) -> list[int]:
    """Each process has a run of the generation batch, in which a prompt's samples are neighbours."""
    accelerator, args, step = trainer.accelerator, trainer.args, trainer.state.global_step
    first = accelerator.process_index * len(prompt_ids)
    if not trainer.model.training:  # nothing counts an evaluation's batches, so the prompt names the sample
        numbered = enumerate(prompt_ids, first)
        return [derive_seed(seed, _EVALUATION, step, str(ids), n % trainer.num_generations_eval) for n, ids in numbered]
    # With gradient accumulation, a step may generate several times. `_step` counts the forward passes.
    passes = trainer._step % args.gradient_accumulation_steps
    first += passes * args.per_device_train_batch_size * accelerator.num_processes
    return [derive_seed(seed, _TRAINING, step, first + n) for n in range(len(prompt_ids))]


@contextlib.contextmanager
def _generating(trainer: Any) -> Iterator[Any]:
    """The whole model, without dropout, whose draws would depend on the batch."""
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(
            unwrap_model_for_generation(
                trainer.model_wrapped,
                trainer.accelerator,
                gather_deepspeed3_params=trainer.args.ds3_gather_for_generation,
                gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
            )
        )
        stack.enter_context(trainer._dist.summon_full_params(trainer.model_wrapped, recurse=False))
        for module in model.modules():  # some may be in eval mode on purpose
            stack.callback(setattr, module, "training", module.training)
        yield model.eval()
