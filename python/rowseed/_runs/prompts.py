"""The input of a run: a prompt or a chat on each line."""

import dataclasses
import json
import re
from typing import Any, NamedTuple

from rowseed._api.storing import fields_of
from rowseed._requests.params import SamplingParams

from .lines import Id, checked_id, checked_text, objects

Messages = list[dict[str, Any]]

_KEYS: dict[str, type] = {"prompt": str, "messages": list}
# A line may have columns of its own, such as its answer. These would look as if they had an effect.
_SETTINGS = {field.name for field in dataclasses.fields(SamplingParams)}
_SETTINGS |= {"params", "max_tokens", "max_new_tokens", "max_completion_tokens", "stop", "system", "tools"}


class Prompt(NamedTuple):
    id: Id
    content: str | Messages
    place: str  # names it in a message


def read_prompts(data: bytes, file: str) -> list[Prompt]:
    """Blank lines do not count for the number that stands in for an id, so they change no seed."""
    prompts: dict[Id, Prompt] = {}
    for number, (place, line) in enumerate(objects(data, file), 1):
        own = number if line.get("id") is None else checked_id(place, line["id"])
        if own in prompts:
            raise ValueError(f"{place} repeats the id {json.dumps(own)} of {prompts[own].place}")
        prompts[own] = Prompt(own, _content(place, line), place)
    if not prompts:
        raise ValueError(f"{file} has no prompts")
    return list(prompts.values())


def _content(place: str, line: dict[str, Any]) -> str | Messages:
    for key, value in line.items():
        if key in _SETTINGS and value is not None:
            raise ValueError(f'{place} has "{key}", which a line cannot set: remove or rename it')
        if (meant := key.strip().lower()) != key and meant in ("id", *_KEYS) and meant not in line:
            raise ValueError(f'{place} has {json.dumps(key)}: write it as "{meant}"')
    given = fields_of(place, {key: line[key] for key in _KEYS if line.get(key) is not None}, {}, _KEYS)
    if len(given) != 1:
        keys = json.dumps([key for key in line if line[key] is not None])[:100]
        raise ValueError(f'{place} must have either "prompt" or "messages", but it has values for {keys}')
    if "prompt" in given:
        return checked_text(f"the prompt in {place}", given["prompt"])
    messages: Messages = given["messages"]
    if not messages:
        raise ValueError(f'in {place}, "messages" is empty')
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            message["content"] = _joined(f"message {number} in {place}", message["content"])
        for key in "role", "content":
            if not isinstance(message, dict) or not isinstance(message.get(key), str):
                raise ValueError(f'message {number} in {place} must be an object whose "{key}" is a string')
            checked_text(f"message {number} in {place}", message[key])
        if not re.fullmatch("[a-z_]+", message["role"]):  # most templates would write it into the prompt as it is
            raise ValueError(f'message {number} in {place} has the role {message["role"]!r}: write it like "user"')
    return messages


def _joined(place: str, parts: list[Any]) -> str:
    """OpenAI's other form of content. vLLM joins it with newlines too."""
    if not all(isinstance(it, dict) and it.get("type") == "text" and isinstance(it.get("text"), str) for it in parts):
        raise ValueError(f'{place} has a part that is not {{"type": "text", "text": ...}}: a run takes only text')
    return "\n".join(part["text"] for part in parts)
