"""The input of a run: a prompt or a chat on each line."""

import dataclasses
import json
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from rowseed import SamplingParams
from rowseed._requests.stored import checked

from .lines import Id, checked_text, objects

Messages = list[dict[str, Any]]

# A line may have columns of its own, such as its answer. These would look as if they had an effect.
_SETTINGS = {field.name for field in dataclasses.fields(SamplingParams)}
_SETTINGS |= {"params", "max_tokens", "max_new_tokens", "max_completion_tokens", "stop", "system", "tools"}


class Prompt(NamedTuple):
    id: Id
    content: str | Messages
    place: str  # names it in a message


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    role: Annotated[str, msgspec.Meta(pattern=r"^[a-z_]+\Z")]  # most templates would write "User" into the prompt
    content: str | list[_Part]


class _Line(msgspec.Struct):
    id: Id | None = None
    prompt: str | None = None
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)] | None = None


def read_prompts(data: bytes, file: str) -> list[Prompt]:
    """Blank lines do not count for the number that stands in for an id, so they change no seed."""
    prompts: dict[Id, Prompt] = {}
    for number, (place, line) in enumerate(objects(data, file), 1):
        prompt = prompt_of(place, line, number)
        if prompts.setdefault(prompt.id, prompt) is not prompt:
            raise ValueError(f"{place} repeats the id {json.dumps(prompt.id)} of {prompts[prompt.id].place}")
    if not prompts:
        raise ValueError(f"{file} has no prompts")
    return list(prompts.values())


def prompt_of(place: str, line: dict[str, Any], number: int) -> Prompt:
    for key, value in line.items():
        if key in _SETTINGS and value is not None:
            raise ValueError(f'{place} has "{key}", which a line cannot set: remove or rename it')
        if (meant := key.strip().lower()) != key and meant in _Line.__struct_fields__ and meant not in line:
            raise ValueError(f'{place} has {json.dumps(key)}: write it as "{meant}"')
    given = checked(place, line, _Line)
    if (given.prompt is None) == (given.messages is None):
        keys = json.dumps([key for key in line if line[key] is not None])[:100]
        raise ValueError(f'{place} must have either "prompt" or "messages", but it has values for {keys}')
    content = [_joined(message) for message in line["messages"]] if given.prompt is None else given.prompt
    checked_text(place, json.dumps([given.id, content], ensure_ascii=False))
    return Prompt(number if given.id is None else given.id, content, place)


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's other form of content is a list of parts. vLLM joins them with newlines too."""
    parts = message["content"]
    return message if isinstance(parts, str) else {**message, "content": "\n".join(part["text"] for part in parts)}
