"""The rows of a CSV or TSV file, as spreadsheets and pandas save it, with the values that JSON would give them."""

import ast
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rowseed._requests.json_values import parsed
from rowseed._requests.loaders.keys import snake_case

from .prompts import KEYS

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 10  # lines, since a title may stand above it
_CONTENTS, _TEXTS = {"prompt", "messages"}, {"prompt", "system"}
_CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class _Header(NamedTuple):
    above: int  # lines
    delimiter: str
    cells: list[str]

    @property
    def rank(self) -> tuple[int, int]:
        """How much it looks like one: by its known columns, and then by all that have a name."""
        return len({*KEYS} & {*map(_name, self.cells)}), sum(map(bool, self.cells))

    @property
    def is_prose(self) -> bool:
        return any(cell.startswith(" ") for cell in self.cells) and any(" " in cell.strip() for cell in self.cells)


def is_table(text: str, file: str) -> bool:
    """For a file that may be plain text, in which a sentence can have the word "prompt" between two commas."""
    header = next(_headers(text, ","), None)
    if header is None or (header.above and len(header.cells) == 1):
        return False
    titles = text.split("\n", header.above)[: header.above]  # a spreadsheet fills their rows with delimiters
    if header.is_prose or any(line.strip() and not line.endswith(header.delimiter) for line in titles):
        raise ValueError(
            f"line {header.above + 1} of {file} may be a table's header or a prompt: pass --input-format csv or text"
        )
    return True


def rows(text: str, file: str, usual_delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not (found := list(_headers(text, usual_delimiter))):
        raise ValueError(
            f'{file} has no header with a column "prompt" or "messages". '
            "If each line is a prompt, pass --input-format text"
        )
    above, delimiter, header = found[0]
    rivals = (it for it in found if it.delimiter == delimiter and not it.is_prose)
    if better := [it.above + 1 for it in rivals if it.rank > found[0].rank]:
        raise ValueError(f"line {above + 1} or {better[0]} of {file} may be its header: remove what is above that")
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


def _headers(text: str, usual_delimiter: str) -> Iterator[_Header]:
    """The lines that could be the header. None lies within a quoted cell of an earlier one's rows."""
    quotes = None  # since the first
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]):
        is_possible = len(line) < csv.field_size_limit() and not (quotes or 0) % 2
        for delimiter in usual_delimiter + _DELIMITERS if is_possible else ():
            cells = next(csv.reader([line], delimiter=delimiter), [])
            if _CONTENTS & {_name(cell) for cell in cells}:
                yield _Header(number, delimiter, cells)
                quotes = 0
                break
        quotes = None if quotes is None else quotes + line.count('"')


def _name(cell: str) -> str:
    return snake_case(cell.strip().strip('"'))


def _is_chat(cell: str) -> bool:
    """One that was cut off counts, and is then refused. A text that quotes a chat and goes on does not."""
    return bool(_CHAT_START.match(cell)) and (cell.rstrip().endswith("]") or not re.search(r"\}\s*\]", cell))


def _value(place: str, name: str, cell: str) -> Any:
    """A cell has no type. So an id that reads as an integer is one, and has the seeds that it has in JSON."""
    if name == "id":
        if re.fullmatch(r"[0-9][.,][0-9]+E\+[0-9]+", cell := cell.strip()):
            raise ValueError(f"{place} has the id {cell}, which a spreadsheet has rounded: format that column as text")
        if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", cell):
            raise ValueError(f"{place} has the id {cell}, which may have thousands or decimals: write it without")
        return int(whole[1]) if (whole := re.fullmatch(r"(0|-?[1-9][0-9]{0,17})([.,]0+)?", cell)) else cell or None
    if name not in KEYS or (name in _TEXTS and not (name == "prompt" and _is_chat(cell))):
        return cell
    cell = {"true": "True", "false": "False"}.get(cell.strip().lower(), cell.strip())
    try:
        return parsed(f'"{name}" in {place}', cell)
    except ValueError as not_json:
        try:
            return ast.literal_eval(cell)  # pandas writes a list or a dict as Python does
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise not_json from None
