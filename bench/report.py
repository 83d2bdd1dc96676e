"""A run's results, kept on disk as JSON and Markdown while they come in."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from .timing import Timing


@dataclasses.dataclass(frozen=True)
class Figure:
    """One cell of a table. `met` is None without a target."""

    value: float | str
    target: str | None = None
    met: bool | None = None

    def __str__(self) -> str:
        text = self.value if isinstance(self.value, str) else rounded(self.value)
        if self.target is None:
            return text
        return f"{text} ({self.target}{', MISSED' if self.met is False else ''})"


def at_most(value: float, limit: float | None) -> Figure:
    return Figure(value) if limit is None else Figure(value, f"<= {limit:g}", value <= limit)


def at_least(value: float, limit: float) -> Figure:
    return Figure(value, f">= {limit:g}", value >= limit)


def rounded(value: float) -> str:
    """Three significant digits, but all of the whole part."""
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    return f"{value:,.{min(4, max(0, 2 - math.floor(math.log10(abs(value)))))}f}"


@dataclasses.dataclass
class Row:
    case: dict[str, Any]
    figures: dict[str, Figure]
    microseconds: dict[str, Timing] = dataclasses.field(default_factory=dict)
    plain_read: str | None = None  # which read was the fastest


@dataclasses.dataclass
class Table:
    name: str
    about: str
    rows: list[Row] = dataclasses.field(default_factory=list)

    def shared_case(self) -> dict[str, Any]:
        """What all rows have in common."""
        first, *others = [row.case for row in self.rows]
        return {key: value for key, value in first.items() if others and all(c.get(key) == value for c in others)}

    def cells(self) -> list[list[str]]:
        """The header, then the rows."""
        shared = self.shared_case()
        keys = dict.fromkeys(key for row in self.rows for key in row.case if key not in shared)
        names = dict.fromkeys(name for row in self.rows for name in row.figures)
        body = [
            [*(_text(row.case.get(key, "")) for key in keys), *(str(row.figures.get(name, "")) for name in names)]
            for row in self.rows
        ]
        return [[*keys, *names], *body]

    def caption(self) -> str:
        shared = self.shared_case()
        return f"{self.about} All rows: {describe(shared)}." if shared else self.about


@dataclasses.dataclass
class Report:
    environment: dict[str, Any]
    tables: list[Table] = dataclasses.field(default_factory=list)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)

    def filled_tables(self) -> list[Table]:
        return [table for table in self.tables if table.rows]

    def verdicts(self) -> list[bool]:
        figures = [figure for table in self.tables for row in table.rows for figure in row.figures.values()]
        return [figure.met for figure in figures if figure.met is not None]

    def heading(self) -> str:
        about = self.environment
        versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
        hardware = about["gpu"] or f"{about['cpu']} ({about['simd']})"
        warning = "A rehearsal at a tiny size: its times mean nothing. " if about.get("rehearsal") else ""
        return f"{warning}{hardware}; {versions}; {about['date']}."

    def closing(self) -> list[str]:
        verdicts = self.verdicts()
        score = [f"{sum(verdicts)} of {len(verdicts)} targets met."] if verdicts else []
        return [*score, *(f"Left out: {what}: {why}" for what, why in self.left_out.items())]

    def markdown(self) -> str:
        parts = [self.heading()]
        for table in self.filled_tables():
            header, *body = table.cells()
            lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body)]
            parts += [f"## {table.name}", table.caption(), "\n".join(lines)]
        return "\n\n".join([*parts, *self.closing()]) + "\n"

    def save(self, stem: Path) -> None:
        stored = json.dumps({"format": 1, **dataclasses.asdict(self)}, indent=1) + "\n"
        for suffix, text in ((".json", stored), (".md", self.markdown())):
            unfinished = stem.with_suffix(".tmp")  # so that a run that is killed leaves whole files
            unfinished.write_text(text, encoding="utf-8")
            unfinished.replace(stem.with_suffix(suffix))


def describe(case: dict[str, Any]) -> str:
    return ", ".join(
        str(value) if key in ("setting", "dtype") else f"{key} {_text(value)}" for key, value in case.items()
    )


def _text(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)
