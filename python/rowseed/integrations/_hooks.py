"""What the engine plugins share: the user's two settings, and a check of the engine's private hooks."""

import functools
import inspect
import os
import pkgutil
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

from rowseed import SamplingParams

CONFIRMED = "Sampling with rowseed on every worker: backend %s, filter order %s"
UNCONFIRMED = (
    "rowseed is turned on here, but not every worker samples with it in the same filter order. Install it on every "
    "node, give all the same ROWSEED_SAMPLER and ROWSEED_FILTER_ORDER, and name it in any list of allowed plugins."
)


def turned_on() -> bool:
    value = os.environ.get("ROWSEED_SAMPLER", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"ROWSEED_SAMPLER must be 0 or 1, got {value!r}")
    return value == "1"


def filter_order(engine_default: str) -> Any:
    order: Any = os.environ.get("ROWSEED_FILTER_ORDER") or engine_default
    try:
        SamplingParams(filter_order=order)
    except ValueError as error:
        raise ValueError(f"ROWSEED_FILTER_ORDER: {error}") from None
    return order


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
    named = [
        it
        for it in inspect.signature(function).parameters.values()
        if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
    ]
    return {it.name: it.default is it.empty for it in named}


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
