"""The JSON of `SamplingParams`, which its pickle holds too. What any release wrote opens in every later one."""

import collections
import json
import math
from typing import Annotated, Any, Literal

import msgspec

from rowseed._core.batch import STREAM

from .samplers import FIELDS

# JSON has no infinity, and JavaScript rounds integers past 2**53. So those and the seed are stored as text.
_Real = float | Literal["inf", "-inf"]
_KINDS = {name: _Real if field.kind is float else field.kind for name, field in FIELDS.items()}
_KINDS["seed"] = int | Annotated[str, msgspec.Meta(pattern=r"^-?[0-9]{1,20}$")]
_KINDS["logit_bias"] = dict[str, _Real] | list[tuple[int, float]]
_Stored = msgspec.defstruct(
    "Stored", [(name, kind | None, None) for name, kind in _KINDS.items()], forbid_unknown_fields=True
)


def to_json(fields: dict[str, Any]) -> str:
    def text_if_infinite(value: Any) -> Any:
        return str(value) if value in (math.inf, -math.inf) else value

    stored = {name: text_if_infinite(value) for name, value in fields.items()}
    bias = {token: text_if_infinite(value) for token, value in fields["logit_bias"]}
    return json.dumps({"stream": STREAM, **stored, "seed": str(fields["seed"]), "logit_bias": bias})


def from_json(text: str | bytes) -> dict[str, Any]:
    """The keywords of `SamplingParams`."""
    stored = checked("SamplingParams JSON", parsed("SamplingParams JSON", text), dict)
    stream = stored.pop("stream", None)
    if type(stream) is not int or stored.get("seed") is None:  # a request body's "stream" is true or false
        raise ValueError(
            'SamplingParams JSON needs a "stream" that is a number, and a "seed", or it cannot be replayed; '
            "for other programs' settings, use from_openai, from_llama_cpp or from_generation_config"
        )
    if stream != STREAM:
        raise ValueError(f"SamplingParams JSON is for stream {stream}, but this rowseed has only stream {STREAM}")
    checked("SamplingParams JSON", stored, _Stored)
    fields = {
        name: float(it) if FIELDS[name].kind is float and it in ("inf", "-inf") else it for name, it in stored.items()
    }
    if isinstance(bias := fields.get("logit_bias"), dict):
        fields["logit_bias"] = {token: float(value) for token, value in bias.items()}
    return {**fields, "seed": int(stored["seed"])}


def parsed(what: str, text: str | bytes) -> Any:
    """Unlike msgspec's reader, `json` takes UTF-16 and Python's -Infinity, and can tell that a key comes twice."""

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            name = collections.Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise ValueError(f"{what} gives {json.dumps(name)} twice")
        return fields

    try:
        return json.loads(text, object_pairs_hook=once_each)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:  # `what` may name a line of a file
        raise ValueError(f"{what} is not valid JSON: {error}".replace(": line 1 column", " at column")) from None


def checked(what: str, value: Any, kind: Any, strict: bool = True) -> Any:
    """`value` as that type. Unless `strict`, a number may be text, and an integer may have a decimal point."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise ValueError(f"in {what}: {error}") from None
