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
from .samples import Key, Sample, common

_TRIAL_TOKENS = 512


class Local:
    """A `Drawer`. A batch runs whole even if some of it is stored, so its logits are those of an unbroken run."""

    def __init__(self, model: Model, batch_size: int) -> None:
        self.model, self.batch_size = model, batch_size

    def draw(self, planned: list[Sample], done: Set[Key]) -> Iterator[list[Sample]]:
        with _terminal.bar("Sampling", len(planned), len(done)) as advance:
            for batch in self._batches(planned):
                if any(sample.key not in done for sample in batch):
                    drawn = draw(self.model, batch, lambda count: advance(0, f", token {count}"))
                    yield (new := [sample for sample in drawn if sample.key not in done])
                    advance(len(new))

    def trial(self, planned: list[Sample], stored: Mapping[Key, list[int]]) -> str | None:
        """The first stored batch, and then the last ones. Every token has to agree."""
        first, *others = [batch for batch in self._batches(planned) if any(it.key in stored for it in batch)]
        compared = 0
        for number, batch in enumerate([first, *reversed(others)]):
            if number > 1 and compared >= _TRIAL_TOKENS:
                break
            for sample in draw(self.model, batch):
                if (tokens := stored.get(sample.key, sample.tokens)) != sample.tokens:
                    return f"drawn again, {sample} parts from the stored one at token {common(tokens, sample.tokens)}"
                compared += len(stored.get(sample.key, ()))
        return None

    def _batches(self, planned: list[Sample]) -> Iterator[list[Sample]]:
        return (planned[start : start + self.batch_size] for start in range(0, len(planned), self.batch_size))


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
                sample.leads.append(round(lead, 4) if lead < torch.inf else None)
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
