"""The JSON that `rowseed generate --json` writes and `--replay` reads."""

import json
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rowseed._requests.json_values import checked, parsed

from .lines import FORMAT, checked_stored
from .prompts import Messages
from .samples import Params, Tokens, params_of
from .source import Source


class Request(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | Messages
    params: Params
    tokens: Tokens | None = None  # the new ones
    text: str | None = None
    options: dict[str, Any] | None = None  # as in `Prompt`

    def __post_init__(self) -> None:
        self.params = params_of(self.params)


class Record(Source, kw_only=True, forbid_unknown_fields=True):
    model: str
    max_new_tokens: Annotated[int, Meta(ge=1)]
    stop: list[Annotated[str, Meta(min_length=1)]] | None = None  # without it, the generation config stays in force
    end_tokens: Tokens | None = None
    date: str | None = None
    requests: Annotated[list[Request], Meta(min_length=1)]

    def to_json(self) -> str:
        def known(struct: msgspec.Struct) -> dict[str, Any]:
            fields = msgspec.structs.asdict(struct)
            return {name: value for name, value in fields.items() if value is not None or name == "revision"}

        requests = [{**known(it), "params": json.loads(it.params.to_json())} for it in self.requests]
        return json.dumps({"format": FORMAT, **known(self), "requests": requests}, indent=2)

    @classmethod
    def from_json(cls, data: bytes, file: str = "the record") -> "Record":
        return checked_stored(file, checked(file, parsed(file, data), dict[str, Any]), cls)
