"""What the engine plugins share: the user's two settings, and checked hooks into an engine's private code."""

import functools
import inspect
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import version
from typing import Any, TypeVar

from rowseed._core.settings import FILTER_ORDERS, FilterOrder
from rowseed._core.values import choice

_Function = TypeVar("_Function", bound=Callable[..., Any])
CONFIRMED = "Sampling with rowseed on every worker: backend %s, filter order %s"
UNCONFIRMED = (
    "rowseed is turned on here, but not every worker samples with it in the same filter order. Install it on every "
    "node, give all the same ROWSEED_SAMPLER and ROWSEED_FILTER_ORDER, and name it in any list of allowed plugins."
)


def turned_on() -> bool:
    return choice("ROWSEED_SAMPLER", os.environ.get("ROWSEED_SAMPLER") or "0", ("0", "1")) == 1


def filter_order(engine_default: str) -> FilterOrder:
    given = os.environ.get("ROWSEED_FILTER_ORDER") or engine_default
    return FILTER_ORDERS[choice("ROWSEED_FILTER_ORDER", given, FILTER_ORDERS)]


def fits(expected: str, parameters: Mapping[str, bool]) -> bool:
    """Whether a function's parameters, each with whether it is required, are those that `expected` names.

    "a b" is for a function that rowseed calls: it starts with those two, and any more are optional. "a b ... c" is for
    one that rowseed hooks: it starts with those two, has a `c`, and may have any others, which the hook passes on.
    """
    first, dots, by_name = (part.split() for part in expected.partition("..."))
    names = list(parameters)
    if names[: len(first)] != first or not {*by_name} <= {*names}:
        return False
    return bool(dots) or not any(parameters[name] for name in names[len(first) :])


def require_hooks(package: str, tested: str, hooks: Mapping[str, str | None]) -> None:
    """Fails unless each "module:attribute" exists, with parameters that fit where they are given."""
    for name, expected in hooks.items():
        try:
            hook = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            problem = f"{name} is missing ({error})"
        else:
            if expected is None or fits(expected, _parameters(hook)):
                continue
            problem = f"{name} has other parameters than ({', '.join(expected.split())})"
        raise moved_hook(package, tested, problem)


def _parameters(function: Callable[..., Any]) -> dict[str, bool]:
    every = inspect.signature(function).parameters.values()
    return {it.name: it.default is it.empty for it in every if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)}


def moved_hook(package: str, tested: str, problem: str) -> RuntimeError:
    return RuntimeError(f"rowseed cannot hook into {package} {version(package)}: {problem}. Tested versions: {tested}.")


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with the decorated function, which gets the original as its first argument."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, hooked)

    return install


class Hooks:
    """What a module needs of an engine, and what it changes there, each by "module:attribute". It is its `HOOKS`.

    `expected` has the parameters, as `fits` takes them, of what the module only calls or overrides.
    """

    def __init__(self, expected: Mapping[str, str | None] | None = None) -> None:
        self.expected = dict(expected or {})
        self.changes: dict[str, Callable[[Any, str], None]] = {}

    def around(self, name: str, expected: str = "...") -> Callable[[_Function], _Function]:
        def add(hook: _Function) -> _Function:
            self.expected[name], self.changes[name] = expected, lambda owner, last: around(owner, last)(hook)
            return hook

        return add

    def replace(self, name: str, value: Any, expected: str | None = None) -> None:
        self.expected[name], self.changes[name] = expected, lambda owner, last: setattr(owner, last, value)


def install(package: str, tested: str, parent: str, *modules: str) -> None:
    """Imports those modules of `parent`, and makes their changes, unless something that they need has moved."""
    try:
        tables = [import_module(f"{parent}.{module}").HOOKS for module in modules]
    except ImportError as error:
        raise moved_hook(package, tested, str(error)) from error
    require_hooks(package, tested, {name: it for table in tables for name, it in table.expected.items()})
    for name, change in (item for table in tables for item in table.changes.items()):
        owner, last = re.split(r"[.:](?=\w+$)", name)
        change(pkgutil.resolve_name(owner), last)
