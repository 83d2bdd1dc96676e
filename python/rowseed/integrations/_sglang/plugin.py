"""The `sglang.srt.plugins` entry point, which SGLang calls in each of its processes."""

import copy
from collections.abc import Callable
from typing import Any

from rowseed import derive_seed
from rowseed._core.requests import Need
from rowseed.integrations._hooks import around, filter_order, require_hooks, turned_on
from rowseed.integrations._serving import check_request, needs

from . import FILTER_ORDER, TESTED, translated

_SAMPLER = "sglang.srt.layers.sampler"
_SAMPLING = "sglang.srt.sampling"
_LOGPROBS = "sglang.srt.layers.logprob_processor"
_HOOKS = {
    "sglang.srt.entrypoints.engine:Engine._set_startup_time": "set_startup_time scheduler_init_result ...",
    "sglang.srt.managers.data_parallel_controller:DataParallelController.get_init_info": "self ...",
    "sglang.srt.managers.scheduler:Scheduler.get_init_info": "self ...",
    "sglang.srt.managers.tokenizer_manager:TokenizerManager._create_tokenized_object": "self ...",
    "sglang.srt.model_executor.model_runner:ModelRunner.initialize": "self ...",
    "sglang.srt.server_args:ServerArgs.check_server_args": "self ...",
    "sglang.srt.arg_groups.validation_hook:resolving_view": None,
    f"{_SAMPLER}:BUILT_IN_SAMPLING_BACKENDS": None,
    f"{_SAMPLER}:SGLANG_RETURN_ORIGINAL_LOGPROB": None,
    f"{_SAMPLER}:register_sampler_backend": "backend factory",
    f"{_SAMPLER}:_SamplingMaskCapture": "weights token_ids selected_weight batch_rows",
    f"{_SAMPLER}:Sampler.forward": "self logits_output sampling_info return_logprob top_logprobs_nums "
    "token_ids_logprobs positions ...",
    f"{_SAMPLER}:Sampler._sync_token_ids_across_tp": "self batch_next_token_ids sampling_info",
    f"{_SAMPLER}:Sampler._build_sampling_mask_output": "self batch_next_token_ids sampling_mask_capture "
    "support_capture_indices",
    f"{_SAMPLER}:Sampler.compute_logprobs_only": "self logits_output top_logprobs_nums token_ids_logprobs "
    "... preprocess_fn",
    f"{_LOGPROBS}:_drop_token_id_rows": "token_ids_logprobs",
    f"{_LOGPROBS}:compute_row_log_normalizer": "logits ...",
    f"{_LOGPROBS}:InputLogprobProcessor": None,
    "sglang.srt.layers.logsumexp:FUSED_TOPK_MAX_K": None,
    "sglang.srt.speculative.eagle_utils:sampling_argmax": None,
    "sglang.srt.speculative.eagle_utils:_tree_accept": "... verify_input batch logits_output next_token_logits "
    "sampling_info",
    "sglang.srt.utils:kill_process_tree": None,
    "sglang.srt.utils.device:async_h2d_tensor": "tensor device",
    f"{_SAMPLING}.penalties:_MIN_NEW_TOKENS": None,
    f"{_SAMPLING}.penalties:_tree_parents": "next_child next_sibling",
    f"{_SAMPLING}.penalties:PenaltyRows": "... kinds",
    f"{_SAMPLING}.sampling_batch_info:SamplingBatchInfo.set_launch_state": "self reqs rows ... num_prefill_rows",
    f"{_SAMPLING}.sampling_params:SamplingParams.for_sample": "self sample_index ...",
    f"{_SAMPLING}.sampling_params_pool:_any_row_with_seed": None,
    f"{_SAMPLING}.sampling_params_pool:_deterministic": "",
    f"{_SAMPLING}.sampling_params_pool:_seed": "req deterministic",
    f"{_SAMPLING}.verify_accept:TreeAccept.compute_logprobs": None,
}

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
            _install()
    except Exception as error:
        # SGLang logs a plugin's Exception and carries on with its own sampler.
        raise SystemExit(f"rowseed: {error}") from error


def _install() -> None:
    filter_order(FILTER_ORDER)
    require_hooks("sglang", TESTED, _HOOKS)
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.server_args import ServerArgs

    from . import logprobs, requests, sampler, workers

    around(SamplingParams, "for_sample")(_with_derived_seed)
    around(ServerArgs, "check_server_args")(_before_launch)
    around(TokenizerManager, "_create_tokenized_object")(_check_request)
    for part in requests, sampler, logprobs, workers:
        part.install()


def _with_derived_seed(
    for_sample: Callable[..., Any], params: Any, sample_index: int, *args: Any, **kwargs: Any
) -> Any:
    child = copy.copy(for_sample(params, sample_index, *args, **kwargs))
    if params.sampling_seed is not None:
        child.sampling_seed = derive_seed(params.sampling_seed, sample_index)
    return child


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
