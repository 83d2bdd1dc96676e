"""Hosts have no id for "no token", so a request with nothing to draw gets its end token, and stops."""

import torch
from torch import Tensor

from rowseed import NO_TOKEN


def or_end_token(tokens: Tensor, end_token: Tensor | int) -> Tensor:
    """`end_token` is one id, or one for each of `tokens`."""
    return torch.where(tokens == NO_TOKEN, end_token, tokens)
