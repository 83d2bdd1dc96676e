"""The `sglang.srt.plugins` entry point, which SGLang calls in each of its processes."""

import copy
from collections.abc import Callable
from typing import Any

from rowseed import derive_seed
from rowseed._core.requests import Need
from rowseed.integrations._hooks import Hooks, filter_order, install, turned_on
from rowseed.integrations._serving import check_request, needs

from . import FILTER_ORDER, TESTED, translated

HOOKS = Hooks()

# Each of these picks tokens, or reports their log-probabilities, without asking the sampler.
_OUT_OF_REACH = ("dllm_algorithm", "enable_watermark", "rl_on_policy_target")
_VARIABLES_OUT_OF_REACH = ("SGLANG_RUST_SERVER", "SGLANG_USE_MLX")
_DRAFTERS = ("NGRAM", "EAGLE")
# Each of these, with another value, verifies drafts in another way or changes how many a step has.
_EXACT_DRAFTS = {
    "speculative_accept_threshold_single": 1,
    "speculative_accept_threshold_acc": 1,
    "speculative_use_rejection_sampling": False,
    "speculative_adaptive": False,
    "enable_multi_layer_eagle": False,
}


def register() -> None:
    try:
        if turned_on():
            filter_order(FILTER_ORDER)
            install("sglang", TESTED, __package__, "plugin", "requests", "sampler", "logprobs", "workers")
    except Exception as error:
        # SGLang logs a plugin's Exception and carries on with its own sampler.
        raise SystemExit(f"rowseed: {error}") from error


@HOOKS.around("sglang.srt.sampling.sampling_params:SamplingParams.for_sample", "self sample_index ...")
def _with_derived_seed(
    for_sample: Callable[..., Any], params: Any, sample_index: int, *args: Any, **kwargs: Any
) -> Any:
    child = copy.copy(for_sample(params, sample_index, *args, **kwargs))
    if params.sampling_seed is not None:
        child.sampling_seed = derive_seed(params.sampling_seed, sample_index)
    return child


@HOOKS.around("sglang.srt.managers.tokenizer_manager:TokenizerManager._create_tokenized_object")
def _check_request(tokenize: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """Here a ValueError fails one request. In a scheduler it would stop the engine."""
    request = tokenize(manager, *args, **kwargs)
    params = translated(request.sampling_params, 0)
    has_embeddings = getattr(request, "input_embeds", None) is not None
    check_request(params, manager.model_config.vocab_size, has_embeddings=has_embeddings)
    # Only the drawn and the best tokens can be scored at a temperature that depends on the filters before it.
    if getattr(request, "token_ids_logprob", None) and (params.dynatemp_range or needs(params) & Need.LATE_EDITS):
        raise ValueError(
            "token_ids_logprob cannot go with dynatemp_range, or a penalty after a filter or the temperature"
        )
    return request


@HOOKS.around("sglang.srt.server_args:ServerArgs.check_server_args")
def _before_launch(check: Callable[..., None], server_args: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.arg_groups.validation_hook import resolving_view

    from .workers import load_in_ray_actors

    if refused := ", ".join(_out_of_reach(resolving_view(server_args))):
        raise ValueError(f"rowseed's sampler cannot serve {refused}. Drop that, or unset ROWSEED_SAMPLER.")
    check(server_args, *args, **kwargs)
    load_in_ray_actors()


def _out_of_reach(args: Any) -> list[str]:
    from sglang.srt.environ import envs
    from sglang.srt.layers.sampler import BUILT_IN_SAMPLING_BACKENDS

    flags = [name for name in _OUT_OF_REACH if getattr(args, name)]
    variables = [name for name in _VARIABLES_OUT_OF_REACH if getattr(envs, name).get()]
    if args.sampling_backend not in BUILT_IN_SAMPLING_BACKENDS:
        flags.append(f"sampling_backend {args.sampling_backend}")
    if drafter := args.speculative_algorithm:
        if drafter not in _DRAFTERS:
            flags.append(f"speculative_algorithm {drafter} (only {' and '.join(_DRAFTERS)})")
        flags += [name for name, exact in _EXACT_DRAFTS.items() if getattr(args, name) != exact]
        if envs.SGLANG_SIMULATE_ACC_LEN.get() > 0:
            variables.append("SGLANG_SIMULATE_ACC_LEN")
        if envs.SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH.get():  # it replays the verifier without seeds or positions
            variables.append("SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH")
    dashed = [flag.partition(" ") for flag in flags]
    return [f"--{name.replace('_', '-')}{space}{value}" for name, space, value in dashed] + variables
