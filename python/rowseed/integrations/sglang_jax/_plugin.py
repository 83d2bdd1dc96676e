"""Checks sglang-jax's private hooks, and installs rowseed's in each of its processes."""

import functools
import os
from importlib.util import find_spec
from typing import Any

from rowseed.integrations._hooks import filter_order, require_hooks, turned_on

_TESTED = "0.0.2"
_FILTER_ORDER = "joint"  # its own, anywhere but on a TPU
_OPENAI = "sgl_jax.srt.entrypoints.openai"
_BATCHES = "sgl_jax.srt.sampling.sampling_batch_info"
_HOOKS = {
    "sgl_jax.srt.entrypoints.engine:run_scheduler_process": "server_args port_args dp_rank pipe_writer ...",
    f"{_OPENAI}.serving_chat:OpenAIServingChat._build_sampling_params": "self request ...",
    f"{_OPENAI}.serving_completions:OpenAIServingCompletion._build_sampling_params": "self request ...",
    "sgl_jax.srt.layers.sampler:Sampler.apply_penalties": "self logits sampling_metadata",
    "sgl_jax.srt.managers.tokenizer_manager:TokenizerManager._send_one_request": "self obj tokenized_obj ...",
    "sgl_jax.srt.model_executor.model_runner:ModelRunner.sample": "self logits_output sampling_metadata positions ...",
    f"{_BATCHES}:SamplingBatchInfo.from_schedule_batch": "batch vocab_size ...",
    f"{_BATCHES}:SamplingMetadata.from_model_worker_batch": "batch pad_size mesh ...",
    f"{_BATCHES}:SamplingMetadata.from_model_worker_batch_for_precompile": "batch pad_size mesh ...",
    "sgl_jax.srt.sampling.sampling_params:SamplingParams.verify": "self vocab_size ...",
}


def register() -> bool:
    """Makes each sglang-jax engine that this process starts from now on sample with rowseed, if `ROWSEED_SAMPLER=1`.

    `ROWSEED_SAMPLER=0` leaves the engine its own sampler. With neither, this raises, so that rowseed is never off by
    an oversight.

    Returns:
        Whether rowseed is on.

    Example:
        >>> import os, unittest.mock
        >>> with unittest.mock.patch.dict(os.environ, ROWSEED_SAMPLER="0"):
        ...     rowseed.integrations.sglang_jax.register()
        False
    """
    if not os.environ.get("ROWSEED_SAMPLER"):
        raise ValueError("set ROWSEED_SAMPLER to 1 for rowseed's sampler, or to 0 for sglang-jax's own")
    if turned_on():
        _install()
    return turned_on()


@functools.cache
def _install() -> None:
    order = filter_order(_FILTER_ORDER)
    if not find_spec("sgl_jax"):
        raise ModuleNotFoundError("sglang-jax is not installed", name="sgl_jax")
    require_hooks("sglang-jax", _TESTED, _HOOKS)
    from sgl_jax.srt.entrypoints import engine

    from . import _requests, _sampler

    _requests.install()
    _sampler.install(order)
    engine.run_scheduler_process = _run_scheduler


def _run_scheduler(*args: Any, **kwargs: Any) -> None:
    """The scheduler's process is spawned, so it has none of its parent's hooks."""
    from sgl_jax.srt.managers.scheduler import run_scheduler_process

    _install()
    run_scheduler_process(*args, **kwargs)
