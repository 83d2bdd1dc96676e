"""What the public classes' stored forms share: pickles that name no private module, and strict JSON."""

import copyreg
import importlib
import json
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)
_MAX_DEPTH = 32  # far more than any of our formats has, and far less than Python can print


def _new(name: str) -> object:
    """An empty instance of a public class. Pickles call this as `rowseed._new`, so that name has to stay."""
    return object.__new__(getattr(importlib.import_module("rowseed"), name))


_new.__module__ = "rowseed"
torch.serialization.add_safe_globals([_new])


def pickled_by_public_name(cls: _Class) -> _Class:
    """Lets a class move between private modules. Setting its `__module__` would too, but would hide its source."""
    state = vars(cls).get("__getstate__", vars)
    copyreg.pickle(cls, lambda instance: (_new, (cls.__name__,), state(instance)))
    # `torch.load` goes by names, and some stored pickles name the class itself. Its state is plain values and tensors.
    torch.serialization.add_safe_globals([cls, (cls, f"rowseed.{cls.__name__}")])
    return cls


def load_json(text: str | bytes, what: str) -> Any:
    """Refuses a key that is given twice, of which `json` would keep the last, and nesting past a limit."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, value in pairs:
            if name in fields:
                raise ValueError(f"{what} gives {json.dumps(name)} twice")
            fields[name] = value
        return fields

    try:
        level = [stored := json.loads(text, object_pairs_hook=without_repeats)]
        for _ in range(_MAX_DEPTH):
            nested = [value for value in level if isinstance(value, (dict, list))]
            level = [inner for value in nested for inner in (value.values() if isinstance(value, dict) else value)]
        if not level:
            return stored
    except RecursionError:
        pass
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    raise ValueError(f"{what} is nested more than {_MAX_DEPTH} levels deep")
