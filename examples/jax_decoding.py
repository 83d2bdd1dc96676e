"""distilgpt2 in JAX: prompts, sampling and the KV cache in one jitted loop, with a seed and settings for each request.

It then checks that `rowseed.sample`, in torch, draws the same tokens from the same logits.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from jax import Array, lax

import rowseed
import rowseed.jax

MODEL, LAYERS, HEADS, WIDTH = "distilbert/distilgpt2", 6, 12, 768
LENGTH = 24  # of each text, with its prompt
PROMPTS = ["The old lighthouse keeper", "The old lighthouse keeper", "To make good bread, you need", "In 1969,"]
SEEDS = [1, 2, 2**63 + 5, 4]
SETTINGS: dict[str, Any] = {"temperature": [0.8, 0.8, 1.0, 0.0], "top_k": [50, 50, 0, 0], "top_p": [0.9, 0.9, 0.8, 1.0]}
Arrays = dict[str, Array]


def model_step(weights: Arrays, tokens: Array, position: Array, cache: Array) -> tuple[Array, Array]:
    """The logits that follow one token a row, and the cache, which is [layer, key or value, row, position, width]."""

    def norm(name: str, x: Array) -> Array:
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, seen = weights["wte.weight"][tokens] + weights["wpe.weight"][position], jnp.full(len(tokens), position + 1)
    for layer in range(LAYERS):
        query, *new = jnp.split(linear(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x)), 3, axis=1)
        cache = cache.at[layer, :, :, position].set(jnp.stack(new))
        query, keys, values = (part.reshape(len(x), -1, HEADS, WIDTH // HEADS) for part in (query, *cache[layer]))
        attended = jax.nn.dot_product_attention(query, keys, values, key_value_seq_lengths=seen)
        x += linear(f"h.{layer}.attn.c_proj", attended.reshape(x.shape))
        x += linear(f"h.{layer}.mlp.c_proj", jax.nn.gelu(linear(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))))
    return norm("ln_f", x) @ weights["wte.weight"].T, cache


@jax.jit
def decode(weights: Arrays, prompts: Array, seeds: Array, settings: Any) -> tuple[Array, Array]:
    """Fills the places of `prompts` that hold -1. Also returns the logits before each place from 1 on."""

    def step(state: tuple[Array, Array], offset: Array) -> tuple[tuple[Array, Array], Array]:
        texts, cache = state
        logits, cache = model_step(weights, texts[:, offset - 1], offset - 1, cache)
        drawn = rowseed.jax.sample(logits, seeds, offset, **settings)
        return (texts.at[:, offset].set(jnp.where(texts[:, offset] < 0, drawn, texts[:, offset])), cache), logits

    cache = jnp.zeros((LAYERS, 2, *prompts.shape, WIDTH))
    (texts, _), logits = lax.scan(step, (prompts, cache), jnp.arange(1, prompts.shape[1]))
    return texts, logits


def main() -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    stored = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32).state_dict()
    prompts = np.array([(ids + [-1] * LENGTH)[:LENGTH] for ids in tokenizer(PROMPTS).input_ids])
    seeds = rowseed.jax.pack_seeds(SEEDS)  # `jit` would keep only the low half of a uint64
    settings = {name: np.array(column) for name, column in SETTINGS.items()}
    results = decode({name: weight.numpy() for name, weight in stored.items()}, prompts, seeds, settings)
    texts, logits = map(np.array, results)
    for text in tokenizer.batch_decode(texts.tolist()):
        print(repr(text))

    in_torch = [rowseed.sample(torch.from_numpy(x), SEEDS, offset, **SETTINGS) for offset, x in enumerate(logits, 1)]
    same = (texts[:, 1:] == torch.stack(in_torch, 1).numpy())[prompts[:, 1:] < 0]
    print(f"{same.sum()} of {same.size} tokens are those that rowseed.sample draws from the same logits")
    return int(not same.all())


if __name__ == "__main__":
    sys.exit(main())
