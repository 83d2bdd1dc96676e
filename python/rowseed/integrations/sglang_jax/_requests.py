"""Gives every request a 64-bit seed before it leaves for the scheduler, so that all nodes get the same one."""

import copy
import secrets
from collections.abc import Callable
from typing import Any

from rowseed import SamplingParams, derive_seed
from rowseed._core import values
from rowseed.integrations._hooks import Hooks

_OPENAI = "sgl_jax.srt.entrypoints.openai"
HOOKS = Hooks()


@HOOKS.around("sgl_jax.srt.sampling.sampling_params:SamplingParams.verify", "self vocab_size ...")
def _verify(verify: Callable[..., None], params: Any, vocab_size: int, *args: Any, **kwargs: Any) -> None:
    """A ValueError here is the request's alone, and becomes its response."""
    verify(params, vocab_size, *args, **kwargs)
    SamplingParams.from_openai({}, seed=params.sampling_seed, temperature=params.temperature)
    # The engine would accept these and drop them, so the seed would give other tokens than it does elsewhere.
    for name, is_on in ("repetition_penalty", params.repetition_penalty != 1), ("logit_bias", params.logit_bias):
        if is_on:
            raise ValueError(f"{name} is not supported: sglang-jax does not pass it to its sampler.")


@HOOKS.around(f"{_OPENAI}.serving_chat:OpenAIServingChat._build_sampling_params", "self request ...")
@HOOKS.around(f"{_OPENAI}.serving_completions:OpenAIServingCompletion._build_sampling_params", "self request ...")
def _with_openai_seed(build: Callable[..., Any], server: Any, request: Any, *rest: Any, **keywords: Any) -> Any:
    """The engine accepts `seed`, and drops it."""
    seed = {} if request.seed is None else {"sampling_seed": request.seed}
    return build(server, request, *rest, **keywords) | seed


@HOOKS.around("sgl_jax.srt.managers.tokenizer_manager:TokenizerManager._send_one_request", "self obj tokenized_obj ...")
def _send_with_seed(
    send: Callable[..., Any], manager: Any, request: Any, tokenized: Any, *args: Any, **kwargs: Any
) -> Any:
    shared = tokenized.sampling_params  # the n samples of a request have one object, and are sent in order
    seed = secrets.randbits(64) if shared.sampling_seed is None else shared.sampling_seed
    if shared.n > 1:
        shared.rowseed_sample = getattr(shared, "rowseed_sample", -1) + 1
        seed = derive_seed(seed, shared.rowseed_sample)
    tokenized, own = copy.copy(tokenized), copy.copy(shared)
    # In its deterministic mode the engine puts `sampling_seed` in an int32, and raises if it does not fit.
    own.rowseed_seed, own.sampling_seed = values.word64("sampling_seed", seed), 0
    tokenized.sampling_params = own
    return send(manager, request, tokenized, *args, **kwargs)
