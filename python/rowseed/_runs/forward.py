"""The logits that a sample's tokens were drawn from, made again by one forward pass."""

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .samples import Sample

if TYPE_CHECKING:
    from .model import Model

_PIECE = 512  # positions whose logits are made at once


def check(model: "Model", sample: Sample) -> None:
    """That a forward pass can take it. Its last token is no input."""
    model.check_length(f"the prompt of {sample}", len(sample.prompt_tokens), len(sample.tokens) - 1)
    vocab = model.network.get_input_embeddings().num_embeddings
    biased = [token for token, _ in sample.params.logit_bias]
    if (largest := max(sample.prompt_tokens + sample.tokens + biased)) >= vocab:
        raise ValueError(f"{sample} has the token {largest}, but the model has only {vocab}: is it the right one?")


@torch.no_grad()
def logits(model: "Model", sample: Sample) -> Iterator[Tensor]:
    """A long sample goes in pieces, with a cache."""
    ids = torch.tensor([sample.prompt_tokens + sample.tokens[:-1]], device=model.network.device)
    takes = inspect.signature(model.network.forward).parameters
    name = next((name for name in ("cache", "past_key_values") if name in takes), None)
    piece = _PIECE if name else max(len(sample.tokens), 1)
    done, cache, first = 0, dict[str, Any](), len(sample.prompt_tokens) - 1
    for start in range(first, first + len(sample.tokens), piece):
        stop = min(start + piece, ids.shape[1])
        last = {"logits_to_keep": stop - start} if "logits_to_keep" in takes else {}
        output = model.network(ids[:, done:stop], use_cache=len(sample.tokens) > piece, **last, **cache)
        done, cache = stop, {name: output.get(name)} if name else {}
        yield output.logits[0, start - stop :]
