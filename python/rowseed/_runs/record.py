"""The JSON that `rowseed generate --json` writes and `--replay` reads."""

import json
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rowseed._requests.stored import checked, parsed

from .lines import FORMAT, checked_stored
from .prompts import Messages
from .samples import Params, Tokens, params_of


class Request(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | Messages
    params: Params
    tokens: Tokens | None = None  # the new ones
    text: str | None = None

    def __post_init__(self) -> None:
        self.params = params_of(self.params)


class Record(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str
    max_new_tokens: Annotated[int, Meta(ge=1)]
    revision: str | None = None
    dtype: str | None = None
    device: str | None = None
    versions: dict[str, str] | None = None
    stop: list[Annotated[str, Meta(min_length=1)]] | None = None  # without it, the generation config stays in force
    batch_size: Annotated[int, Meta(ge=1)] | None = None
    date: str | None = None
    requests: Annotated[list[Request], Meta(min_length=1)]

    def to_json(self) -> str:
        fields = msgspec.structs.asdict(self)
        stored = {name: value for name, value in fields.items() if value is not None or name == "revision"}
        stored["requests"] = [
            {**msgspec.structs.asdict(it), "params": json.loads(it.params.to_json())} for it in self.requests
        ]
        return json.dumps({"format": FORMAT, **stored}, indent=2)

    @classmethod
    def from_json(cls, data: bytes, file: str = "the record") -> "Record":
        return checked_stored(file, checked(file, parsed(file, data), dict[str, Any]), cls)
