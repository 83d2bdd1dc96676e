"""The last logits processor of rowseed's `generate`, which follows the rows through a model's decoding loops."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from rowseed import SamplingParams

from ._forcing import LazyForcing
from ._rows import Draw, Rows
from ._run import Run, current_run

Watcher = Callable[[Draw], None]


@dataclasses.dataclass(eq=False)
class Step(transformers.LogitsProcessor):
    """Starts anew with each run, since only then are the decoder's prompts known. Whisper makes one for each window."""

    params: list[SamplingParams]
    end_tokens: list[int]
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
        if len(input_ids) != len(self._params):
            self._keep(self._survivors(input_ids))

        draw = self._rows.draw(input_ids, scores)
        self._last = input_ids, draw.tokens
        if self.watch is not None:
            self.watch(draw)

        if not (self.keeps_scores if run.config is None else run.keeps_scores):
            return LazyForcing.of(draw.tokens, scores)
        reported = draw.batch.processed_logits(scores, draw.offset, history=draw.history)
        if self.renormalize:
            reported = reported.log_softmax(-1)
        if run.has_drafts or run.config is None:  # these loops keep copies, which `generate` replaces at the end
            self.scores[draw.length] = reported
            return LazyForcing.of(draw.tokens, scores)
        return LazyForcing.of(draw.tokens, scores, reported)

    def _start(self, run: Run) -> None:
        rows = list(range(len(self.params)))
        if self.unfinished is not None:
            rows = self.unfinished
            if len(run.prompts) == len(self.params):  # for a static cache, dummy rows fill the batch up
                rows = rows + rows[:1] * (len(self.params) - len(rows))
        if len(run.prompts) != len(rows):
            raise ValueError(f"the model decodes {len(run.prompts)} rows, but params gives {len(rows)}")
        if run.mask is not None and not run.mask[:, -1].all():
            raise ValueError('each row must end in a token of its prompt: set the tokenizer\'s padding_side="left"')
        self.run, self._params, self._mask = run, [self.params[row] for row in rows], run.prompt_mask()
        self._unseen = run.lengths() - self._mask.sum(1)  # the tokens that embeddings or a cache stand for
        for own, unseen in zip(self._params, self._unseen.tolist(), strict=True):
            if unseen > 0 and (name := _reader_of_the_prompt(own, run.config)):
                raise ValueError(f"{name} reads the prompt: pass all its ids too, beside the embeddings or the cache")
        self._keep(list(range(len(rows))))

    def _keep(self, places: list[int]) -> None:
        self._params = [self._params[place] for place in places]
        self._mask, self._unseen = self._mask[places], self._unseen[places]
        self._rows = Rows(self._params, self._mask, self.end_tokens, self._unseen)

    def _survivors(self, input_ids: Tensor) -> list[int]:
        """Where each row was at the last step, known by its tokens. Rows that are equal so far keep their order."""
        ids, tokens = getattr(self, "_last", (input_ids[:0], input_ids[:0, 0]))
        places: dict[tuple[int, ...], list[int]] = {}
        for place, row in enumerate(torch.cat([ids, tokens[:, None].to(ids)], 1).tolist()):
            places.setdefault(tuple(row), []).append(place)
        rows = [tuple(row) for row in input_ids.tolist()]
        if any(rows.count(row) != len(places.get(row, ())) for row in rows):
            raise ValueError(
                f"the model went from {len(self._params)} rows to {len(rows)}, and their tokens do not show "
                "whose seed each has: generate these prompts one at a time"
            )
        return [places[row].pop(0) for row in rows]


def _reader_of_the_prompt(params: SamplingParams, config: Any) -> str | None:
    reads = {
        "repetition_penalty": params.repetition_penalty != 1,
        "penalty_last_n": params.penalty_last_n and (params.frequency_penalty or params.presence_penalty),
        "dry_multiplier": params.dry_multiplier,
        "no_repeat_ngram_size": params.no_repeat_ngram_size or getattr(config, "no_repeat_ngram_size", None),
    }
    return next((name for name, is_on in reads.items() if is_on), None)
