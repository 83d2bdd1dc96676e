"""Draws samples from a model in this process. Importing this needs transformers."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import msgspec
import torch
from torch import Tensor

from rowseed import History, SamplingBatch, _terminal
from rowseed.integrations.transformers import generate

from .ends import Ends
from .forward import forget_earlier_texts
from .model import Model
from .samples import Key, Sample, common, stored_lead

_TRIAL_TOKENS = 512
# A batch's limits where no size is given. The second counts padding and new tokens, and bounds the memory.
_MOST_ROWS, _MOST_TOKENS = 32, 16_384
_CHEAP_PADDING = 32  # tokens a row, which take less time than a batch saves in a few steps


class Local:
    """A `Drawer`. Only a batch-invariant model may have no `batch_size`, and its batches then suit the prompts."""

    def __init__(self, model: Model, batch_size: int | None) -> None:
        self.model, self.batch_size = model, batch_size

    def draw(self, planned: list[Sample], done: Set[Key]) -> Iterator[list[Sample]]:
        with _terminal.bar("Sampling", len(planned), len(done)) as advance:
            for batch in self._batches(planned, lambda sample: sample.key not in done):
                drawn = draw(self.model, batch, lambda count: advance(0, f", token {count}"))
                yield (new := [sample for sample in drawn if sample.key not in done])
                advance(len(new))

    def trial(self, planned: list[Sample], stored: Mapping[Key, list[int]]) -> str | None:
        """The first stored batch, and then the last ones. Every token has to agree."""
        first, *others = self._batches(planned, lambda sample: sample.key in stored)
        compared = 0
        for number, batch in enumerate([first, *reversed(others)]):
            if number > 1 and compared >= _TRIAL_TOKENS:
                break
            for sample in draw(self.model, batch):
                if (tokens := stored.get(sample.key, sample.tokens)) != sample.tokens:
                    return f"drawn again, {sample} parts from the stored one at token {common(tokens, sample.tokens)}"
                compared += len(stored.get(sample.key, ()))
        return None

    def _batches(self, planned: list[Sample], is_wanted: Callable[[Sample], bool]) -> list[list[Sample]]:
        """Where the logits depend on the batch, it runs whole, so that they are those of an unbroken run."""
        batches: list[list[Sample]] = []
        for sample in planned if self.model.source.batch_size else filter(is_wanted, planned):
            if batches and self._can_join(batches[-1], sample):
                batches[-1].append(sample)
            else:
                batches.append([sample])
        return [batch for batch in batches if any(map(is_wanted, batch))]

    def _can_join(self, batch: list[Sample], sample: Sample) -> bool:
        if self.batch_size is not None:
            return len(batch) < self.batch_size
        lengths, new = [len(it.prompt_tokens) for it in (*batch, sample)], sample.max_new_tokens or 0
        rows, width = len(lengths), max(lengths)
        pays = width - sum(lengths) / rows <= max(new, _CHEAP_PADDING)
        return pays and rows <= _MOST_ROWS and rows * (width + new) <= _MOST_TOKENS


def draw(model: Model, planned: Sequence[Sample], step: Callable[[int], None] = lambda count: None) -> list[Sample]:
    """Copies with their tokens. All must have the same limit and stops. `step` is told the number of tokens so far."""
    width, limit = max(len(sample.prompt_tokens) for sample in planned), planned[0].max_new_tokens or 0
    if len(planned) > 1 and model.context.is_past_the_switch(width + limit - 1):  # one row would switch all the others
        return [draw(model, [sample], step)[0] for sample in planned]
    samples = [msgspec.structs.replace(sample, tokens=[], leads=[]) for sample in planned]
    device, ends = model.network.device, Ends(model.tokenizer, samples[0].stop or [])
    prompts = torch.tensor([[-1] * (width - len(it.prompt_tokens)) + it.prompt_tokens for it in samples], device=device)
    batch, scores = SamplingBatch([sample.params for sample in samples], device), torch.empty(0)

    def keep_scores(ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal scores
        return (scores := logits)

    def note_tokens(ids: Tensor, *unused: Any, **also_unused: Any) -> Tensor:
        step(ids.shape[1] - width)
        before = ids[:, width:-1]
        offsets, history = (prompts >= 0).sum(1) + before.shape[1], History(prompts, before)
        drawn: Any = batch.audit_tokens(scores, ids[:, -1], offsets, history=history, with_leads=True)
        for sample, token, lead in zip(samples, drawn.tokens.tolist(), drawn.leads.tolist(), strict=True):
            if sample.finish is None and sample.leads is not None:
                if token < 0:
                    raise ValueError(f"{sample} has no token to draw: its logits are NaN, or its settings ban them all")
                sample.leads.append(stored_lead(lead))
                ends.add(sample, token)
        return torch.tensor([sample.finish is not None for sample in samples], device=device)

    forget_earlier_texts(model)
    generate(
        model.network,
        prompts.clamp(min=0),
        list(batch),
        attention_mask=(prompts >= 0).long(),
        max_new_tokens=limit,
        eos_token_id=samples[0].end_tokens or None,
        pad_token_id=min(samples[0].end_tokens or [0]),
        logits_processor=[keep_scores],
        stopping_criteria=[note_tokens],
    )
    for sample in samples:
        if sample.finish is None:  # a record has left the generation config in force, and that ended it
            ends.finish(sample, "end")
    return samples
