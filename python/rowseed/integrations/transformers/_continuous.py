"""transformers' continuous batching, with a seed and settings for each request."""

import collections
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from rowseed import SamplingBatch, SamplingParams
from rowseed._core.requests import Need
from rowseed._requests.slots import plan_of
from rowseed.integrations._end_token import or_end_token
from rowseed.integrations._hooks import around, require_hooks

from ._forcing import forcing
from ._rows import one_for_each_row
from ._run import TESTED
from ._settings import IN_PARAMS, WARPERS, Settings

_PROCESSORS = "transformers.generation.continuous_batching.cb_logits_processors:ContinuousBatchingLogitsProcessorList"
_HOOKS = {
    f"{_PROCESSORS}.check_kwargs": "self kwargs ...",
    f"{_PROCESSORS}.fill_defaults": "self int32_tensor ...",
    f"{_PROCESSORS}.prepare_tensor_args": "self requests_in_batch arg_storage ...",
    f"{_PROCESSORS}.__call__": "self input_ids scores logits_processor_args ...",
}
_NO_REQUEST = SamplingParams(seed=0, temperature=0)  # for empty slots, and the made-up requests of a warm-up
_BIAS_ROOM = 300
_SERVED = ("max_new_tokens", "eos_token_id", "suppress_tokens")
_HARMLESS = (
    *("do_sample", "use_cache", "cache_implementation", "compile_config", "continuous_batching_config"),
    *("pad_token_id", "bos_token_id", "transformers_version"),
)


def continuous_batching(model: Any, generation_config: Any = None, **kwargs: Any) -> Any:
    """`model.init_continuous_batching`, where each request is added with `params=`, its `SamplingParams`.

    A request gets the tokens that rowseed's `generate` gives it. `add_requests` takes a list of params. The
    manager shows a sampler no history, so penalties, DRY, the ban on n-grams and `min_tokens` are refused.

    Args:
        model: a transformers model that can generate.
        generation_config: as for `init_continuous_batching`. The model's own sampling settings do not apply.
        **kwargs: passed to `init_continuous_batching`.

    Returns:
        transformers' `ContinuousBatchingManager`, not yet started.

    Example:
        >>> from transformers import AutoModelForCausalLM, ContinuousBatchingConfig
        >>> from rowseed import SamplingParams
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> small = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        >>> manager = continuous_batching(model, continuous_batching_config=small)
        >>> manager.start()
        >>> manager.add_request([7454, 2402, 257, 640], max_new_tokens=4, params=SamplingParams(seed=1))
        'req_0'
        >>> manager.get_result(timeout=600).generated_tokens
        [618, 2726, 30303, 765]
        >>> manager.stop()
    """
    require_hooks("transformers", TESTED, _HOOKS)
    settings = Settings(model, {"generation_config": generation_config})
    if settings["cache_implementation"] == "paged":
        settings["cache_implementation"] = None
    refused = [*settings.take_over_sampling([]), *_unserved(settings, model)]
    config = settings.config or copy.deepcopy(model.generation_config)
    config.do_sample, config.repetition_penalty = False, 1.0
    for name in _SERVED:  # the manager, unlike `generate`, does not fall back on the model's
        setattr(config, name, settings[name])
    batching = kwargs.get("continuous_batching_config") or getattr(config, "continuous_batching_config", None)
    if getattr(batching, "return_logprobs", False):  # they would be those of the forcing scores
        refused.append("return_logprobs")
    if refused:
        raise ValueError(f"rowseed's continuous batching does not support {', '.join(refused)}")

    manager = model.init_continuous_batching(config, **kwargs)
    if manager.generation_config is not config:
        raise ValueError("the model has kept a manager: call its destroy_cached_continuous_batching_manager() first")
    manager.logit_processor = _Processors(manager)
    around(manager, "add_request")(functools.partial(_check_request, model.config.get_text_config().vocab_size))
    around(manager, "add_requests")(_add_each)
    return manager


def _unserved(settings: Settings, model: Any) -> list[str]:
    """The manager has neither histories nor stopping criteria, and ignores or fails on the settings that need them."""
    off = {**GenerationConfig._get_default_generation_params(), "max_length": model.generation_config.max_length}
    names = {*vars(GenerationConfig())} - {*_SERVED, *_HARMLESS, *IN_PARAMS, *WARPERS}
    return sorted(name for name in names if name[0] != "_" and settings[name] not in (None, False, [], off.get(name)))


def _add_each(add_requests: Callable[..., Any], inputs: Any, *args: Any, params: Any = None, **kwargs: Any) -> Any:
    pairs = zip(inputs, one_for_each_row(params, len(inputs)), strict=True)
    return [add_requests([ids], *args, params=own, **kwargs)[0] for ids, own in pairs]


def _check_request(vocab: int, add_request: Callable[..., Any], *args: Any, params: Any = None, **kwargs: Any) -> Any:
    """Here the caller gets the error. In the manager's thread it would only be logged, and put in the result."""
    if not isinstance(params, SamplingParams):
        raise TypeError(f"each request needs params=, a rowseed.SamplingParams, got {params!r}")
    if params.min_tokens or plan_of(params).work.needs & Need.HISTORY:
        raise ValueError("continuous batching has no history for a penalty, DRY, n-grams or min_tokens: use generate")
    if len(params.logit_bias) > _BIAS_ROOM or any(token >= vocab for token, _ in params.logit_bias):
        raise ValueError(f"logit_bias may name at most {_BIAS_ROOM} tokens, of the model's {vocab}")
    return add_request(*args, params=params, **kwargs)


class _Processors:
    """The manager's own processors, then the draw.

    A step may be replayed as a CUDA graph, so what differs by row travels in the manager's static int32 table, which
    has a column for each row. Its last three lines are the row's slot, offset and end token.
    """

    do_processing = True

    def __init__(self, manager: Any) -> None:
        self.before = manager.logit_processor
        self.tensors_required = self.before.tensors_required + 3
        # One step may run while the next is prepared. With room for both, the slot unused for longest is in neither.
        slots = 2 * manager.continuous_batching_config.max_requests_per_batch
        self.batch = SamplingBatch([_NO_REQUEST] * slots, manager.model.device, max_logit_bias=_BIAS_ROOM)
        self.slots: collections.OrderedDict[Any, int] = collections.OrderedDict(enumerate(range(slots)))

    def check_kwargs(self, kwargs: dict[str, Any], *rest: Any, **keywords: Any) -> None:
        self.before.check_kwargs({name: value for name, value in kwargs.items() if name != "params"}, *rest, **keywords)

    def fill_defaults(self, int32_tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        self.before.fill_defaults(int32_tensor, *args, **kwargs)
        int32_tensor[-3:] = 0

    def prepare_tensor_args(
        self, requests_in_batch: list[Any], arg_storage: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        self.before.prepare_tensor_args(requests_in_batch, arg_storage, *args, **kwargs)
        states = [request.state for request in requests_in_batch if request.has_new_token]
        # `position_offset` already counts this step's inputs.
        rows = [(self._slot(state), state.position_offset, min(state._eos_token_ids, default=0)) for state in states]
        arg_storage[-3:, : len(rows)] = torch.tensor(rows, dtype=torch.int32, device="cpu").view(-1, 3).T
        return arg_storage

    def _slot(self, state: Any) -> int:
        params = state.logit_processor_kwargs.get("params", _NO_REQUEST)
        if params not in self.slots:
            _, self.slots[params] = self.slots.popitem(last=False)
            self.batch[self.slots[params]] = params
            if self.batch.seed.is_cuda:  # the step runs on another stream
                torch.cuda.current_stream(self.batch.seed.device).synchronize()
        self.slots.move_to_end(params)
        return self.slots[params]

    def __call__(
        self, input_ids: Tensor, scores: Tensor, logits_processor_args: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not len(scores):  # a step that only reads prompts
            return scores
        scores = self.before(input_ids, scores, logits_processor_args, *args, **kwargs)
        slots, offsets, end_tokens = logits_processor_args[-3:, : len(scores)].long()
        return forcing(or_end_token(self.batch.sample(scores, offsets, slots), end_tokens), scores)
