"""The methods of `Backend`, a chunk of rows at a time."""

import math

import torch
from torch import Tensor

from rowseed._core import constants
from rowseed._core.batch import CUT_ID, CUT_LOGIT, MAX_LOGIT, MEAN_GAP, NO_TOKEN, SCALE, Batch, Outputs
from rowseed._core.bitmasks import pack_bits

from . import stream
from .narrowing import narrow as narrow
from .penalties import apply_penalties as apply_penalties
from .repeats import penalise_repeats as penalise_repeats
from .rows import Distribution, Rows, chunks, live_logits, numbers_of


def offers(operation: str) -> bool:
    return operation != "step"


def run(batch: Batch, outputs: Outputs, rows_of: type[Rows] = Rows) -> None:
    for chunk in chunks(batch.logits):
        rows = rows_of(batch, chunk)
        if batch.scored is not None and outputs.margins is not None:
            results = _audit(rows, batch.scored[chunk].long())
        elif batch.scored is not None:
            results = _scores(rows, batch.mode, batch.scored[chunk].long(), outputs.entropy is not None)
        elif outputs.top_tokens is not None:
            results = _drawn(rows, batch.mode, outputs.top_tokens.shape[1])
        elif outputs.tokens is not None:
            results = Outputs(tokens=rows.token)
        elif outputs.counts is not None:
            results = Outputs(counts=rows.count)
        elif outputs.mask is not None:
            results = Outputs(mask=pack_bits(rows.kept))
        else:
            results = Outputs(filtered=torch.where(rows.kept, batch.logits[chunk], -math.inf))
        place = chunk if batch.drafts is not None or outputs.scores is not None else numbers_of(chunk, batch.logits)
        for output, result in zip(outputs, results, strict=True):
            if output is not None and result is not None:
                output[place] = result.reshape(output[place].shape)
    if batch.drafts is not None and outputs.tokens is not None and outputs.accepted is not None:
        accept_drafts(batch.drafts.long(), outputs.tokens, outputs.accepted)


def accept_drafts(drafts: Tensor, tokens: Tensor, accepted: Tensor) -> None:
    refused = (drafts < 0) | (drafts != tokens[:, :-1])
    accepted[:] = (refused.long().cumsum(1) == 0).sum(1)
    tokens.masked_fill_(torch.arange(tokens.shape[1], device=tokens.device) > accepted[:, None], NO_TOKEN)


def _drawn(rows: Rows, mode: int, top_n: int) -> Outputs:
    distribution, drawn, best = Distribution(rows, mode), rows.token.clamp(min=0), rows.first_tokens(top_n)
    return Outputs(
        tokens=rows.token,
        logprobs=distribution.logprobs(drawn),
        ranks=torch.where(rows.has_token, rows.rank_from_one(drawn), NO_TOKEN),
        top_tokens=torch.where(distribution.counted.gather(-1, best), best, NO_TOKEN),
        top_logprobs=distribution.logprobs(best),
    )


def _audit(rows: Rows, ids: Tensor) -> Outputs:
    vocab = rows.logits.shape[-1]
    both = torch.cat([rows.token, ids], -1).clamp(0, vocab - 1)
    logits, noise = rows.logits.gather(-1, both), torch.where(rows.greedy, 0, rows.noise.gather(-1, both))
    ahead, behind = stream.height(logits, rows.scale).split(1, -1)
    lead = ahead - behind.maximum(ahead - constants.LIMIT) + noise[..., :1] - noise[..., 1:]
    margins = torch.where(logits[..., 1:] > -math.inf, lead.clamp(min=0).float() * constants.NATS_PER_UNIT, math.inf)
    judged = rows.has_token & (ids >= 0) & (ids < vocab)
    margins = torch.where(ids < 0, 0, torch.where(judged, margins, math.nan))
    return Outputs(tokens=rows.token, margins=margins, is_kept=judged & rows.kept.gather(-1, both[..., 1:]))


def _scores(rows: Rows, mode: int, ids: Tensor, with_entropy: bool) -> Outputs:
    distribution, vocab = Distribution(rows, mode), rows.logits.shape[-1]
    scores = torch.where(ids < vocab, distribution.logprobs(ids.clamp(0, vocab - 1)), math.nan)
    cut_logit = torch.where(distribution.counted, rows.logits, math.inf).amin(-1, keepdim=True)
    cut_id = (rows.places * (distribution.counted & (rows.logits == cut_logit))).amax(-1, keepdim=True)
    softmax = (torch.where(rows.has_token, value, 0) for value in (rows.max_logit, distribution.scale))
    sums = distribution.total, distribution.moment if with_entropy else torch.zeros_like(distribution.total)
    summary = torch.cat([*softmax, sums[0].float(), cut_logit, cut_id.float(), stream.mean_gap(*sums).float()], -1)
    entropy = torch.where(rows.has_token, stream.entropy(*sums), math.nan) if with_entropy else None
    return Outputs(scores=torch.where(ids < 0, 0, scores), summary=summary, entropy=entropy)


def gradient(batch: Batch, summary: Tensor, pull: Tensor, push: Tensor, tilt: Tensor | None, grad: Tensor) -> None:
    assert batch.scored is not None
    ids = batch.first_id + torch.arange(batch.logits.shape[-1], device=grad.device)
    for chunk in chunks(batch.logits):
        logits, scored = live_logits(batch, chunk), batch.scored[chunk]
        max_logit, scale, cut_logit, cut_id = (
            summary[chunk][..., field, None] for field in (MAX_LOGIT, SCALE, CUT_LOGIT, CUT_ID)
        )
        counted = (logits > cut_logit) | ((logits == cut_logit) & (ids <= cut_id))
        gaps, factor = stream.gap(max_logit, torch.where(counted, logits, max_logit), scale), push[chunk].unsqueeze(-1)
        if tilt is not None:
            excess = (gaps - summary[chunk][..., MEAN_GAP, None].long()).float()
            factor = factor + stream.unfused(tilt[chunk].unsqueeze(-1) * excess)
        dense = torch.where(counted, stream.share(gaps) * factor, 0)
        for j in range(scored.shape[-1]):
            dense = torch.where(ids == scored[..., j, None], dense + pull[chunk][..., j, None], dense)
        grad[chunk] = dense.to(grad.dtype)
