"""The run format. Each line is a whole sample, so runs can be cut, shuffled and joined with the usual tools."""

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from rowseed import SamplingParams
from rowseed._requests.json_values import checked, parsed

from .lines import FORMAT, Id, checked_stored
from .source import SOURCE_FIELDS, Source

_SHOWN = 60  # characters of a value in a message
# The first runs had these, even where they were null. Any other field is written only if it is known.
_ALWAYS_WRITTEN = "text", "finish", "leads", "run_seed", "date", "revision"

Tokens = list[Annotated[int, Meta(ge=0)]]
if TYPE_CHECKING:
    Params = SamplingParams
else:
    Params = Any  # msgspec hands it on as it is, since `SamplingParams` reads its own JSON


def params_of(stored: Any) -> SamplingParams:
    return stored if isinstance(stored, SamplingParams) else SamplingParams.from_json(json.dumps(stored))


def stored_lead(lead: float) -> float | None:
    return round(lead, 4) if lead < math.inf else None


class Key(NamedTuple):
    id: Id
    sample: int

    def __str__(self) -> str:
        return f"id {json.dumps(self.id, ensure_ascii=False)}, sample {self.sample}"


class Sample(Source, kw_only=True):
    """Token j is drawn at the offset `len(prompt_tokens) + j`."""

    id: Id
    sample: int = 0
    text: str | None = None
    finish: str | None = None
    tokens: Tokens
    leads: list[Annotated[float, Meta(ge=0, lt=1e300)] | None] | None = None  # over the runner-up, in nats
    prompt_tokens: Annotated[Tokens, Meta(min_length=1)]
    params: Params
    run_seed: Annotated[str, Meta(pattern="^-?[0-9]{1,20}$")] | int | None = None  # pandas makes it a number
    max_new_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop: list[str] | None = None
    end_tokens: Tokens | None = None
    date: str | None = None  # that the chat template saw, if it reads one

    def __post_init__(self) -> None:
        self.params = params_of(self.params)
        self.run_seed = None if self.run_seed is None else str(self.run_seed)
        if self.leads is not None and len(self.leads) != len(self.tokens):
            raise ValueError('"leads" must have a number or null for each token')

    @property
    def key(self) -> Key:
        return Key(self.id, self.sample)

    def __str__(self) -> str:
        return str(self.key)

    def with_settings(self, **settings: Any) -> "Sample":
        return msgspec.structs.replace(self, params=dataclasses.replace(self.params, **settings))

    def to_line(self) -> bytes:
        """It starts with the id and ends with the versions, by which `RunFile` knows a line that was cut off."""
        names = *self.__struct_fields__[len(SOURCE_FIELDS) :], *SOURCE_FIELDS
        stored = {name: it for name in names if (it := getattr(self, name)) is not None or name in _ALWAYS_WRITTEN}
        stored["params"] = json.loads(self.params.to_json())
        return json.dumps({"format": FORMAT, **stored}, allow_nan=False).encode() + b"\n"

    @classmethod
    def from_line(cls, place: str, line: bytes) -> "Sample":
        """Fields that a user has added, such as a score, are passed over."""
        return checked_stored(place, checked(place, parsed(place, line), dict[str, Any]), cls)


def differences(a: Sample, b: Sample, names: Iterable[str]) -> list[str]:
    """In words. "params" stands for each of its fields, and "versions" for each package."""
    pairs = {name: (getattr(a, name), getattr(b, name)) for name in names}
    if pairs.pop("params", None):
        pairs |= {name: (value, getattr(b.params, name)) for name, value in vars(a.params).items()}
    if "versions" in pairs and a.versions and b.versions:
        del pairs["versions"]
        pairs |= {f"versions of {it}": (a.versions[it], b.versions[it]) for it in a.versions if it in b.versions}
    return [_in_words(name, x, y) for name, (x, y) in pairs.items() if x != y]


def _in_words(name: str, a: Any, b: Any) -> str:
    """Long values are shown from where they part."""
    if type(a) is type(b) and isinstance(a, list | tuple | str) and max(len(str(a)), len(str(b))) > _SHOWN:
        at = common(a, b)
        name, a, b = f"{name}[{at}:]" if at else name, a[at:], b[at:]
    return f"{name} {str(a)[:_SHOWN]} and {str(b)[:_SHOWN]}"


def common(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the start that they share."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
