"""Plain torch, as engines have done it: sort, softmax, and one `torch.Generator` for each row."""

import math

import torch
from torch import Tensor

from rowseed import SamplingBatch, SamplingParams

from ..timing import ColdLogits, Contender, Sampler

NAME = "torch"


def contender(params: list[SamplingParams], device: torch.device) -> Contender:
    """Skips each step that no row needs."""
    column = {name: table[:, None] for name, table in SamplingBatch(params, device).settings.items()}
    greedy = column["temperature"] == 0
    temperature = column["temperature"].masked_fill(greedy, 1)
    top_k = column["top_k"].masked_fill(column["top_k"] == 0, 1 << 30)
    top_p = column["top_p"].masked_fill(column["top_p"] >= 1, math.inf)
    generators = [torch.Generator(device).manual_seed(row.seed) for row in params]
    greedy_rows = sum(row.temperature == 0 for row in params)
    has_top_k, has_top_p = any(row.top_k > 0 for row in params), any(row.top_p < 1 for row in params)
    has_min_p = any(row.min_p > 0 for row in params)

    def sample(logits: Tensor) -> Tensor:
        if greedy_rows == len(params):
            return logits.argmax(-1)
        scores, order = logits / temperature, None
        if has_top_k or has_top_p:
            scores, order = scores.sort(descending=True)
        if has_top_k:
            scores.masked_fill_(torch.arange(scores.shape[1], device=device) >= top_k, -math.inf)
        probabilities = scores.softmax(-1)
        if has_top_p:
            probabilities.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, 0)
        if has_min_p:
            probabilities.masked_fill_(probabilities < column["min_p"] * probabilities.amax(-1, keepdim=True), 0)
        noise = torch.empty_like(probabilities)
        for row, generator in zip(noise, generators, strict=True):
            row.exponential_(generator=generator)  # what multinomial does, without its checks and their syncs
        tokens = probabilities.div_(noise).argmax(-1, keepdim=True)
        tokens = tokens if order is None else order.gather(1, tokens)
        return (torch.where(greedy, logits.argmax(-1, keepdim=True), tokens) if greedy_rows else tokens)[:, 0]

    return sample


def sampler(cold: ColdLogits, params: list[SamplingParams], rows: int) -> Sampler:
    """Times the first `rows` rows, and scales that to the batch: on a CPU, a whole batch takes many seconds."""
    timed = params[:rows]
    sample = contender(timed, cold.device)
    part = cold.sampler(lambda logits: sample(logits[:rows]))
    return lambda: part() * len(params) / len(timed)
