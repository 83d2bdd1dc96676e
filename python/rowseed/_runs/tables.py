"""The rows of a CSV or TSV file, as spreadsheets and pandas save it, with the values that JSON would give them."""

import ast
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from rowseed._requests.json_values import parsed

from .prompts import KEYS

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 10  # lines, since a title may stand above it
_CONTENTS, _TEXTS = {"prompt", "messages"}, {"prompt", "system"}


def has_header(text: str) -> bool:
    """For a file that may be plain text, so the bare word counts only on the first line."""
    found = _header(text, ",")
    return found is not None and (found[0] == 0 or len(found[2]) > 1)


def rows(text: str, file: str, usual_delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if (found := _header(text, usual_delimiter)) is None:
        raise ValueError(
            f'{file} has no header with a column "prompt" or "messages". '
            "If each line is a prompt, pass --input-format text"
        )
    above, delimiter, header = found
    names = [_name(cell) for cell in header]
    if twice := [name for name in KEYS if names.count(name) > 1]:
        raise ValueError(f'{file} has two columns "{twice[0]}"')
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    is_padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    lines = itertools.islice(io.StringIO(text), above + 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    while True:
        place = f"line {above + reader.line_num + 2} of {file}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{place} has a stray quote ({error}): quote the cell, and double each quote in it"
            ) from None
        if cells is None:
            return
        # After a last column of prompts, a delimiter with nothing behind it may be the prompt's own comma.
        if any(cell.strip() or names[-1] in _TEXTS for cell in cells[len(names) :]):
            raise ValueError(f"{place} has more cells than the header: put quotes around one that has {delimiter!r}")
        if any(cell.strip() for cell in cells) and [_name(cell) for cell in cells] != names:
            yield place, {name: _value(place, name, cell) for name, cell in zip(names, cells, strict=False) if cell}


def _header(text: str, usual_delimiter: str) -> tuple[int, str, list[str]] | None:
    """The number of lines above it, its delimiter and its cells."""
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]):
        for delimiter in usual_delimiter + _DELIMITERS if len(line) < csv.field_size_limit() else ():
            cells = next(csv.reader([line], delimiter=delimiter), [])
            if _CONTENTS & {_name(cell) for cell in cells}:
                return number, delimiter, cells
    return None


def _name(cell: str) -> str:
    return cell.strip().strip('"').lower()


def _value(place: str, name: str, cell: str) -> Any:
    """A cell has no type. So an id that reads as an integer is one, and has the seeds that it has in JSON."""
    if name == "id":
        if re.fullmatch(r"[0-9][.,][0-9]+E\+[0-9]+", cell := cell.strip()):
            raise ValueError(f"{place} has the id {cell}, which a spreadsheet has rounded: format that column as text")
        return int(whole[1]) if (whole := re.fullmatch(r"(0|-?[1-9][0-9]{0,17})([.,]0+)?", cell)) else cell or None
    if name not in KEYS or name in _TEXTS:
        return cell
    cell = {"true": "True", "false": "False"}.get(cell.strip().lower(), cell.strip())
    try:
        return parsed(f'"{name}" in {place}', cell)
    except ValueError as not_json:
        try:
            return ast.literal_eval(cell)  # pandas writes a list or a dict as Python does
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise not_json from None
