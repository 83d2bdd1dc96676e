"""Some positions of a sample with their logits, drawn again as the run states or as a guess has it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from rowseed import History, SamplingBatch
from rowseed._core.constants import GREEDY_BELOW
from rowseed._core.requests import Need
from rowseed._requests.slots import plan_of

from .samples import Sample


class Guess(NamedTuple):
    """Another way in which a sample may have been drawn."""

    cause: str = ""
    detail: str = ""
    settings: Callable[[Sample], dict[str, Any]] = lambda sample: {}  # those that differ
    shift: Callable[[Sample], int] = lambda sample: 0  # of the offset


AS_STATED = Guess()


class Redrawn(NamedTuple):
    tokens: Tensor
    missed: Tensor  # whether the sample has another token
    margins: Tensor  # as in `audit_tokens`
    gaps: Tensor  # the same, but a temperature below 1 does not magnify them, so rounding gives them one size
    slack: Tensor  # how many times the usual chance of a miss an honest token has here
    leads: Tensor | None  # of the drawn tokens, if asked for


@dataclasses.dataclass
class Passage:
    sample: Sample
    positions: Tensor  # among the sample's tokens
    logits: Tensor

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Tensor | slice) -> "Passage":
        return Passage(self.sample, self.positions[rows], self.logits[rows])

    def redraw(self, guess: Guess = AS_STATED, with_leads: bool = False) -> Redrawn:
        sample, positions = self.sample, self.positions
        params = dataclasses.replace(sample.params, **guess.settings(sample))
        prompt, tokens = (positions.new_tensor(ids, dtype=torch.int32) for ids in (sample.prompt_tokens, sample.tokens))
        offsets, given = len(prompt) + positions + guess.shift(sample), tokens[positions].long()
        needs = plan_of(params).work.needs
        if not needs & Need.HISTORY:
            prompt = tokens = tokens[:0]
        earlier = tokens.where(torch.arange(len(tokens), device=tokens.device) < positions[:, None], -1)
        history = History(prompt.expand(len(self), -1), earlier)
        batch = SamplingBatch([params], self.logits.device, max_logit_bias=0)
        result = batch.audit_tokens(self.logits, given, offsets, positions * 0, history=history, with_leads=with_leads)
        slack = _coarseness(self.logits)
        if needs & Need.FILTERS:
            # Their edges lie among the likely tokens. One that crosses XTC's can also drop the token before it.
            slack = slack * (4 if params.xtc_probability else 2)
        margins, temperatures = result.margins.nan_to_num(torch.inf, torch.inf), cast(Tensor, result.temperatures)
        gaps = margins * temperatures.clamp(max=1).where(temperatures >= GREEDY_BELOW, 1)
        return Redrawn(result.tokens, result.tokens != given, margins, gaps, slack, result.leads)


def _coarseness(logits: Tensor) -> Tensor:
    """bfloat16's step doubles with a logit's size, so a model such as GPT-2, whose logits are near -100, rounds worse.

    The allowances hold for sizes below 32. Rounding in the layers does not grow with the size, hence the root.
    """
    exponents = logits.amax(1).float().frexp().exponent
    return 2 ** ((exponents - 5).clamp(0, 4) / 2)
