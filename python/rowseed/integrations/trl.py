"""Reproducible rollouts for TRL's `GRPOTrainer`: `rollout_func` on its own model, and `seed_vllm` with `use_vllm`."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from trl.models import unwrap_model_for_generation
from trl.trainer.utils import pad

from rowseed import derive_seed
from rowseed._core import values
from rowseed._requests.samplers import FIELDS, ON_HISTORY, order_of

from ._generation_kwargs import split_off_params
from .transformers import rollout

__all__ = ["rollout_func", "seed_vllm"]

_TRAINING, _EVALUATION = range(2)


def rollout_func(seed: int, *, batch_size: int | None = None) -> Callable[[list[Any], Any], dict[str, Any]]:
    """What to pass as `GRPOTrainer(rollout_func=...)`. It samples with the settings of the trainer's `GRPOConfig`.

    Its `generation_kwargs` may have any field of `SamplingParams` but the seed.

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
        if trainer.use_vllm:
            raise ValueError("with use_vllm, leave out rollout_func, and call rowseed's seed_vllm(trainer, seed)")
        _require_one_turn(trainer)
        prompt_ids, images, *_ = trainer._tokenize_prompts(prompts)  # TRL 1.20 has a third result
        if images:
            raise ValueError("rowseed's rollout_func takes prompts of text alone")
        shared, keywords = split_off_params(trainer.generation_kwargs)
        params = [dataclasses.replace(shared, seed=own) for own in _seeds(seed, prompt_ids, trainer)]

        completions, step = [], batch_size or len(prompts)
        with _generating(trainer) as model:
            for start in range(0, len(prompts), step):
                rows = slice(start, start + step)
                padded = pad([torch.tensor(ids) for ids in prompt_ids[rows]], -1, "left").to(model.device)
                ids, mask = padded.masked_fill(padded < 0, keywords["pad_token_id"]), (padded >= 0).long()
                drawn = rollout(model, ids, params[rows], attention_mask=mask, **{"disable_compile": True, **keywords})
                completions += [row[row >= 0].tolist() for row in drawn.tokens.cpu()]
        # TRL would compare ours with its own head's, which know no filter or penalty, to tell which samples are off
        # policy. With None it scores the samples itself, as it does after its own `generate`.
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}

    return roll_out


def seed_vllm(trainer: Any, seed: int) -> None:
    """Gives each sample of a `GRPOTrainer` with `use_vllm` the seed that `rollout_func` would give it.

    All else stays TRL's, such as the kept sets of its importance ratio, which a `rollout_func` cannot return. The
    trainer's `generation_kwargs` may have any field of `SamplingParams` but the seed.

    Args:
        trainer: one with `vllm_mode="colocate"` and no `rollout_func`, made with `ROWSEED_SAMPLER=1`.
        seed: the run's.

    Example:
        >>> callable(seed_vllm)  # seed_vllm(trainer, 1234), and then trainer.train()
        True
    """
    values.word64("seed", seed)
    if not trainer.use_vllm or trainer.rollout_func is not None:
        raise ValueError("seed_vllm is for a trainer with use_vllm and no rollout_func")
    if trainer.vllm_mode != "colocate":
        raise ValueError('seed_vllm needs vllm_mode="colocate": TRL sends a server one seed for all prompts')
    _require_one_turn(trainer)
    import vllm

    generation = trainer.vllm_generation
    given, llm = generation.generation_kwargs, generation.llm
    if not hasattr(llm.llm_engine.model_executor.driver_worker, "confirm_rowseed"):
        raise ValueError("this vLLM does not sample with rowseed: set ROWSEED_SAMPLER=1 before the trainer is made")
    filters = {name: getattr(generation, name) for name in ("top_k", "top_p", "min_p")}
    shared, _ = split_off_params({**filters, **given, "min_tokens": None})  # vLLM finds the end tokens for that
    compares = trainer.vllm_importance_sampling_correction or trainer.off_policy_mask_threshold is not None
    filtered = [name for name in order_of(shared) if name not in (*ON_HISTORY, "temperature")]
    if compares and filtered and not generation.return_sampling_mask:
        raise ValueError(
            f"after {filtered[0]}, TRL can compare vLLM's log-probabilities with its own only within the kept sets. It "
            "asks for those with top_k in the GRPOConfig, vllm_importance_sampling_correction, and vLLM 0.28 or later"
        )
    if own := {name: given.pop(name) for name in FIELDS if name in given and not hasattr(vllm.SamplingParams, name)}:
        given["extra_args"] = {**(given.get("extra_args") or {}), **own}

    def generate(prompts: list[dict[str, Any]], sampling_params: Any, **kwargs: Any) -> Any:
        prompt_ids = [prompt["prompt_token_ids"] for prompt in prompts]
        seeds = _seeds(seed, prompt_ids, trainer, generation.tensor_parallel_size)
        each = [copy.deepcopy(sampling_params) for _ in prompts]
        for params, own_seed in zip(each, seeds, strict=True):
            params.seed = own_seed
        return type(llm).generate(llm, prompts, each, **kwargs)

    llm.generate = generate


def _require_one_turn(trainer: Any) -> None:
    """TRL's later turns have only some of the samples, and do not say which."""
    if trainer.tools or getattr(trainer, "environment_factories", None):
        raise ValueError("rowseed seeds one turn of a sample: leave out tools and environments")


def _seeds(seed: int, prompt_ids: list[list[int]], trainer: Any, processes: int = 1) -> list[int]:
    """The prompts are those of `processes` neighbours: a run of the batch, where a prompt's samples come together."""
    accelerator, args, step = trainer.accelerator, trainer.args, trainer.state.global_step
    first = accelerator.process_index // processes * len(prompt_ids)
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
