"""What runs, records and files of prompts have in common."""

import json
from typing import Annotated, Any, TypeVar, cast

import msgspec

from rowseed._requests.json_values import checked

FORMAT = 1  # of a run, and of a record
Id = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | str
_Kind = TypeVar("_Kind")


def checked_stored(place: str, stored: dict[str, Any], kind: type[_Kind]) -> _Kind:
    """The format comes first, since another one may have other fields. A null is as good as a field left out."""
    if "format" not in stored:
        raise ValueError(f'{place} has no "format", which each line of a run has, and a record too')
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
