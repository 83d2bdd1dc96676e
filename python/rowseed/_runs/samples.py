"""The run format. Each line is a whole sample, so runs can be cut, shuffled and joined with the usual tools."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rowseed._api.storing import fields_of
from rowseed._requests.params import SamplingParams

from .lines import Id, checked_id, objects

FORMAT = 1
LINE_START = b'{"format": %d, "id": ' % FORMAT
_SHOWN = 60  # characters of a value in a message
_REQUIRED = {"format": int, "params": dict, "prompt_tokens": list, "tokens": list}
_OPTIONAL = {"sample": int, "text": str, "finish": str, "leads": list, "model": str, "revision": str, "dtype": str}
_OPTIONAL |= {"device": str, "run_seed": str, "max_new_tokens": int, "stop": list, "date": str, "versions": dict}


@dataclasses.dataclass(kw_only=True)
class Sample:
    """Token j is drawn at the offset `len(prompt_tokens) + j`."""

    id: Id
    sample: int = 0
    text: str | None = None
    finish: str | None = None
    tokens: list[int] = dataclasses.field(default_factory=list)
    leads: list[float | None] | None = None  # over the runner-up, in nats; None where no other token was kept
    prompt_tokens: list[int]
    params: SamplingParams
    run_seed: str | None = None
    max_new_tokens: int | None = None
    stop: list[str] | None = None
    date: str | None = None  # that the chat template saw, if it reads one
    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    device: str | None = None
    versions: dict[str, str] | None = None

    @property
    def key(self) -> tuple[Id, int]:
        return self.id, self.sample

    def __str__(self) -> str:
        return f"id {json.dumps(self.id, ensure_ascii=False)}, sample {self.sample}"

    def to_line(self) -> bytes:
        stored = {"format": FORMAT, **vars(self), "params": json.loads(self.params.to_json())}
        return json.dumps(stored, allow_nan=False).encode() + b"\n"


def read_run(path: Path) -> list[Sample]:
    if not (samples := parse_run(path.read_bytes(), str(path))):
        raise ValueError(f"{path} has no samples")
    return samples


def parse_run(data: bytes, file: str) -> list[Sample]:
    places: dict[tuple[Id, int], str] = {}
    samples = []
    for place, line in objects(data, file):
        samples.append(sample := _sample(place, line))
        if places.setdefault(sample.key, place) != place:
            raise ValueError(f"{place} repeats {sample}, of {places[sample.key]}")
    return samples


def _sample(place: str, line: dict[str, Any]) -> Sample:
    """Fields that a user has added, such as a score, are passed over."""
    if line.get("format", FORMAT) != FORMAT:
        raise ValueError(f'in {place}, "format" is {line["format"]!r}, but this rowseed reads only format {FORMAT}')
    known = {key: value for key, value in line.items() if key in _REQUIRED | _OPTIONAL and value is not None}
    fields = fields_of(place, known, _REQUIRED, _OPTIONAL)
    del fields["format"]
    for name in "prompt_tokens", "tokens":
        if not all(type(token) is int and token >= 0 for token in fields[name]):
            raise ValueError(f'in {place}, "{name}" must hold token ids, with no padding')
    if not fields["prompt_tokens"]:
        raise ValueError(f'in {place}, "prompt_tokens" is empty')
    leads = fields.get("leads", fields["tokens"])
    if len(leads) != len(fields["tokens"]) or not all(_is_lead(lead) for lead in leads):
        raise ValueError(f'in {place}, "leads" must have a number or null for each token')
    if not re.fullmatch("-?[0-9]{1,20}", fields.get("run_seed", "0")):
        raise ValueError(f'in {place}, "run_seed" must be a decimal integer')
    try:
        fields["params"] = SamplingParams.from_json(json.dumps(fields["params"]))
    except ValueError as error:
        raise ValueError(f"in {place}: {error}") from None
    return Sample(id=checked_id(place, line.get("id")), **fields)


def _is_lead(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 <= value < 1e300)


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
