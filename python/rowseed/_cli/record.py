"""The JSON that `rowseed generate --json` writes and `--replay` reads."""

import dataclasses
import json
from typing import Any

from rowseed._api.storing import fields_of, load_json
from rowseed._requests.params import SamplingParams

_FORMAT = 1


@dataclasses.dataclass
class Request:
    prompt: str
    params: SamplingParams
    tokens: list[int] | None = None  # the new ones
    text: str | None = None


@dataclasses.dataclass
class Record:
    model: str
    max_new_tokens: int
    requests: list[Request]
    revision: str | None = None
    dtype: str | None = None
    device: str | None = None
    versions: dict[str, str] | None = None

    def to_json(self) -> str:
        stored = {"format": _FORMAT, **vars(self)}
        del stored["requests"]
        requests = [{**vars(request), "params": json.loads(request.params.to_json())} for request in self.requests]
        return json.dumps({**stored, "requests": requests}, indent=2)

    @classmethod
    def from_json(cls, data: bytes) -> "Record":
        stored = load_json(data, "it")
        if isinstance(stored, dict) and stored.get("format", _FORMAT) != _FORMAT:
            raise ValueError(f'its "format" is {stored["format"]!r}, but this rowseed reads only format {_FORMAT}')
        fields = fields_of(
            "the record",
            stored,
            required={"format": int, "model": str, "max_new_tokens": int, "requests": list},
            optional={"revision": str, "dtype": str, "device": str, "versions": dict},
        )
        del fields["format"]
        fields["requests"] = [_request(f"request {n}", entry) for n, entry in enumerate(fields["requests"], 1)]
        if not fields["requests"]:
            raise ValueError('"requests" is empty')
        return cls(**fields)


def _request(name: str, stored: Any) -> Request:
    fields = fields_of(name, stored, required={"prompt": str, "params": dict}, optional={"tokens": list, "text": str})
    if any(type(token) is not int for token in fields.get("tokens") or ()):
        raise ValueError(f'in {name}, "tokens" must hold integers')
    try:
        fields["params"] = SamplingParams.from_json(json.dumps(fields["params"]))
    except ValueError as error:
        raise ValueError(f"in {name}: {error}") from None
    return Request(**fields)
