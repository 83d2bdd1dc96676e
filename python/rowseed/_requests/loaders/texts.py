"""The token ids that a text in the settings stands for, as llama.cpp finds them."""

from collections.abc import Sequence
from typing import Any

BREAKERS = "\n", ":", '"', "*"


def ids_of(token: int | str, tokenizer: Any) -> list[int]:
    if isinstance(token, int):
        return [token]
    if tokenizer is None:
        raise ValueError(
            f"logit_bias names the text {token!r}: give ids, or pass the model's tokenizer to from_llama_cpp"
        )
    return list(tokenizer.encode(token, add_special_tokens=False))


def breaker_ids(breakers: Sequence[int | str], tokenizer: Any) -> list[int]:
    """A text stands for every token that holds it. A longer text could also span several tokens."""
    texts = [text for text in breakers if isinstance(text, str) and text]
    ids = [token for token in breakers if not isinstance(token, str)]
    if not texts:
        return ids
    if tokenizer is None:
        raise ValueError(
            f"dry_sequence_breakers are texts, {texts}: pass the model's tokenizer to from_llama_cpp, "
            "or ids as dry_breakers="
        )
    for text in texts:
        if len(text.encode(errors="replace")) > 1 and text not in tokenizer.get_added_vocab():
            raise ValueError(
                f"cannot honour {text!r} in dry_sequence_breakers: give an ASCII character or a special token"
            )
    # Decoded after another token, a piece keeps the leading space that some tokenizers drop at a text's start.
    lead = tokenizer.encode("a", add_special_tokens=False)[-1]
    pieces = tokenizer.batch_decode(
        [[lead, token] for token in range(len(tokenizer))], clean_up_tokenization_spaces=False
    )
    skipped = len(tokenizer.decode([lead]))
    return ids + [token for token, piece in enumerate(pieces) if any(text in piece[skipped:] for text in texts)]
