"""Draws a batch of samples from a model in this process. Importing this needs transformers."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from rowseed import History, SamplingBatch
from rowseed.integrations.transformers import generate

from .model import Model
from .samples import Sample
from .texts import text_of


def draw(model: Model, planned: Sequence[Sample], step: Callable[[int], None] = lambda count: None) -> list[Sample]:
    """Copies with their tokens. All must have the same limit and stops. `step` is told the number of tokens so far."""
    samples = [msgspec.structs.replace(sample, tokens=[], leads=[]) for sample in planned]
    device, width = model.network.device, max(len(sample.prompt_tokens) for sample in samples)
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
            if sample.finish is None:
                _add(model, sample, token, lead)
        return torch.tensor([sample.finish is not None for sample in samples], device=device)

    generate(
        model.network,
        prompts.clamp(min=0),
        list(batch),
        attention_mask=(prompts >= 0).long(),
        max_new_tokens=samples[0].max_new_tokens,
        pad_token_id=model.tokenizer.eos_token_id or 0,
        logits_processor=[keep_scores],
        stopping_criteria=[note_tokens],
    )
    for sample in samples:
        text = text_of(model.tokenizer, sample.prompt_tokens, sample.tokens)
        sample.text = text[: min((text.index(stop) for stop in sample.stop or () if stop in text), default=None)]
    return samples


def _add(model: Model, sample: Sample, token: int, lead: float) -> None:
    if token < 0:
        raise ValueError(f"{sample} has no token left to draw: its logits are NaN, or its settings ban them all")
    sample.tokens.append(token)
    sample.leads.append(round(lead, 4) if lead < torch.inf else None)  # type: ignore[union-attr]
    # A stop spans no more tokens than it has bytes. The others complete a character at the start.
    reach = max((len(stop.encode()) + 4 for stop in sample.stop or ()), default=1)
    before = (sample.prompt_tokens[-1:] + sample.tokens[:-reach])[-1:]
    if any(stop in text_of(model.tokenizer, before, sample.tokens[-reach:], True) for stop in sample.stop or ()):
        sample.finish = "stop"
    elif token in model.end_tokens:
        sample.finish = "end"
    elif len(sample.tokens) == sample.max_new_tokens:
        sample.finish = "length"
