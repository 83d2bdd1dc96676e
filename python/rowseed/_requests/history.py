"""The tokens that requests have so far, which the penalties, DRY, the ban on n-grams and `min_tokens` read."""

import torch
from torch import Tensor

from rowseed._core import arguments
from rowseed._core.arguments import INTEGER_DTYPES

_Tensors = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
NO_HISTORY: _Tensors = None, None, None, None


class History:
    """Each row's prompt and output so far. It holds the tensors themselves, so it follows what is written to them.

    Args:
        prompt_tokens: integer [B, any], padded with -1 on either side.
        output_tokens: integer [B, any], padded in the same way.

    Example:
        >>> batch = rowseed.SamplingBatch([rowseed.SamplingParams(temperature=0, presence_penalty=5)], "cpu")
        >>> history = rowseed.History(torch.tensor([[-1, 0]]), torch.tensor([[1, -1]]))
        >>> batch.sample(torch.tensor([[1.0, 3, 2]]), offset=2, history=history)
        tensor([2])
    """

    def __init__(self, prompt_tokens: Tensor, output_tokens: Tensor) -> None:
        self._tensors, self._by_slot = (prompt_tokens, output_tokens), False

    @classmethod
    def by_slot(cls, tokens: Tensor, prompt_lengths: Tensor) -> "History":
        """An engine's own table of tokens, read in place. Row b has `tokens[index[b], :offset[b]]`.

        A row whose offset is past the table's width, or whose prompt's length is negative, gets `NO_TOKEN`.

        Args:
            tokens: integer [slots, longest]: each slot's prompt, and then its output.
            prompt_lengths: integer [slots].

        Example:
            >>> batch = rowseed.SamplingBatch([rowseed.SamplingParams(temperature=0, presence_penalty=5)], "cpu")
            >>> history = rowseed.History.by_slot(torch.tensor([[0, 1, 2, 2]]), prompt_lengths=torch.tensor([1]))
            >>> batch.sample(torch.tensor([[1.0, 3, 2]]), offset=2, history=history)  # the 2s are yet to come
            tensor([2])
        """
        history = cls(tokens, prompt_lengths)
        history._by_slot = True
        return history

    def _checked(self, rows: int, slots: int, device: torch.device) -> _Tensors:
        """The four fields of `Requests` that hold a history."""
        first, second = self._tensors
        if self._by_slot:
            arguments.tensor("the history's tokens", first, INTEGER_DTYPES, device, (slots, "longest"))
            arguments.tensor("the history's prompt_lengths", second, INTEGER_DTYPES, device, (slots,))
            return None, None, _unless_empty(first), second
        arguments.tensor("the history's prompt_tokens", first, INTEGER_DTYPES, device, (rows, "length"))
        arguments.tensor("the history's output_tokens", second, INTEGER_DTYPES, device, (rows, "length"))
        return _unless_empty(first), _unless_empty(second), None, None


def _unless_empty(tokens: Tensor) -> Tensor | None:
    return tokens if tokens.numel() else None
