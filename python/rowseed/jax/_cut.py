"""Cut: the filters. Each keeps a prefix of the order, so together they come down to one key, the cut.

Min-p needs no look at the row. A small top-k, and top-p after it, need only the candidates, which are the first few
tokens. Any other top-p needs the weight of the whole row, so it starts open, and a draw may never have to close it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rowseed._core.constants import LIMIT
from rowseed._core.settings import JOINT, MIN_P_FIRST

from . import _select as select
from ._loops import largest, when
from ._scan import Key, Row, first_tokens
from ._select import Weights
from ._wide import Wide

CANDIDATES = 64  # it covers the usual top-k of 20 to 64, and their blocks are a 60th of a large vocabulary


class Filters(NamedTuple):
    cut: Key
    top_p_open: Array  # on, and not yet part of the cut
    in_total: Key  # the cut of top-p's Z
    candidates: Key


def is_greedy(row: Row) -> Array:
    """Whether the row is sure to keep its first token alone. Under such a top-p, the limit is not positive."""
    clamped = jnp.abs(row.softmax.max_logit * row.softmax.scale) >= float(LIMIT)
    return row.cold | clamped | (row.settings.top_k == 1) | (row.settings.top_p < 2.0**-19)


def _floor_cut(row: Row) -> Key:
    """Min-p's. Weights rise with the level, so a bisection finds the last level that is too light."""
    upper = jnp.floor(row.settings.min_p * 2.0**20)  # 2^40 min_p, as two exact parts of 20 bits
    lower = (row.settings.min_p * 2.0**20 - upper) * 2.0**20
    upper_part, lower_part = (Wide.of(part.astype(jnp.int32)) for part in (upper, lower))
    least = upper_part.left(20).plus(lower_part).minus(upper_part)
    lowest, highest = row.live().level, row.maxima.max()

    def too_light(level: Array) -> Array:
        return (level < lowest) | row.softmax.weight(jnp.clip(level, lowest, highest)).below(least)

    start = jnp.full_like(lowest, -(1 << 31))
    return Key.last_at(when(row.settings.min_p > 0, lambda: largest(too_light, start, 32) + 1, lowest))


def top_p_budget(row: Row, total: Wide) -> Wide:
    """Top-p keeps each token with less weight than this before it."""
    return total.right(20).times((jnp.minimum(row.settings.top_p, 1) * 2.0**20).astype(jnp.int32) - 1)


def _among_candidates(row: Row, candidates: Key, budget: Wide) -> tuple[Key, Array]:
    """Top-p's cut, and whether it is among the candidates. If it is not, the key means nothing."""
    short = Weights.of(row.softmax.weight(candidates.level)).running().below(budget)
    return candidates.at(short.sum(dtype=jnp.int32)), ~short[-1]


def open_filters(row: Row) -> Filters:
    """With every filter closed but a top-p whose total goes past the candidates."""
    greedy, order = is_greedy(row), row.settings.filter_order
    k = jnp.where(greedy, 1, row.settings.top_k)
    has_top_k, has_top_p = (k > 0) & (k < row.levels.size), (row.settings.top_p < 1) & ~greedy
    few = min(CANDIDATES, row.levels.size)
    unused = Key.last_at(jnp.zeros_like(k, shape=few))
    candidates = when(has_top_k | has_top_p, lambda: first_tokens(row, few), unused)

    kth = when(has_top_k & (k > few), lambda: select.by_count(row, k), candidates.at(jnp.clip(k, 1, few) - 1))
    by_top_k, by_floor = row.live().tightened(kth, has_top_k), _floor_cut(row)
    in_total = row.live().tightened(by_top_k, order != JOINT).tightened(by_floor, order == MIN_P_FIRST)

    counted = in_total.keeps(candidates)
    weights = Weights.of(row.softmax.weight(candidates.level[None]))
    by_top_p, _ = _among_candidates(row, candidates, top_p_budget(row, weights.where(counted[None])))
    total_is_known = candidates.at(jnp.int32(few - 1)).keeps(in_total)
    cut = by_top_k.tightened(by_floor).tightened(by_top_p, has_top_p & total_is_known)
    return Filters(cut, has_top_p & ~total_is_known, in_total, candidates)


def weigh(row: Row, filters: Filters) -> tuple[Weights, Wide]:
    """Each token's weight, and the budget of a top-p that is open."""
    weights = Weights.of(row.softmax.weight(row.levels))
    return weights, top_p_budget(row, weights.where(filters.in_total.keeps(row.keys())))


def closed_cut(row: Row, filters: Filters) -> Key:
    """The cut of all the filters."""

    def close() -> Key:
        weights, budget = weigh(row, filters)
        near, found = _among_candidates(row, filters.candidates, budget)
        # If the other filters end among the candidates and top-p does not, it changes nothing.
        matters = ~filters.candidates.at(jnp.int32(-1)).keeps(filters.cut)
        far = when(filters.top_p_open & ~found & matters, lambda: select.by_weight(row, weights, budget), filters.cut)
        return filters.cut.tightened(near, found).tightened(far)

    return when(filters.top_p_open, close, filters.cut)
