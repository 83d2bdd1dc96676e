"""Reads JSON and checks its values, with messages that say where a fault is."""

import collections
import json
import re
from typing import Any

import msgspec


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
        cause = re.sub(r"( at)?: line 1 column", " at column", str(error))
        raise ValueError(f"{what} is not valid JSON: {cause}") from None


def checked(what: str, value: Any, kind: Any, strict: bool = True) -> Any:
    """`value` as that type. Unless `strict`, a number may be text, and an integer may have a decimal point."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise ValueError(f"in {what}: {error}") from None
