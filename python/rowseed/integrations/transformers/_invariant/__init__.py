"""`batch_invariant`, which puts a model's forward pass on the arithmetic of `rowseed._invariant`."""

import contextlib
import copy
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rowseed._invariant.mode import Unseen, refusal

from . import attention, rotary
from .forward import Forward, LayerForward, ModelForward, adopt_head

_Model = TypeVar("_Model", bound=nn.Module)


def batch_invariant(model: _Model) -> _Model:
    """Makes a position's logits a function of its row's tokens up to there, and of the weights.

    They are then the same, to the bit, for any batch, padding, number of threads and instruction set, from a prefill
    or from decoding, and with or without a gradient. So are the results of `model.base_model`, and of
    `rowseed.linear_logprobs` with the model's head. With an `attention_mask` and no `position_ids`, positions do not
    count the padding.

    Args:
        model: a causal language model of transformers on the CPU, in float32, bfloat16 or float16, with or without
            PEFT's LoRA. It is changed in place, and returned.

    Raises:
        ValueError: if the model has an operation that is not covered. The message names it, and the model is left as
            it was. A later call of the model raises in the same way if it meets one, such as dropout in training.

    Example:
        >>> from transformers import AutoModelForCausalLM
        >>> model = batch_invariant(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
        >>> ids = torch.tensor([[7454, 2402, 257, 640], [464, 3290, 318, 257]])
        >>> torch.equal(model(ids).logits[1, :2], model(ids[1:, :2]).logits[0])
        True
    """
    owner = _checked_owner(model)
    modules = list(owner.modules())
    with contextlib.ExitStack() as undo:
        _own_config(modules, undo)
        forwards = [_convert(module, owner, undo) for module in modules]
        _try_out(owner)
        undo.pop_all()
    for forward in forwards:
        if isinstance(forward, ModelForward):
            forward.adopts_head = True
    adopt_head(owner)
    return model


def _checked_owner(model: Any) -> Any:
    """The model of transformers. Any wrapper but PEFT's is refused, since its own operations would go unseen."""
    owner = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    if not isinstance(owner, transformers.PreTrainedModel):
        raise TypeError(f"batch_invariant takes a model of transformers or PEFT, got {type(model).__name__}")
    if owner.config.is_encoder_decoder:
        raise refusal("a model with an encoder")
    inside = set(owner.parameters())
    for name, weight in model.named_parameters():
        if weight not in inside:
            raise refusal(f"{name}, which is used outside the model of transformers")
        if not weight.is_cpu:
            raise refusal(f"a model on {weight.device}, where its {name} is: the kernels run on a CPU")
        if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise refusal(f"{weight.dtype}, the dtype of {name}")
    return owner


def _set(module: nn.Module, name: str, value: Any, undo: contextlib.ExitStack) -> None:
    if hasattr(type(module), name) and name not in vars(module):
        undo.callback(delattr, module, name)
    else:
        undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)


def _own_config(modules: list[nn.Module], undo: contextlib.ExitStack) -> None:
    """The config names the attention, and another model may share it."""
    copies: dict[int, Any] = {}
    for module in modules:
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            _set(module, "config", own := copy.deepcopy(config, copies), undo)
            own._attn_implementation = attention.NAME


def _convert(module: nn.Module, owner: Any, undo: contextlib.ExitStack) -> Any:
    """Returns its `forward`."""
    for name, frequencies in rotary.exact_frequencies(module).items():
        _set(module, name, frequencies, undo)
    if not isinstance(module.forward, Forward):
        if isinstance(module, transformers.PreTrainedModel):
            _set(module, "forward", ModelForward(module, owner), undo)
        elif isinstance(module, GradientCheckpointingLayer):
            _set(module, "forward", LayerForward(module), undo)
    return module.forward


def _try_out(model: Any) -> None:
    """Short passes meet the model's operations. They also show a model that counts padding, or looks ahead."""
    ids, mask = torch.tensor([[1, 2, 3, 1], [0, 0, 1, 2]]), torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        try:
            whole = model.eval()(input_ids=ids, attention_mask=mask)[0]
            first = model(input_ids=ids[:1, :1], use_cache=True, return_dict=True)
            cache = {name: it for name, it in first.items() if isinstance(it, transformers.Cache)}
            with Unseen() as unseen:
                decoded = model(input_ids=ids[:1, int(bool(cache)) : 2], **cache)[0]
        except ValueError:
            raise
        except Exception as error:
            raise refusal(f"{type(model).__name__}, whose forward pass then fails with {error!r}") from error
    if unseen.names:
        raise refusal(f"the operation {unseen.names[0]}, in TorchScript or an extension")
    if whole.shape[:2] != ids.shape or not torch.allclose(whole[(0, 1), (1, 3)], decoded[0, -1], 0, 0, equal_nan=True):
        raise refusal(f"{type(model).__name__}, whose results depend on padding, a cache or later tokens")
