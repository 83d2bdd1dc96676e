"""Pickles of the public classes that name no private module."""

import copyreg
import importlib
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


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
