"""rowseed as a logits processor, for the releases of vLLM whose sampler cannot be replaced.

vLLM runs it after the bias, bad words and grammars, but before its own penalties, temperature and filters. So it does
those three itself, draws, and leaves only the drawn token in the row, which none of vLLM's later stages can change.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor, MoveDirectionality

import rowseed
from rowseed import SamplingBatch, SamplingParams
from rowseed._core.constants import GREEDY_BELOW
from rowseed.integrations._hooks import around, filter_order, require_hooks

from . import FILTER_ORDER, TESTED, end_token

DIFFERENCES = (
    "This vLLM is older than 0.34, so rowseed runs as a logits processor of the V1 model runner. Seeded requests get "
    "the same tokens as in later releases. Unseeded requests and log-probabilities stay vLLM's, and vLLM's own sampler "
    "still runs, so a step is slower than without rowseed."
)
_HOOKS = {
    "vllm.engine.arg_utils:EngineArgs.create_model_config": "self",
    "vllm.sampling_params:SamplingParams.eos_token_id": None,
}
_UNSEEDED = SamplingParams(seed=0, temperature=0)  # the cheapest draw, since its token is not used


def install() -> None:
    require_hooks("vllm", TESTED, _HOOKS)
    from vllm.engine.arg_utils import EngineArgs

    if os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0") != "0":
        raise ValueError("before vLLM 0.34, rowseed needs the V1 model runner: unset VLLM_USE_V2_MODEL_RUNNER")
    around(EngineArgs, "create_model_config")(_add_processor)


def _add_processor(create: Callable[..., Any], args: Any) -> Any:
    """In the config and not by an entry point, or async scheduling would not fill in the requests' latest tokens."""
    model = create(args)
    if model.runner_type == "generate":
        # vLLM runs no custom processor on drafts, and shows none the length of a prompt that came as embeddings.
        if refused := [name for name in ("speculative_config", "enable_prompt_embeds") if getattr(args, name)]:
            raise ValueError(f"rowseed needs vLLM 0.34 or later for {', '.join(refused)}")
        model.logits_processors = [*(model.logits_processors or ()), f"{__name__}:{RowseedProcessor.__name__}"]
    return model


def serves(runner: Any) -> bool:
    """Whether a model runner has the processor last, where no other can undo its choice."""
    processors = getattr(getattr(runner, "input_batch", None), "logitsprocs", None)
    return processors is not None and _ours(processors) is not None


def _ours(processors: Any) -> "RowseedProcessor | None":
    return next((last for last in processors.non_argmax_invariant[-1:] if isinstance(last, RowseedProcessor)), None)


def _translated(params: Any) -> SamplingParams:
    if params.seed is None:
        return _UNSEEDED
    names = ("seed", "temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
    same = {name: getattr(params, name) for name in names}
    return SamplingParams(**same, top_k=max(params.top_k, 0), filter_order=filter_order(FILTER_ORDER))


class _Request(NamedTuple):
    params: SamplingParams
    end_token: int
    prompt: list[int]
    output: list[int]  # vLLM's own list, which grows

    @property
    def is_penalised(self) -> bool:
        params = self.params
        return bool(params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty)


class RowseedProcessor(LogitsProcessor):
    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        _translated(sampling_params)  # here it fails one request; in a worker it would stop the engine

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self.device, self.pins = device, is_pin_memory
        self.mode: str = vllm_config.model_config.logprobs_mode
        self.by_row: dict[int, _Request] = {}
        self.batch: SamplingBatch | None = None  # None while no request is seeded
        self.reported: Tensor | None = None
        if self.mode.startswith("processed"):
            require_hooks("vllm", TESTED, {"vllm.v1.sample.sampler:Sampler.sample": None})
            from vllm.v1.sample.sampler import Sampler

            around(Sampler, "sample")(_report_unforced)

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        if batch_update is None:
            return
        for row in batch_update.removed:
            self.by_row.pop(row, None)
        for row, params, prompt, output in batch_update.added:
            self.by_row[row] = _Request(_translated(params), end_token(params), prompt, output)
        for source, target, direction in batch_update.moved:
            moved = self.by_row.pop(source)
            if direction == MoveDirectionality.SWAP:
                self.by_row[source] = self.by_row[target]
            self.by_row[target] = moved

        self.requests = requests = [self.by_row[row] for row in range(batch_update.batch_size)]
        self.batch = None
        if seeded := [row for row, request in enumerate(requests) if request.params is not _UNSEEDED]:
            self.batch = SamplingBatch([request.params for request in requests], self.device, max_logit_bias=0)
            self.seeded = self._table([seeded])[0]
            self.end_tokens = self._table([[request.end_token for request in requests]])[0]
            self.prompts = self._table([r.prompt if r.params.repetition_penalty != 1 else () for r in requests])

    def apply(self, logits: Tensor) -> Tensor:
        if self.batch is None:
            return logits
        requests, seeded = self.requests, self.seeded
        outputs = self._table([request.output if request.is_penalised else () for request in requests])
        offsets = self._table([[len(request.prompt) + len(request.output) for request in requests]])[0]
        tokens = self.batch.sample(logits, offsets, history=rowseed.History(self.prompts, outputs))
        tokens = torch.where(tokens == rowseed.NO_TOKEN, self.end_tokens, tokens)

        if self.mode.startswith("processed"):
            settings = self.batch._before_the_draw(logits, self.prompts, outputs, offsets)
            del settings["seed"], settings["offset"]
            # vLLM reports a greedy request's scores unscaled, and has already turned its filters off.
            settings["temperature"] = torch.where(settings["temperature"] < GREEDY_BELOW, 1.0, settings["temperature"])
            scaled = (rowseed.filter_logits(**settings) / settings["temperature"][:, None])[seeded]
            if self.mode == "processed_logprobs":
                scaled = scaled.log_softmax(-1).nan_to_num_(-torch.inf, None, -torch.inf)  # JSON has no NaN
            self.reported = scaled
        return logits.index_fill_(0, seeded, -torch.inf).index_put_((seeded, tokens[seeded]), logits.new_zeros(()))

    def _table(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """The rows on the device, padded with -1. The copy does not wait for the forward pass."""
        table = torch.full((len(rows), max(map(len, rows))), -1, device="cpu", pin_memory=self.pins)
        for line, row in zip(np.asarray(table), rows, strict=True):
            line[: len(row)] = row
        return table.to(self.device, non_blocking=True)


def _report_unforced(sample: Callable[..., Any], sampler: Any, logits: Tensor, metadata: Any, *rest: Any) -> Any:
    """vLLM would report the forced rows, where the drawn token has all the probability."""
    tokens, processed = sample(sampler, logits, metadata, *rest)
    if (ours := _ours(metadata.logitsprocs)) is not None:
        reported, ours.reported = ours.reported, None
        if processed is not None and reported is not None:
            processed[ours.seeded] = reported
    return tokens, processed
