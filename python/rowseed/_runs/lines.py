"""JSON as people save it, with each fault named by its place."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar, cast

import msgspec

from rowseed._requests.stored import checked, parsed

FORMAT = 1  # of a run, and of a record
Id = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | str
_Kind = TypeVar("_Kind")


def objects(data: bytes, file: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line that is not blank: the words that name it in a message, and its object."""
    for number, line in enumerate(data.splitlines(), 1):
        if line.removeprefix(b"\xef\xbb\xbf").strip():
            place = f"line {number} of {file}"
            yield place, checked(place, parsed(place, line), dict[str, Any])


def checked_stored(place: str, stored: dict[str, Any], kind: type[_Kind]) -> _Kind:
    """The format comes first, since another one may have other fields. A null is as good as a field left out."""
    if (found := stored.get("format")) != FORMAT:
        raise ValueError(f'{place} has the "format" {json.dumps(found)}, but this rowseed reads only format {FORMAT}')
    fields = {key: value for key, value in stored.items() if value is not None and key != "format"}
    return cast(_Kind, checked(place, fields, kind))


def checked_text(what: str, text: str) -> str:
    """JSON's escapes, and a command's arguments, can hold half of a character."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} is not valid UTF-8") from None
    return text
