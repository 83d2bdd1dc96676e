"""The "More filters" of docs/stream.md. Only the device knows a row's filter, so a GPU computes them all."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rowseed._core import constants
from rowseed._core.batch import RAW, SCALED, Batch
from rowseed._core.bitmasks import pack_bits
from rowseed._core.values import FLOAT32_MAX
from rowseed._requests.samplers import SAMPLERS

from . import stream
from .rows import Distribution, Rows, chunks, may_hold, numbers_of

FIRST_TOKENS = 100  # all that top-h looks at
SPAN = 1 << 20  # top-n-sigma's units from the largest logit to the lowest
LEAN = 32  # so that a token with just the probability of a limit is within it


def narrow(batch: Batch, stages: Tensor, mask: Tensor, temperatures: Tensor) -> None:
    for chunk in chunks(batch.logits):
        place = numbers_of(chunk, batch.logits)
        kept, dynamic = _narrowed(Rows(batch, chunk), *stages[chunk[0], None].split(1, -1))
        mask[place], temperatures[place] = pack_bits(kept).flatten(0, 1), dynamic.flatten()


def _narrowed(rows: Rows, kind: Tensor, value: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The kept tokens, and the dynamic temperature or 0."""
    # Within these limits, a value that is meant for another filter does no harm.
    share, threshold = value.clamp(0, 1), second.clamp(0, 1)
    live = Distribution(rows, SCALED)
    gaps = stream.gap(rows.max_logit, rows.logits, rows.scale, constants.LIMIT)
    log_total = stream.log_total(live.total)
    filters: dict[str, Callable[[], Tensor]] = {
        "typical": lambda: _typical(rows, live.total, stream.mean_gap(live.total, live.moment), share),
        "epsilon": lambda: gaps <= (_surprisal_of(share) - log_total).clamp(min=0),
        "eta": lambda: (
            filters["epsilon"]()
            | (gaps <= stream.right(_surprisal_of(share), 1) + stream.mean_gap(live.total, live.moment))
        ),
        "top_h": lambda: _top_h(rows, share),
        "top_n_sigma": lambda: _top_n_sigma(rows, value),
        "xtc": lambda: _xtc(rows, gaps <= _surprisal_of(threshold) - log_total, share),
    }
    kept, dynamic, has_token = rows.live, kind == SAMPLERS["temperature"].stage, rows.has_token & (kind >= 0)
    for name, keeps in filters.items():
        if may_hold(is_on := kind == SAMPLERS[name].stage):
            kept = kept & (keeps() | ~is_on)
    kept = torch.where(rows.greedy & ~dynamic, rows.rank == 0, kept) & has_token
    temperature = _dynamic_temperature(rows, value, second) if may_hold(dynamic) else value
    return kept, torch.where(has_token & dynamic, temperature, 0)


def _surprisal_of(probability: Tensor) -> Tensor:
    units: Tensor = stream.right(stream.depth((probability * 2.0**62).long().clamp(min=1)), 16)
    return units + LEAN


def _typical(rows: Rows, total: Tensor, mean: Tensor, mass: Tensor) -> Tensor:
    gaps = stream.gap(rows.max_logit, rows.logits, rows.scale)
    distances = (gaps - mean).abs()
    nearest, order = distances.sort()
    budget = (stream.right(total, 20) * ((mass * 2.0**20).long() - 1)).clamp(min=1)
    short = (stream.weight(gaps).gather(-1, order).cumsum(-1) < budget).sum(-1, keepdim=True)
    return distances <= nearest.gather(-1, short.clamp(max=gaps.shape[-1] - 1))


def _top_h(rows: Rows, share: Tensor) -> Tensor:
    gaps = stream.gap(rows.max_logit, rows.logits.gather(-1, rows.order[..., :FIRST_TOKENS]), rows.scale)
    weights = stream.weight(gaps)
    log_total = stream.log_total(weights.sum(-1, keepdim=True).clamp(min=1 << 40))
    running = (stream.moment(gaps) + stream.right(stream.right(weights, 8) * log_total, 16)).cumsum(-1)
    limit = torch.where(share >= 1, running[..., -1:], (running[..., -1:].float() * share).long())
    count: Tensor = (running <= limit).sum(-1, keepdim=True)
    return rows.rank < count.clamp(min=1)


def _top_n_sigma(rows: Rows, n: Tensor) -> Tensor:
    lowest = torch.where(rows.live, rows.logits, math.inf).amin(-1, keepdim=True)
    span = (rows.max_logit - lowest).clamp(2.0**-100, FLOAT32_MAX)
    gaps = stream.gap(rows.max_logit, rows.logits, torch.full_like(span, SPAN) / span, SPAN) * rows.live
    count = rows.live.sum(-1, keepdim=True).clamp(min=1)
    deviations = (gaps - gaps.sum(-1, keepdim=True) // count) * rows.live
    variance = (deviations * deviations).sum(-1, keepdim=True) // count
    return gaps * gaps <= ((n * n).clamp(max=2.0**41) * variance.float()).clamp(max=2.0**40).long()


def _xtc(rows: Rows, likely: Tensor, probability: Tensor) -> Tensor:
    coin = stream.words(rows.seed, rows.offset, constants.COIN_LANE, 0)[0]
    return (coin >= (probability * 2.0**32).long()) | (rows.rank >= likely.sum(-1, keepdim=True) - 1)  # type: ignore[no-any-return]


def _dynamic_temperature(rows: Rows, reach: Tensor, exponent: Tensor) -> Tensor:
    live, middle = Distribution(rows, RAW), rows.settings["temperature"]
    entropy = stream.log_total(live.total) + stream.mean_gap(live.total, live.moment)
    most = stream.right((62 << 40) - stream.depth(rows.live.sum(-1, keepdim=True).clamp(min=1)), 16)
    bits = stream.right((stream.depth(entropy.clamp(min=1)) - stream.depth(most.clamp(min=1))).clamp(min=0), 16)
    share = stream.weight((bits.float() * exponent).clamp(0, constants.MAX_GAP).long()).float() * 2.0**-40
    low = (middle - reach).clamp(0, 2.0**24)
    return low + stream.unfused(((middle + reach).clamp(max=2.0**24) - low) * share)
