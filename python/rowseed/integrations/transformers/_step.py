"""The last logits processor of rowseed's `generate`, which follows the rows through a model's decoding loops."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import rowseed
from rowseed import SamplingParams
from rowseed._core.constants import GREEDY_BELOW

from ._forcing import LazyForcing
from ._processor import RowseedLogitsProcessor
from ._run import Run, current_run

_READ_PROMPTS = {"repetition_penalty": 1, "dry_multiplier": 0, "no_repeat_ngram_size": 0}


class Draw(NamedTuple):
    """One step of all the rows. `rowseed.sample(logits, seed, offset, **settings)` gave `tokens`."""

    length: int  # of the ids before it. A verified position comes after the drafts of that length.
    scores: Tensor  # before the bias and the penalties
    tokens: Tensor  # with the end token where there is none
    logits: Tensor
    seed: Tensor
    offset: Tensor
    settings: dict[str, Any]


Watcher = Callable[[Draw], None]


@dataclasses.dataclass(eq=False)
class Step(transformers.LogitsProcessor):
    """Starts anew with each run, since only then are the decoder's prompts known. Whisper makes one for each window."""

    params: list[SamplingParams]
    end_token: int = 0
    mask: Tensor | None = None  # of the prompts, for a model with a decoding loop of its own
    renormalize: bool = False
    keeps_scores: bool = False
    watch: Watcher | None = None

    def __post_init__(self) -> None:
        self.run: Run | None = None
        self.unfinished: list[int] | None = None  # the rows of the next run, where the model says which they are
        self.scores: dict[int, Tensor] = {}  # by length, so that the verified position replaces its drafts

    def __deepcopy__(self, memo: Any) -> "Step":
        return self  # PEFT's prompt tuning copies generate's arguments

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        run = current_run() or self.run or Run(None, input_ids, self.mask)
        if self.run is None or run.config is not self.run.config:
            self._start(run)
        if len(input_ids) != len(self._rows):
            self._keep(self._survivors(input_ids))

        keywords = self._processor._before_the_draw(input_ids, scores, self._unseen.to(scores.device))
        tokens = self._processor._draw(keywords)
        self._last = input_ids, tokens
        logits, seed, offset = map(keywords.pop, ("logits", "seed", "offset"))
        draw = Draw(input_ids.shape[1], scores, tokens, logits, seed, offset, keywords)
        if self.watch is not None:
            self.watch(draw)

        keeps_scores = self.keeps_scores if run.config is None else run.keeps_scores
        if not keeps_scores:
            return LazyForcing.of(tokens, scores)
        reported = _reported(draw).log_softmax(-1) if self.renormalize else _reported(draw)
        if run.has_drafts or run.config is None:  # these loops keep copies, which `generate` replaces at the end
            self.scores[input_ids.shape[1]] = reported
            return LazyForcing.of(tokens, scores)
        return LazyForcing.of(tokens, scores, reported)

    def _start(self, run: Run) -> None:
        rows = list(range(len(self.params)))
        if self.unfinished is not None:
            rows = self.unfinished
            if len(run.prompts) == len(self.params):  # for a static cache, dummy rows fill the batch up
                rows = rows + rows[:1] * (len(self.params) - len(rows))
        if len(run.prompts) != len(rows):
            raise ValueError(f"the model decodes {len(run.prompts)} rows, but params gives {len(rows)}")
        self.run, self._rows, self._mask = run, rows, run.prompt_mask()
        self._unseen = run.lengths() - self._mask.sum(1)  # the tokens that embeddings or a cache stand for
        asked = [
            name for name, off in _READ_PROMPTS.items() if any(getattr(self.params[row], name) != off for row in rows)
        ]
        if asked and self._unseen.any():
            warnings.warn(f"{asked[0]} counts only those tokens of a prompt that come as ids", stacklevel=1)
        self._keep(list(range(len(rows))))

    def _keep(self, places: list[int]) -> None:
        self._rows = [self._rows[place] for place in places]
        self._mask, self._unseen = self._mask[places], self._unseen[places]
        params = [self.params[row] for row in self._rows]
        self._processor = RowseedLogitsProcessor(params, self._mask, eos_token_id=self.end_token)

    def _survivors(self, input_ids: Tensor) -> list[int]:
        """Where each row was at the last step, known by its tokens. Rows that are equal so far keep their order."""
        ids, tokens = getattr(self, "_last", (input_ids[:0], input_ids[:0, 0]))
        places: dict[tuple[int, ...], list[int]] = {}
        for place, row in enumerate(torch.cat([ids, tokens[:, None].to(ids)], 1).tolist()):
            places.setdefault(tuple(row), []).append(place)
        rows = [tuple(row) for row in input_ids.tolist()]
        if any(rows.count(row) != len(places.get(row, ())) for row in rows):
            raise ValueError(
                f"the model went from {len(self._rows)} rows to {len(rows)}, and their tokens do not show "
                "whose seed each has: generate these prompts one at a time"
            )
        return [places[row].pop(0) for row in rows]


def _reported(draw: Draw) -> Tensor:
    """The logits over the temperature, with -inf outside the kept set. Greedy rows stay as they are."""
    temperature = draw.settings["temperature"][:, None]
    return torch.where(
        temperature < GREEDY_BELOW, draw.logits, rowseed.filter_logits(draw.logits, **draw.settings) / temperature
    )
