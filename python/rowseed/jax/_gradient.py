"""The derivative of a row's log-probabilities: "Their gradient" in docs/stream.md.

The values come from integers, through which JAX would find a derivative of 0. So they are given theirs here, and one
that is not offered raises: JAX itself refuses the forward mode of a `custom_vjp`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rowseed._core.batch import RAW
from rowseed._core.constants import GREEDY_BELOW, NATS_PER_UNIT

from . import _floats as floats
from ._scan import keys_of, live_levels
from ._score import Distribution


class Scored(NamedTuple):
    """What the forward pass found."""

    values: Array  # [n]
    ids: Array  # [n]
    distribution: Distribution
    allowed: Array | None
    mode: Array


@jax.custom_vjp
def differentiable(logits: Array, temperature: Array, scored: Scored) -> Array:
    return scored.values


def _forward(logits: Array, temperature: Array, scored: Scored) -> tuple[Array, tuple[Array, Array, Scored]]:
    # Not `scored.values`, which an outer `grad` would take for a constant.
    return differentiable(logits, temperature, scored), (logits, temperature, scored)


@jax.custom_jvp
def _gradients(logits: Array, temperature: Array, scored: Scored, incoming: Array) -> tuple[Array, Array]:
    softmax, cut, total, has_token = scored.distribution
    pulls = (scored.ids >= 0) & jnp.isfinite(scored.values)
    rate = jnp.where(has_token, softmax.scale * NATS_PER_UNIT, 0)  # `where` stops XLA from regrouping the products
    pull = jnp.where(pulls, incoming * rate, 0)
    # torch's sum starts from +0, so it is never -0.
    push = floats.divide(-jnp.where(pull.sum() == 0, 0, pull.sum()), floats.rounded_wide(total))
    keys = keys_of(live_levels(logits, scored.allowed).reshape(-1)[: len(logits)])
    grad = jnp.where(has_token & cut.keeps(keys), softmax.share(keys.level) * push, 0)

    def add_pull(grad: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        return grad.at[entry[0]].add(entry[1], mode="drop"), None

    # One at a time, since a scatter adds repeated ids in any order.
    grad, _ = lax.scan(add_pull, grad, (jnp.where(pulls, scored.ids, len(logits)), pull))

    # Only logits / temperature matters, and not even that in the raw mode or at either end of the range.
    matters = (scored.mode != RAW) & (temperature >= GREEDY_BELOW) & jnp.isfinite(temperature)
    moment = (grad * jnp.where(jnp.isfinite(logits), logits, 0).astype(jnp.float32)).sum()
    return grad.astype(logits.dtype), jnp.where(matters, -moment / temperature, 0)


@_gradients.defjvp
def _no_second_derivative(*_: Any) -> Any:
    raise NotImplementedError("log-probabilities have no second derivative")


differentiable.defvjp(_forward, lambda saved, incoming: (*_gradients(*saved, incoming), None))
