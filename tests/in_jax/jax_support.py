"""Calls `rowseed.jax` with a torch call's arguments. A compilation takes seconds, so calls keep to a few shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from support.cases import Cases
from support.targets import REFERENCE, assert_same

import rowseed.jax

ROWS, VOCAB = 6, 9001


class ShapedCases(Cases):
    """Always with a mask, and never with an index."""

    def __init__(self, number, vocab=VOCAB, dtype=torch.float32):
        super().__init__(number)
        self.rows, self.vocab, self.dtype = ROWS, vocab, dtype

    def slots(self):
        return self.rows, {}

    def logits(self, *positions):
        return super().logits(*positions).to(self.dtype)

    def call(self, *positions):
        logits, seed, offset, settings = super().call(*positions)
        return logits, seed, offset, {"allowed": all_allowed(logits), **settings}


def all_allowed(logits):
    return torch.full((*logits.shape[:-1], (logits.shape[-1] + 31) // 32), -1, dtype=torch.int32)


def to_jax(value):
    """64-bit values stay in NumPy, since JAX would cut them short."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return jnp.asarray(value.view(torch.int16).numpy().view(jnp.bfloat16))
    return value.numpy() if value.itemsize == 8 else jnp.asarray(value.numpy())


def to_torch(array):
    array = np.array(array)
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.astype(np.int64) if array.dtype == np.int32 else array)


def in_jax(operation, *arguments, **keywords):
    keywords = {name: to_jax(value) for name, value in keywords.items()}
    if operation != "logprobs" and isinstance(seed := arguments[1], torch.Tensor):  # as a JAX array it might be cut
        arguments = arguments[0], seed.numpy(), *arguments[2:]
    return getattr(rowseed.jax, operation)(*map(to_jax, arguments), **keywords)


def assert_as_in_torch(operation, *arguments, **keywords):
    got = [to_torch(leaf) for leaf in jax.tree.leaves(in_jax(operation, *arguments, **keywords))]
    assert_same(got, getattr(REFERENCE, operation)(*arguments, **keywords))
