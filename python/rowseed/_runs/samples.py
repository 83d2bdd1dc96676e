"""The run format. Each line is a whole sample, so runs can be cut, shuffled and joined with the usual tools."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from rowseed import SamplingParams

from .lines import FORMAT, Id, checked_stored, objects

LINE_START = b'{"format": %d, "id": ' % FORMAT
_SHOWN = 60  # characters of a value in a message

Tokens = list[Annotated[int, Meta(ge=0)]]
if TYPE_CHECKING:
    Params = SamplingParams
else:
    Params = Any  # msgspec hands it on as it is, since `SamplingParams` reads its own JSON


def params_of(stored: Any) -> SamplingParams:
    return stored if isinstance(stored, SamplingParams) else SamplingParams.from_json(json.dumps(stored))


class Sample(msgspec.Struct, kw_only=True):
    """Token j is drawn at the offset `len(prompt_tokens) + j`."""

    id: Id
    sample: int = 0
    text: str | None = None
    finish: str | None = None
    tokens: Tokens
    leads: list[Annotated[float, Meta(ge=0, lt=1e300)] | None] | None = None  # over the runner-up, in nats
    prompt_tokens: Annotated[Tokens, Meta(min_length=1)]
    params: Params
    run_seed: Annotated[str, Meta(pattern="^-?[0-9]{1,20}$")] | None = None
    max_new_tokens: int | None = None
    stop: list[str] | None = None
    date: str | None = None  # that the chat template saw, if it reads one
    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    device: str | None = None
    versions: dict[str, str] | None = None

    def __post_init__(self) -> None:
        self.params = params_of(self.params)
        if self.leads is not None and len(self.leads) != len(self.tokens):
            raise ValueError('"leads" must have a number or null for each token')

    @property
    def key(self) -> tuple[Id, int]:
        return self.id, self.sample

    def __str__(self) -> str:
        return f"id {json.dumps(self.id, ensure_ascii=False)}, sample {self.sample}"

    def with_settings(self, **settings: Any) -> "Sample":
        return msgspec.structs.replace(self, params=dataclasses.replace(self.params, **settings))

    def to_line(self) -> bytes:
        stored = {"format": FORMAT, **msgspec.structs.asdict(self), "params": json.loads(self.params.to_json())}
        return json.dumps(stored, allow_nan=False).encode() + b"\n"


def read_run(path: Path) -> list[Sample]:
    if not (samples := parse_run(path.read_bytes(), str(path))):
        raise ValueError(f"{path} has no samples")
    return samples


def parse_run(data: bytes, file: str) -> list[Sample]:
    """Fields that a user has added, such as a score, are passed over."""
    places: dict[tuple[Id, int], str] = {}
    samples = []
    for place, line in objects(data, file):
        samples.append(sample := checked_stored(place, line, Sample))
        if places.setdefault(sample.key, place) != place:
            raise ValueError(f"{place} repeats {sample}, of {places[sample.key]}")
    return samples


def differences(a: Sample, b: Sample, names: tuple[str, ...]) -> list[str]:
    """In words. "params" stands for each of its fields."""
    pairs = {name: (getattr(a, name), getattr(b, name)) for name in names if name != "params"}
    if "params" in names:
        pairs |= {name: (value, getattr(b.params, name)) for name, value in vars(a.params).items()}
    return [_in_words(name, x, y) for name, (x, y) in pairs.items() if x != y]


def _in_words(name: str, a: Any, b: Any) -> str:
    """Long lists are shown from where they part."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple) and max(len(str(a)), len(str(b))) > _SHOWN:
        at = common(a, b)
        name, a, b = f"{name}[{at}:]", a[at:], b[at:]
    return f"{name} {str(a)[:_SHOWN]} and {str(b)[:_SHOWN]}"


def common(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the start that they share."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
