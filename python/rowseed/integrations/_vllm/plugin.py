"""The `vllm.general_plugins` entry point, which vLLM calls in its front end, its engine core and each worker."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import torch

from rowseed import derive_seed, warm_up
from rowseed.integrations._hooks import CONFIRMED, UNCONFIRMED, Hooks, filter_order, install, turned_on
from rowseed.integrations._serving import check_request, other_settings

from . import FILTER_ORDER, TESTED, translated

_OLDEST, _FIRST_WITH_SAMPLER_HOOKS = (0, 19), (0, 34)
_MOST_BIASED_TOKENS = 1024  # vLLM's own limit from 0.34. Each slot gets room for the longest bias so far.

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
_ENGINE, _WORKER = "vllm.v1.engine", "vllm.v1.worker.worker_base:WorkerWrapperBase"
HOOKS = Hooks({f"vllm.envs:{_RAY_PREFIXES}": None, "vllm.exceptions:VLLMValidationError": None})
HOOKS.replace("vllm.sampling_params:_MAX_TEMP", 0)  # or it raises a small temperature to 0.01, for fear of overflow


def register() -> None:
    if not turned_on():
        return
    from vllm import envs

    filter_order(FILTER_ORDER)
    if getattr(envs, "VLLM_USE_RUST_FRONTEND", False):
        raise ValueError("rowseed cannot derive the seeds of n > 1 in vLLM's Rust front end (VLLM_USE_RUST_FRONTEND)")
    if _uses_processor() and os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0") != "0":
        raise ValueError("before vLLM 0.34, rowseed needs the V1 model runner: unset VLLM_USE_V2_MODEL_RUNNER")
    install("vllm", TESTED, __package__, "plugin", *["processor"] if _uses_processor() else [])
    prefixes = filter(None, os.environ.get(_RAY_PREFIXES, "").split(","))  # Ray's actors need the settings too
    os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*prefixes, "ROWSEED_"]))


@functools.cache
def _uses_processor() -> bool:
    """A build from source may call itself 0.1.dev, so any other version has to show the sampler's hooks."""
    return _OLDEST <= tuple(map(int, version("vllm").split(".")[:2])) < _FIRST_WITH_SAMPLER_HOOKS


@HOOKS.around(f"{_ENGINE}.input_processor:InputProcessor.process_inputs")
def _check_request(process_inputs: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Here an error fails one request. In a worker it would stop the engine."""
    from vllm.exceptions import VLLMValidationError

    request = process_inputs(processor, *args, **kwargs)
    if (theirs := request.sampling_params) is None:
        return request
    try:
        params = translated(theirs, theirs.seed, None if _uses_processor() else theirs.logit_bias)
        check_request(params, processor.model_config.get_vocab_size(), has_embeddings=request.prompt_embeds is not None)
        if len(params.logit_bias) > _MOST_BIASED_TOKENS:
            raise ValueError(f"logit_bias must have at most {_MOST_BIASED_TOKENS} tokens")
    except ValueError as error:  # the server reports any other kind as its own failure, without the message
        raise VLLMValidationError(str(error)) from None
    if _uses_processor() and other_settings(theirs.extra_args):  # without a seed, vLLM would draw and leave them out
        theirs.seed = params.seed
    return request


@HOOKS.around(f"{_ENGINE}.parallel_sampling:ParentRequest._get_child_sampling_params", "self index ...")
def _derive_child_seed(original: Callable[..., Any], parent: Any, index: int, *args: Any, **kwargs: Any) -> Any:
    child = original(parent, index, *args, **kwargs)
    if parent.sampling_params.seed is not None:
        child.seed = derive_seed(parent.sampling_params.seed, index)
    return child


@HOOKS.around(f"{_WORKER}.init_device")
def _prepare_worker(init_device: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    # Not in register(): the front end has no use for the model runner, and a platform's worker must import it first.
    init_device(wrapper, *args, **kwargs)
    if not _uses_processor():
        install("vllm", TESTED, __package__, "sampler")
    # Now, since graphs are captured while memory is profiled, and sleep mode discards what loading a model allocates.
    wrapper.rowseed_backend, wrapper.confirm_rowseed = None, functools.partial(_confirm, wrapper)
    if (model := wrapper.vllm_config.model_config).runner_type == "generate":
        device = wrapper.worker.model_runner.device
        for dtype in dict.fromkeys([model.head_dtype, torch.float32]):  # vLLM's own stages make a float32 copy
            wrapper.rowseed_backend = warm_up(device, dtype=dtype, vocab_size=model.get_vocab_size())


@HOOKS.around(f"{_WORKER}.initialize_from_config")
def _require_our_sampler(initialize: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    runner = wrapper.worker.model_runner
    sampler = getattr(runner, "sampler", runner)  # None on pooling models and before the last pipeline stage
    if _uses_processor():
        from .processor import serves

        is_ours = wrapper.rowseed_backend is None or serves(runner)
    else:
        from .sampler import RowseedSampler

        is_ours = sampler is None or isinstance(sampler, RowseedSampler)
    if not is_ours:
        raise RuntimeError(
            f"rowseed cannot replace {type(sampler).__name__}, which this vLLM configuration samples with. "
            f"Unset ROWSEED_SAMPLER to use it. Tested versions: {TESTED}."
        )
    initialize(wrapper, *args, **kwargs)


def _confirm(wrapper: Any, order: str) -> str | None:
    """Runs in each worker. One without the plugin has no such method, and that fails the call too."""
    if filter_order(FILTER_ORDER) != order:
        raise ValueError(f"a worker has the filter order {filter_order(FILTER_ORDER)}, not {order}")
    backend: str | None = wrapper.rowseed_backend
    return backend


@HOOKS.around(f"{_ENGINE}.core_client:InprocClient.get_supported_tasks")
@HOOKS.around(f"{_ENGINE}.core_client:SyncMPClient.get_supported_tasks")
def _ask_workers(get_tasks: Callable[..., Any], client: Any, *args: Any, **kwargs: Any) -> Any:
    """A front end asks for the tasks once, before its first request. `LLM` and the server do so as they start."""
    with _confirming() as backends:
        backends += client.collective_rpc("confirm_rowseed", args=(filter_order(FILTER_ORDER),))
    return get_tasks(client, *args, **kwargs)


@HOOKS.around(f"{_ENGINE}.core_client:AsyncMPClient.get_supported_tasks_async")
async def _ask_workers_async(get_tasks: Callable[..., Any], client: Any, *args: Any, **kwargs: Any) -> Any:
    async def ask() -> None:
        with _confirming() as backends:  # with data parallelism, a failure in any engine fails the call
            backends += await client.collective_rpc_async("confirm_rowseed", args=(filter_order(FILTER_ORDER),))

    if not hasattr(client, "rowseed_asked"):  # a bare `AsyncLLM`'s first requests all come here, and share one answer
        client.rowseed_asked = asyncio.ensure_future(ask())
    await asyncio.shield(client.rowseed_asked)
    return await get_tasks(client, *args, **kwargs)


@contextlib.contextmanager
def _confirming() -> Iterator[list[str | None]]:
    from vllm.logger import init_logger

    backends: list[str | None] = []
    try:
        yield backends
    except Exception as error:
        raise RuntimeError(f"{UNCONFIRMED} vLLM says: {error}") from error
    if names := "/".join(sorted(set(filter(None, backends)))):
        logger = init_logger("vllm.rowseed")
        logger.info(CONFIRMED, names, filter_order(FILTER_ORDER))
        if _uses_processor():
            logger.info("This vLLM is older than 0.34, so rowseed runs as a logits processor, for seeded requests")
