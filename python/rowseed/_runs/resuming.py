"""Whether a command may add to a run: it has to be one that would have drawn the samples that are there."""

from collections.abc import Iterator, Mapping, Set
from typing import Protocol

from rowseed import _terminal

from .samples import Key, Sample, differences
from .source import conflicts, fields_of
from .writing import RunFile

_ASKED_FOR = "run_seed", "max_new_tokens", "stop", "prompt_tokens", "params"


class Drawer(Protocol):
    """What draws a command's samples: a model in this process, or a server."""

    def draw(self, planned: list[Sample], done: Set[Key]) -> Iterator[list[Sample]]:
        """Copies of those that are not done, with their tokens, as they get ready."""

    def trial(self, planned: list[Sample], stored: Mapping[Key, list[int]]) -> str | None:
        """Draws some stored samples again. It says how their tokens differ, or gives None if they agree."""


def check(file: RunFile, planned: list[Sample], drawer: Drawer) -> None:
    wanted, tokens, refusal = {sample.key: sample for sample in planned}, {}, f"cannot resume {file.path}"
    last = None
    for last in file.samples():
        if (own := wanted.get(last.key)) is None:
            raise ValueError(f"{refusal}: it has {last}, which these prompts and -n do not give")
        # Another source or prompt often brings other settings, so the first group that differs names the cause.
        if found := differences(last, own, conflicts(last, own)) or differences(last, own, _ASKED_FOR)[:1]:
            raise ValueError(f"{refusal}: for {last}, the run and this command have {'; '.join(found)}")
        tokens[last.key] = last.tokens
    if last is None or len(tokens) == len(planned):
        return
    # The last sample has passed a trial against those before it. A server does not say which weights it has.
    if last.server is not None or fields_of(last) != fields_of(planned[0]):
        _terminal.tell("The run does not show that its logits are this command's. Drawing stored samples again.")
        if fault := drawer.trial(planned, tokens):
            unsettled = "; ".join(differences(last, planned[0], fields_of(last)))
            raise ValueError(
                f"{refusal}: {fault}" + (f". The run and this command have {unsettled}" if unsettled else "")
            )
