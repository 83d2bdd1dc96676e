"""The logits that a sample's tokens were drawn from, made again by one forward pass."""

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .context import Context
from .samples import Sample

if TYPE_CHECKING:
    from .model import Model

_PIECE = 512  # positions whose logits are made at once


def check(model: "Model", sample: Sample) -> None:
    """That a forward pass can take it. Its last token is no input."""
    model.context.check(f"the prompt of {sample}", len(sample.prompt_tokens), len(sample.tokens) - 1)
    vocab = model.network.get_input_embeddings().num_embeddings
    biased = [token for token, _ in sample.params.logit_bias]
    if (largest := max(sample.prompt_tokens + sample.tokens + biased)) >= vocab:
        raise ValueError(f"{sample} has the token {largest}, but the model has only {vocab}: is it the right one?")


@torch.no_grad()
def forget_earlier_texts(model: "Model") -> None:
    """Dynamic rotary frequencies stay those of the longest text so far, until a short one comes."""
    if model.context.keeps_moving:
        model.network(torch.zeros(1, 1, dtype=torch.int64, device=model.network.device))


@torch.no_grad()
def logits(model: "Model", sample: Sample) -> Iterator[Tensor]:
    """A long sample goes in pieces, with a cache."""
    ids = torch.tensor([sample.prompt_tokens + sample.tokens[:-1]], device=model.network.device)
    takes = inspect.signature(model.network.forward).parameters
    name = next((name for name in ("cache", "past_key_values") if name in takes), None)
    pieces = list(_pieces(model.context, len(sample.prompt_tokens) - 1, len(sample.tokens), _PIECE if name else None))
    forget_earlier_texts(model)
    done, cache = 0, dict[str, Any]()
    for start, stop in pieces:
        if name is None or (model.context.reads_again and start == model.context.switch):
            done, cache = 0, {}
        last = {"logits_to_keep": stop - start} if "logits_to_keep" in takes else {}
        output = model.network(ids[:, done:stop], use_cache=len(pieces) > 1, **last, **cache)
        done, cache = stop, {name: output.get(name)} if name else {}
        yield output.logits[0, start - stop :]


def _pieces(context: Context, start: int, count: int, size: int | None) -> Iterator[tuple[int, int]]:
    """Ranges of inputs. Each position of one had the same rotary frequencies when it was drawn."""
    end = start + count
    while start < end:
        stop = min(start + (size or count), end)
        if context.switch is not None and start < context.switch:
            stop = min(stop, context.switch)
        elif context.keeps_moving:
            stop = start + 1
        yield start, stop
        start = stop
