"""rowseed as a logits processor, for the releases of vLLM whose sampler cannot be replaced.

vLLM runs it after the bias, bad words and grammars, but before its own penalties, temperature and filters. So it does
those three itself, draws, and leaves only the drawn token in the row, which none of vLLM's later stages can change.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor, MoveDirectionality

from rowseed import History, SamplingParams
from rowseed.integrations._end_token import or_end_token
from rowseed.integrations._hooks import Hooks
from rowseed.integrations._serving import IDLE, Slots

from . import end_token, translated

HOOKS = Hooks({"vllm.sampling_params:SamplingParams.eos_token_id": None})


@HOOKS.around("vllm.engine.arg_utils:EngineArgs.create_model_config")
def _add_processor(create: Callable[..., Any], args: Any, *rest: Any, **keywords: Any) -> Any:
    """In the config and not by an entry point, or async scheduling would not fill in the requests' latest tokens."""
    model = create(args, *rest, **keywords)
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


class _Request(NamedTuple):
    params: SamplingParams  # IDLE for an unseeded request, whose token is left to vLLM
    end_token: int
    prompt: list[int]
    output: list[int]  # vLLM's own list, which grows


class RowseedProcessor(LogitsProcessor):
    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self.device, self.pins = device, is_pin_memory
        self.mode: str = vllm_config.model_config.logprobs_mode
        self.by_row: dict[int, _Request] = {}
        self.slots = Slots(vllm_config.scheduler_config.max_num_seqs, device)  # a row's slot has its number
        self.seeded = self._table([()])[0]
        self.reported: Tensor | None = None

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        if batch_update is None:
            return
        for row in batch_update.removed:
            self.by_row.pop(row, None)
        for row, params, prompt, output in batch_update.added:
            ours = IDLE if params.seed is None else translated(params, params.seed, None)  # vLLM has added the bias
            self.by_row[row] = _Request(ours, end_token(params), prompt, output)
        for source, target, direction in batch_update.moved:
            moved = self.by_row.pop(source)
            if direction == MoveDirectionality.SWAP:
                self.by_row[source] = self.by_row[target]
            self.by_row[target] = moved

        self.requests = requests = [self.by_row[row] for row in range(batch_update.batch_size)]
        for row, request in enumerate(requests):
            self.slots.assign(row, request.params)
        self.slots.keep_only(range(len(requests)))
        self.seeded = self._table([[row for row, request in enumerate(requests) if request.params is not IDLE]])[0]
        self.rows, self.end_tokens = self._table([range(len(requests)), [request.end_token for request in requests]])
        self.prompts = self._table([r.prompt if row in self.slots.needs else () for row, r in enumerate(requests)])

    def apply(self, logits: Tensor) -> Tensor:
        if not len(seeded := self.seeded):
            return logits
        requests, batch = self.requests, self.slots.batch
        outputs = self._table([r.output if row in self.slots.needs else () for row, r in enumerate(requests)])
        offsets = self._table([[len(request.prompt) + len(request.output) for request in requests]])[0]
        history = History(self.prompts, outputs)
        tokens = or_end_token(batch.sample(logits, offsets, self.rows, history=history), self.end_tokens)

        if self.mode.startswith("processed"):
            scaled = batch.processed_logits(logits, offsets, self.rows, history=history)[seeded]
            if self.mode == "processed_logprobs":
                scaled = scaled.log_softmax(-1).nan_to_num_(-torch.inf, None, -torch.inf)  # JSON has no NaN
            self.reported = scaled
        return logits.index_fill_(0, seeded, -torch.inf).index_put_((seeded, tokens[seeded]), logits.new_zeros(()))

    def _table(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """The rows on the device, padded with -1. The copy does not wait for the forward pass."""
        table = torch.full((len(rows), max(map(len, rows), default=0)), -1, device="cpu", pin_memory=self.pins)
        for line, row in zip(np.asarray(table), rows, strict=True):
            line[: len(row)] = row
        return table.to(self.device, non_blocking=True)


@HOOKS.around("vllm.v1.sample.sampler:Sampler.sample", "self logits sampling_metadata ...")
def _report_unforced(
    sample: Callable[..., Any], sampler: Any, logits: Tensor, metadata: Any, *args: Any, **kwargs: Any
) -> Any:
    """vLLM would report the forced rows, where the drawn token has all the probability."""
    tokens, processed = sample(sampler, logits, metadata, *args, **kwargs)
    if (ours := _ours(metadata.logitsprocs)) is not None:
        reported, ours.reported = ours.reported, None
        if processed is not None and reported is not None:
            processed[ours.seeded] = reported
    return tokens, processed
