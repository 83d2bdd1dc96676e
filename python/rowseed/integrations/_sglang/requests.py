"""SGLang's requests in rowseed's slots, with their tokens so far.

SGLang keeps no table of tokens on the device, and with the overlap scheduler the host has not yet seen the latest. So
a prefill copies a request's tokens, and each draw writes its own on the device. All of it runs on the sampling stream.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from sglang.srt.runtime_context import get_spec
from sglang.srt.sampling.penalties import _MIN_NEW_TOKENS
from sglang.srt.sampling.sampling_params_pool import _deterministic, _seed
from sglang.srt.utils.device import async_h2d_tensor
from torch import Tensor

from rowseed import History, SamplingParams
from rowseed.integrations._hooks import Hooks
from rowseed.integrations._serving import IDLE, Slots

from . import translated

_SAMPLING = "sglang.srt.sampling"
_POOL, _INFO = f"{_SAMPLING}.sampling_params_pool", f"{_SAMPLING}.sampling_batch_info:SamplingBatchInfo"
HOOKS = Hooks({f"{_POOL}:_seed": "req deterministic", f"{_SAMPLING}.penalties:PenaltyRows": "... kinds"})
HOOKS.replace(f"{_POOL}:_any_row_with_seed", lambda *args, **kwargs: True)  # or it warns that drafts ignore seeds


@dataclasses.dataclass
class Launch:
    """One step's requests. It takes the place of SGLang's stage for the bias, and so reaches the sampler.

    With a stage in every step, SGLang also takes none of its short cuts round the sampler.
    """

    reqs: list[Any]
    prefill_rows: int

    def apply(self, *args: Any, **kwargs: Any) -> None:
        """The bias is part of the draw."""


@HOOKS.around(f"{_INFO}.set_launch_state", "self reqs rows ... num_prefill_rows")
def _take_over_stages(
    set_launch_state: Callable[..., None], info: Any, reqs: list[Any], rows: Any, *args: Any, **kwargs: Any
) -> None:
    """Of SGLang's penalties, only `min_new_tokens` is left."""
    kinds = rows.penalties and rows.penalties.kinds & _MIN_NEW_TOKENS
    left = dataclasses.replace(rows.penalties, kinds=kinds) if kinds else None
    launch = Launch([*reqs], kwargs["num_prefill_rows"])
    set_launch_state(info, reqs, rows._replace(penalties=left, logit_bias=launch), *args, **kwargs)


class Step(TypedDict):
    """The arguments of a method of `SamplingBatch`."""

    logits: Tensor
    offset: Tensor
    index: Tensor
    history: History | None


class Requests:
    """The slots are not SGLang's, which may number thousands: these grow with the requests that run at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.slots = device, Slots(1, device)
        # The same requests made greedy, if they report scores. Their processed logits have the edits and no filter.
        self.edits = Slots(1, device)
        self.slot_of: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.tokens = torch.zeros(1, 0, dtype=torch.int32, device=device)
        self.prompt_lengths = torch.zeros(1, dtype=torch.int32, device=device)
        self.reqs: list[Any] = []

    def admit(self, launch: Launch) -> None:
        reqs = launch.reqs
        if launch.prefill_rows or not reqs or reqs != self.reqs:
            for req in [req for req in self.slot_of if req.finished()]:
                del self.slot_of[req]
            taken = set(self.slot_of.values())
            self.slots.keep_only(taken)
            self.edits.keep_only(taken)
            free = (slot for slot in itertools.count() if slot not in taken)
            for row, req in enumerate(reqs):
                if row < launch.prefill_rows or req not in self.slot_of:
                    self._assign(req, self.slot_of[req] if req in self.slot_of else next(free))
            self.reqs, self.index = reqs, self.sent([self.slot_of[req] for req in reqs])
            self.end_token = min(next((req.eos_token_ids for req in reqs if req.eos_token_ids), [0]))
        self.longest = 0  # a bound on the rows' lengths once this step is done, if it keeps their tokens
        if self.slots.reads_history():
            per_step = get_spec().speculative_num_draft_tokens or 1
            self.longest = max((req.seqlen + (req.inflight_steps + 1) * per_step for req in reqs), default=0)
        self._make_room(self.longest + 1)

    def step(self, logits: Tensor, offset: Tensor, rows: Tensor | slice = slice(None)) -> Step:
        """`rows` says which of the launch's requests each row of the logits belongs to."""
        tables = self.tokens[:, : self.longest], self.prompt_lengths
        history = History.by_slot(*tables) if self.slots.reads_history() else None
        return Step(logits=logits, offset=offset, index=self.index[rows], history=history)

    def edited(self, step: Step) -> Tensor:
        """The logits after the bias and the penalties."""
        return self.edits.batch.processed_logits(**step) if self.edits.needs else step["logits"]

    def append(self, offset: Tensor, tokens: Tensor) -> None:
        """`tokens` is [requests, n]. One that SGLang does not keep is written over before any step reads it."""
        if self.longest:
            places = offset[:, None] + torch.arange(tokens.shape[1], device=self.device)
            self.tokens[self.index[:, None], places.clamp_(max=self.longest)] = tokens.int()

    def _assign(self, req: Any, slot: int) -> None:
        seed = _seed(req, _deterministic())  # the same on every rank
        self.slot_of[req] = slot
        self.slots.assign(slot, params := translated(req.sampling_params, seed))
        self.edits.assign(slot, _greedy(params) if req.return_logprob and slot in self.slots.needs else IDLE)
        if slot in self.slots.needs:
            sent = self.sent([len(req.origin_input_ids), *req.origin_input_ids, *req.output_ids])
            self._make_room(len(sent))
            self.prompt_lengths[slot], self.tokens[slot, : len(sent) - 1] = sent[0], sent[1:]

    def _make_room(self, longest: int) -> None:
        rows, has = len(self.slots.batch) - len(self.tokens), self.tokens.shape[1]
        columns = max(longest - has, has) if longest > has else 0  # it at least doubles, so growing is rare
        if rows or columns:
            self.tokens = torch.nn.functional.pad(self.tokens, (0, columns, 0, rows))
            self.prompt_lengths = torch.nn.functional.pad(self.prompt_lengths, (0, rows))

    def sent(self, values: list[int]) -> Tensor:
        sent: Tensor = async_h2d_tensor(torch.tensor(values, dtype=torch.int32, device="cpu"), self.device)
        return sent


def _greedy(params: SamplingParams) -> SamplingParams:
    order = None if params.samplers is None else tuple(dict.fromkeys([*params.samplers, "temperature"]))
    return dataclasses.replace(params, temperature=0, dynatemp_range=0, samplers=order)


_requests_on = functools.cache(Requests)


def admitted(info: Any, device: torch.device) -> Requests:
    """The process's requests, ready for the step of this `SamplingBatchInfo`."""
    requests = _requests_on(device)
    requests.admit(info.logit_bias)
    return requests
