"""Where a sample ends, and its text. One rule serves a model in this process and a server."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from .samples import Sample
from .texts import text_of


class Ends:
    """As in vLLM, a stop is looked for in the text, which has no special tokens. One that names any sees them all."""

    def __init__(self, tokenizer: Any, stops: list[str]) -> None:
        self.tokenizer = tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self.is_special = {stop: bool(self._special.search(stop)) for stop in stops}
        # A stop spans no more tokens than it has bytes, but for special tokens within it.
        self._reach = max((2 * len(stop.encode()) + 8 for stop in stops), default=0)

    def add(self, sample: Sample, token: int) -> None:
        """Appends the token. If that ends the sample, it gets its `finish` and its `text`."""
        sample.tokens.append(token)
        if self._may_have_stopped(sample) and (cuts := self._texts_up_to_a_stop(sample)):
            sample.finish, sample.text = "stop", min(cuts, key=len)
        elif token in (sample.end_tokens or ()):
            self.finish(sample, "end")
        elif len(sample.tokens) == sample.max_new_tokens:
            self.finish(sample, "length")

    def replay(self, sample: Sample, tokens: list[int]) -> Sample:
        """A copy that has those tokens, up to where they end it."""
        copy = msgspec.structs.replace(sample, tokens=[], leads=None, finish=None)
        for token in tokens:
            if copy.finish is None:
                self.add(copy, token)
        return copy

    def finish(self, sample: Sample, reason: str) -> None:
        sample.finish, sample.text = reason, self._text(sample)

    def _text(self, sample: Sample) -> str:
        ended = sample.tokens[-1] in (sample.end_tokens or ())
        return text_of(self.tokenizer, sample.prompt_tokens, sample.tokens[:-1] if ended else sample.tokens)

    def _may_have_stopped(self, sample: Sample) -> bool:
        """Decoding the whole text at each step would take time as the square of its length."""
        tail = (sample.prompt_tokens[-1:] + sample.tokens[-self._reach :]) if self._reach else []
        texts = {special: text_of(self.tokenizer, [], tail, special) for special in {*self.is_special.values()}}
        # Some tokenizers drop the space that a text starts with.
        return any(stop in f" {texts[special]}" for stop, special in self.is_special.items())

    def _texts_up_to_a_stop(self, sample: Sample) -> list[str]:
        plain, whole = self._text(sample), text_of(self.tokenizer, sample.prompt_tokens, sample.tokens, special=True)
        return [
            self._special.sub("", whole.partition(stop)[0]) if special else plain.partition(stop)[0]
            for stop, special in self.is_special.items()
            if stop in (whole if special else plain)
        ]


def misreports(tokenizer: Any, samples: Iterable[Sample]) -> Iterator[str]:
    """Says which samples have another text or end than their tokens give. Graders read the text, not the tokens."""
    ends_for = functools.lru_cache(maxsize=16)(lambda stops: Ends(tokenizer, list(stops)))
    for stated in samples:
        if stated.end_tokens is None and stated.batch_invariant is None:  # it may have followed other rules
            continue
        ends = ends_for(tuple(stated.stop or ()))
        own = ends.replay(stated, stated.tokens)
        # A server may end a text in a way of its own, and so may a generation config that a record has left in force.
        if own.finish is None and own.tokens and (stated.server is not None or stated.stop is None):
            ends.finish(own, "end")
        if own.finish is None and (stated.finish, stated.text) != (None, None):
            yield f"{stated} is cut off before an end token, a stop or its length"
        elif own.tokens != stated.tokens:
            yield f"{stated} goes on past its end"
        elif wrong := [name for name in ("text", "finish") if getattr(stated, name) not in (None, getattr(own, name))]:
            yield f'{stated} has another "{wrong[0]}" than its tokens give'
