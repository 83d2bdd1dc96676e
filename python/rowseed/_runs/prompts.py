"""The input of a run: what each entry asks for. A key that would change its prompt is honoured or refused."""

import dataclasses
import json
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from rowseed import SamplingParams
from rowseed._requests.json_values import checked, parsed
from rowseed._requests.loaders.keys import snake_case

from .lines import Id, checked_text

Messages = list[dict[str, Any]]

# An entry may have columns of its own, such as its answer. In a request to an engine, these would have an effect.
_REFUSED = {field.name for field in dataclasses.fields(SamplingParams)} | {
    *("params", "sampling_params", "body", "extra_body", "max_tokens", "max_new_tokens", "max_completion_tokens"),
    *("min_new_tokens", "stop", "stop_token_ids", "ignore_eos", "response_format", "structured_outputs"),
    *("system_prompt", "prefix", "suffix", "chat_template", "tool_choice", "functions", "reasoning_effort"),
    *("prompt_token_ids", "prompt_embeds", "truncate_prompt_tokens", "multi_modal_data", "image", "images", "audio"),
}
_FOR_CHATS = "system", "tools", "documents", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"
_OPTIONS = *_FOR_CHATS[1:], "add_special_tokens"


class Prompt(NamedTuple):
    id: Id
    content: str | Messages
    place: str  # names it in a message
    options: dict[str, Any]  # the keys that say how the content becomes tokens, under vLLM's names
    columns: dict[str, Any]  # the user's own keys

    @property
    def ends_in_an_answer(self) -> bool:
        last = {} if isinstance(self.content, str) else self.content[-1]
        return last.get("role") == "assistant" and "tool_calls" not in last


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Function(msgspec.Struct):
    arguments: str | dict[str, Any] | None = None


class _Call(msgspec.Struct):
    function: _Function | None = None


class _Message(msgspec.Struct):
    role: Annotated[str, msgspec.Meta(pattern=r"^[a-z_]+\Z")]  # most templates would write "User" into the prompt
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None

    def __post_init__(self) -> None:
        if self.content is None and not self.tool_calls:
            raise ValueError("Object missing required field `content`")


_Chat = Annotated[list[_Message], msgspec.Meta(min_length=1)]


class _Entry(msgspec.Struct):
    id: Id | None = None
    prompt: str | _Chat | None = None  # TRL's data sets have their chats here
    messages: _Chat | None = None
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None


KEYS: tuple[str, ...] = _Entry.__struct_fields__


def prompts_in(entries: Iterable[tuple[str, dict[str, Any]]], as_chats: bool = False) -> list[Prompt]:
    """Each entry comes with the words that name it. One that has no id gets its number, from 1."""
    prompts: dict[Id, Prompt] = {}
    for number, (place, entry) in enumerate(entries, 1):
        prompt = _prompt(place, entry, number, as_chats)
        if prompts.setdefault(prompt.id, prompt) is not prompt:
            raise ValueError(f"{place} repeats the id {json.dumps(prompt.id)} of {prompts[prompt.id].place}")
    return list(prompts.values())


def _prompt(place: str, entry: dict[str, Any], number: int, as_chat: bool) -> Prompt:
    # pandas writes a missing value as null or NaN, and then all the integers of its column with a decimal point.
    given = {key: it for key, it in entry.items() if it is not None and not (type(it) is float and math.isnan(it))}
    if type(own := given.get("id")) is float and own.is_integer() and abs(own) < 1 << 53:
        given["id"] = int(own)
    for key in given:
        if (meant := snake_case(key)) in _REFUSED:
            raise ValueError(f"{place} has {json.dumps(key)}, which a line cannot set: remove or rename it")
        if meant != key and meant in KEYS and meant not in given:
            raise ValueError(f'{place} has {json.dumps(key)}: write it as "{meant}"')
    checked(place, given, _Entry)
    if ("prompt" in given) == ("messages" in given):
        keys = json.dumps(list(given))[:100]
        raise ValueError(f'{place} must have either "prompt" or "messages", but it has values for {keys}')
    checked_text(place, json.dumps([given.get(key) for key in KEYS], ensure_ascii=False))

    content: Any = given.get("prompt", given.get("messages"))
    if isinstance(content, str) and as_chat:
        content = [{"role": "user", "content": content}]
    if isinstance(content, str):
        if for_chats := [key for key in _FOR_CHATS if given.get(key)]:
            raise ValueError(f'{place} has "{for_chats[0]}", which only a chat can have: pass --chat')
    else:
        if given.get("system") and content[0]["role"] == "system":
            raise ValueError(f'{place} has "system", and a system message too: give one of them')
        system = [{"role": "system", "content": given["system"]}] if given.get("system") else []
        content = [*system, *(_message(place, message) for message in content)]
    options = {key: given[key] for key in _OPTIONS if key in given}
    columns = {key: value for key, value in given.items() if key not in KEYS}
    return Prompt(given.get("id", number), content, place, options, columns)


def _message(place: str, message: dict[str, Any]) -> dict[str, Any]:
    """As vLLM hands it to a template, which asks whether a key is there, and takes a call's arguments as an object."""
    message = {"content": ""} | {key: value for key, value in message.items() if value not in (None, [])}
    for call in message.get("tool_calls", ()):
        if isinstance(arguments := (call.get("function") or {}).get("arguments"), str):
            call["function"]["arguments"] = parsed(f"a tool call's arguments in {place}", arguments or "{}")
    return message
