"""What stands in for a module's `forward`: it enters the mode, and numbers the positions without the padding."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rowseed._invariant import heads
from rowseed._invariant.mode import InvariantMode, is_active, refusal

from . import attention  # noqa: F401  (a model that is unpickled needs it registered)


class Forward:
    """An object and not a closure, so that a copy of the model calls its own weights."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.__wrapped__ = forward  # `generate` reads the signature through this

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_active():
            return self.__wrapped__(*args, **kwargs)
        return self._enter(args, kwargs)

    @torch.compiler.disable  # a compiler would fuse operations, and change their rounding
    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if sys.float_info.min / 2 == 0:
            raise refusal("torch.set_flush_denormal(True), which reaches only some threads")
        kwargs = self.prepare(args, kwargs)
        with InvariantMode():
            return self.__wrapped__(*args, **kwargs)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return kwargs


class LayerForward(Forward):
    """Under gradient checkpointing, the backward pass runs a layer again, and must do so in the mode."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer.forward)
        self.layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self.layer)  # checkpointing can be turned on at any time
        checkpoint = attributes.get("_gradient_checkpointing_func")
        if checkpoint is not None and getattr(checkpoint, "func", None) is not _checkpoint:
            attributes["_gradient_checkpointing_func"] = functools.partial(_checkpoint, checkpoint)
        return super().__call__(*args, **kwargs)


def _checkpoint(checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(Forward(forward), *args, **kwargs)


class ModelForward(Forward):
    """For the whole model, which is the `owner`, and for each model inside it."""

    def __init__(self, module: nn.Module, owner: Any) -> None:
        super().__init__(module.forward)
        self.owner, self.names = owner, list(inspect.signature(module.forward).parameters)
        self.adopts_head = False  # not until the model is known to be covered

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if self.adopts_head:
            adopt_head(self.owner)
        given = dict(zip(self.names, args, strict=False)) | kwargs
        mask, inputs = given.get("attention_mask"), given.get("input_ids")
        inputs = given.get("inputs_embeds") if inputs is None else inputs
        if "position_ids" not in self.names or given.get("position_ids") is not None or inputs is None:
            return kwargs
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            return kwargs
        if "position_ids" in self.names[: len(args)]:
            raise refusal("position_ids=None in its place among the arguments: name the arguments")
        # transformers would count the padding, and so give a row other positions in another batch.
        past = next((int(it.get_seq_length()) for it in given.values() if isinstance(it, transformers.Cache)), 0)
        positions = ((mask != 0).cumsum(1) - 1).clamp(min=0)
        return kwargs | {"position_ids": positions[:, past : past + inputs.shape[1]]}


def adopt_head(model: Any) -> None:
    """For a trainer that applies the head itself. A cast, a copy or a resize makes a new one, so each pass asks."""
    if (head := model.get_output_embeddings()) is not None:
        heads.mark(head.weight)
        if not isinstance(head.forward, Forward):
            head.forward = Forward(head.forward)
