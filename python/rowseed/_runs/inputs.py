"""The entries of a file of prompts: JSON Lines, a JSON array, a table, or plain text with a prompt on each line."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from rowseed._requests.json_values import checked, parsed

from . import tables

FORMATS = "json", "csv", "tsv", "text"
_SUFFIXES = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "tsv"}
_LINE_END = re.compile(r"(\r\n?|\n)\ufeff?")  # where files were joined, the second one's mark follows
_STARTS_AS_JSON = re.compile(r"""\s*(\{\s*["']|\[\s*["'{\]])""")
_LINE_OF_JSON = re.compile(r'^[ \t]*([\[{].*)?"(prompt|messages)"\s*:', re.MULTILINE)
_HEADER = re.compile(r'\s*"?\w*"?([,;\t]"?\w+"?)+$', re.MULTILINE)

Entries = Iterator[tuple[str, dict[str, Any]]]  # each with the words that name it in a message


def entries(data: bytes, file: str, form: str | None = None) -> Entries:
    """`form` is one of `FORMATS`. Without it, the file's name says which, or else its text."""
    text = _LINE_END.sub("\n", data.decode(json.detect_encoding(data)))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} of {file} has a NUL character, so it is not text, or it mixes UTF-8 and UTF-16")
    match form or _SUFFIXES.get(PurePath(file).suffix.lower()) or _form_of(text, file):
        case "json":
            return _of_json(text, file)
        case "text":  # a space at a line's end cannot be seen, and would change the prompt's last token
            return ((place, {"prompt": line.rstrip(" \t")}) for place, line in _lines(text, file))
        case table:
            return tables.rows(text, file, "\t" if table == "tsv" else ",")


def _form_of(text: str, file: str) -> str:
    """Excel saves a table as .txt too. What only looks like JSON or a table is refused as one, and never misread."""
    if _STARTS_AS_JSON.match(text) or _LINE_OF_JSON.search(text):
        return "json"
    return "csv" if tables.is_table(text, file) or _HEADER.match(text) else "text"


def _lines(text: str, file: str) -> Iterator[tuple[str, str]]:
    """Blank lines do not count for the number that stands in for an id, so they change no seed."""
    return ((f"line {number} of {file}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _of_json(text: str, file: str) -> Entries:
    is_one_value = re.match(r"\s*(\[|\{[ \t]*\n)", text)
    for place, piece in [(file, text)] if is_one_value else _lines(text, file):
        value = parsed(place, piece)
        if isinstance(value, dict) and isinstance(value.get("prompt", value.get("messages")), dict):
            columns = checked(place, value, dict[str, dict[str, Any]])  # as pandas' to_json writes by default
            rows = dict.fromkeys(row for column in columns.values() for row in column)
            value = [{name: column.get(row) for name, column in columns.items()} for row in rows]
        listed = isinstance(value, list) and (is_one_value or piece.lstrip().startswith("{"))
        for number, entry in enumerate(value if listed else [value], 1):
            own = f"entry {number} of {place}" if listed else place
            yield own, {"prompt": entry} if isinstance(entry, str) else checked(own, entry, dict[str, Any])
