"""What the serving engines share: their requests as `SamplingParams`, and the slots that hold those."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from rowseed import SamplingBatch, SamplingParams
from rowseed._core.requests import Need
from rowseed._requests.samplers import FIELD_OF
from rowseed._requests.slots import plan_of

from ._hooks import filter_order

IDLE = SamplingParams(seed=0, temperature=0)  # for a slot with no request: the cheapest draw
_SAME_NAMES = "temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"
# The fields that the engines' own requests have.
_THEIRS = {*_SAME_NAMES, "seed", "top_k", "logit_bias", "min_tokens", "end_tokens"}


def other_settings(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    """rowseed's keys among a request's `vllm_xargs` or `custom_params`. The rest may be a custom processor's."""
    return {name: value for name, value in (extra or {}).items() if name in FIELD_OF and value is not None}


def translated(theirs: Any, settings: dict[str, Any], extra: Any, order: str, *, is_greedy: bool) -> SamplingParams:
    """`theirs` is the engine's own `SamplingParams`, and `settings` are those that it spells in another way."""
    others = other_settings(extra)
    fields = {FIELD_OF[name] for name in others}
    if misplaced := [name for name in others if FIELD_OF[name] in _THEIRS]:
        raise ValueError(
            f"{misplaced[0]} is a setting of the engine's own request: give it there, not among the extra ones"
        )
    if is_greedy and any(value for name, value in others.items() if FIELD_OF[name] in ("samplers", "dynatemp_range")):
        raise ValueError("the engine drops a greedy request's filters, so it cannot have samplers or dynatemp_range")
    settings = settings | {name: getattr(theirs, name) for name in _SAME_NAMES}
    if not fields & {"samplers", "filter_order"}:
        settings["filter_order"] = filter_order(order)
    return SamplingParams.from_openai(others, **settings)


def needs(params: SamplingParams) -> int:
    """The bits of `Need`: 0 for a request that has nothing but a temperature, top-k, top-p and min-p."""
    return plan_of(params).work.needs


def check_request(params: SamplingParams, vocab_size: int, *, has_embeddings: bool) -> None:
    if params.dry_breakers and params.dry_breakers[-1] >= vocab_size:
        raise ValueError(f"dry_breakers must be ids below {vocab_size}, got {params.dry_breakers[-1]}")
    # The engines make up the ids of a prompt that came as embeddings.
    if has_embeddings and (params.repetition_penalty != 1 or params.penalty_last_n or needs(params) & Need.REPEATS):
        raise ValueError("a repetition penalty, DRY or a ban on n-grams needs the prompt's ids, not its embeddings")


class Slots:
    """A `SamplingBatch` that grows to fit any request."""

    def __init__(self, count: int, device: torch.device | str) -> None:
        self.batch, self.device = SamplingBatch([IDLE] * count, device), device
        self.needs: dict[int, int] = {}  # of the slots that have any

    def assign(self, slot: int, params: SamplingParams) -> None:
        count = len(self.batch)
        if slot < count and self.batch[slot] is params:
            return
        self.needs.pop(slot, None)
        if bits := needs(params):
            self.needs[slot] = bits
        try:
            self.batch[slot] = params
        except (IndexError, ValueError):  # no such slot, or no room for its bias. A new batch waits for the device.
            held = [*self.batch, *[IDLE] * (0 if slot < count else 2 * slot - count)]
            self.batch = SamplingBatch([*held[:slot], params, *held[slot + 1 :]], self.device)

    def keep_only(self, slots: Iterable[int]) -> None:
        """A step prepares for the work of every slot, so a request that has ended must not leave its own behind."""
        for slot in self.needs.keys() - slots if self.needs else ():
            self.assign(slot, IDLE)

    def reads_history(self) -> bool:
        return any(bits & Need.HISTORY for bits in self.needs.values())
