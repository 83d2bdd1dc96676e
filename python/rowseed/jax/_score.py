"""Score: log-probabilities, from the integer weight of the tokens that count."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rowseed._core.batch import BLOCK, RAW
from rowseed._core.constants import UNITS_PER_NAT

from ._scan import DEAD, Key, Row
from ._select import Weights
from ._stream import Softmax
from ._wide import Wide


class Distribution(NamedTuple):
    """A row's, in one mode. It is all that the gradient needs beside the logits."""

    softmax: Softmax
    cut: Key  # of Z
    total: Wide
    has_token: Array


def distribution_of(row: Row, mode: Array, cut: Key) -> Distribution:
    softmax = row.softmax._replace(scale=jnp.where(mode == RAW, UNITS_PER_NAT, row.softmax.scale))
    total = Weights.of(softmax.weight(row.levels)).where(cut.keeps(row.keys()))
    return Distribution(softmax, cut, total, row.has_token)


def keys_at(row: Row, ids: Array) -> Key:
    """An id outside the row is dead."""
    inside = (ids >= 0) & (ids < row.levels.size)
    places = jnp.where(inside, ids, 0)
    return Key(jnp.where(inside, row.levels[places // BLOCK, places % BLOCK], DEAD), ids)


def score(distribution: Distribution, keys: Key) -> Array:
    values = distribution.softmax.logprob(keys.level, distribution.total)
    return jnp.where(distribution.has_token, jnp.where(distribution.cut.keeps(keys), values, -jnp.inf), jnp.nan)
