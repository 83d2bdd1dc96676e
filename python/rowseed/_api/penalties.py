"""Logit bias, and penalties on a request's history."""

import torch
from torch import Tensor

from rowseed._backends import BackendName, checked_name
from rowseed._core import arguments, ops
from rowseed._core.arguments import INTEGER_DTYPES, REAL_DTYPES, Reals
from rowseed._core.batch import Penalties
from rowseed._core.settings import PENALTIES


def apply_penalties(
    logits: Tensor,
    prompt_tokens: Tensor,
    output_tokens: Tensor,
    *,
    repetition: Reals = 1.0,
    frequency: Reals = 0.0,
    presence: Reals = 0.0,
    bias_tokens: Tensor | None = None,
    bias_values: Tensor | None = None,
    index: Tensor | None = None,
    backend: BackendName = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """Adds the bias, then applies the repetition, frequency and presence penalties. Returns float32 [B, V].

    A token of the prompt or the output has its logit divided by `repetition` if that logit is positive, and
    multiplied otherwise. A token that is n times in the output then loses `n * frequency`, and `presence`.

    A row with a bad value inside a tensor becomes all NaN, so that it samples `NO_TOKEN`. The result is detached.

    Args:
        logits: [B, V] in float32, bfloat16 or float16.
        prompt_tokens: integer [B, any], padded with -1. An id with no logit is passed over.
        output_tokens: integer [B, any], padded in the same way.
        repetition: above 0. It is a scalar, a list or a [B] tensor.
        frequency: any finite number. It is a scalar, a list or a [B] tensor.
        presence: any finite number. It is a scalar, a list or a [B] tensor.
        bias_tokens: integer [B, n], padded with -1. Of an id given twice, the last counts.
        bias_values: [B, n]; -inf bans a token.
        index: integer [B]. Row b then takes its penalties and bias from entry `index[b]` of tables of one length. The
            histories stay by row.
        backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.
        out: a float32 [B, V] tensor to write to. With `out=logits` the work follows the histories' length, not V.

    Example:
        >>> prompt, output = torch.tensor([[0, -1]]), torch.tensor([[1, 1]])
        >>> rowseed.apply_penalties(torch.full((1, 3), 4.0), prompt, output, repetition=2, frequency=0.5)
        tensor([[2., 1., 4.]])
    """
    arguments.logits_tensor(logits)
    device, history = logits.device, (logits.shape[0], "length")
    arguments.tensor("prompt_tokens", prompt_tokens, INTEGER_DTYPES, device, history)
    arguments.tensor("output_tokens", output_tokens, INTEGER_DTYPES, device, history)
    columns = arguments.Columns(logits.shape[0], device, index)
    settings = columns.read(PENALTIES, (repetition, frequency, presence))
    if (bias_tokens is None) != (bias_values is None):
        raise ValueError("bias_tokens and bias_values must be given together")
    if bias_tokens is not None:
        arguments.tensor("bias_tokens", bias_tokens, INTEGER_DTYPES, device, ("B", "n"))
        columns.fit("bias_tokens", bias_tokens.shape[0])
        bias_values = arguments.detached(
            arguments.tensor("bias_values", bias_values, REAL_DTYPES, device, bias_tokens.shape)
        )
    if out is None:
        out = logits.new_empty(logits.shape, dtype=torch.float32)
    else:
        arguments.out_tensor(out, torch.float32, device, logits.shape)
    source = None if out is logits else arguments.detached(logits)
    ids = prompt_tokens, output_tokens, bias_tokens
    ops.apply_penalties(
        Penalties(out, settings, source, *ids, bias_values, index, columns.slots), checked_name(backend)
    )
    return out
