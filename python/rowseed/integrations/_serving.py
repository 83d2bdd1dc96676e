"""What the serving engines share: their requests as `SamplingParams`, and the slots that hold those."""

from collections.abc import Iterable
from typing import Any

import torch

from rowseed import SamplingBatch, SamplingParams
from rowseed._core.requests import Need
from rowseed._requests.plan import plan_of

IDLE = SamplingParams(seed=0, temperature=0)  # for a slot with no request: the cheapest draw
_SAME_NAMES = "temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"


def translated(theirs: Any, **settings: Any) -> SamplingParams:
    """`theirs` is the engine's own `SamplingParams`, and `settings` are those that it spells in another way."""
    try:
        return SamplingParams(**{name: getattr(theirs, name) for name in _SAME_NAMES}, **settings)
    except TypeError as error:  # the engines take only a ValueError for a bad request
        raise ValueError(str(error)) from None


def needs(params: SamplingParams) -> int:
    """The bits of `Need`: 0 for a request that has nothing but a temperature, top-k, top-p and min-p."""
    return plan_of(params).work.needs


def refuse_hidden_prompt(params: SamplingParams) -> None:
    """For a prompt that came as embeddings. The engines make up its ids."""
    if params.repetition_penalty != 1 or params.penalty_last_n or needs(params) & Need.REPEATS:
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
