"""Checks sglang-jax's private hooks, and installs rowseed's in each of its processes."""

import functools
import os
from typing import Any

from rowseed.integrations._hooks import Hooks, install, turned_on

HOOKS = Hooks()


def register() -> bool:
    """Makes each sglang-jax engine that this process starts from now on sample with rowseed, if `ROWSEED_SAMPLER=1`.

    `ROWSEED_SAMPLER=0` leaves the engine its own sampler. With neither, this raises, so that rowseed is never off by
    an oversight.

    Returns:
        Whether rowseed is on.

    Example:
        >>> import os, unittest.mock
        >>> with unittest.mock.patch.dict(os.environ, ROWSEED_SAMPLER="0"):
        ...     rowseed.integrations.sglang_jax.register()
        False
    """
    if not os.environ.get("ROWSEED_SAMPLER"):
        raise ValueError("set ROWSEED_SAMPLER to 1 for rowseed's sampler, or to 0 for sglang-jax's own")
    if turned_on():
        _install()
    return turned_on()


@functools.cache
def _install() -> None:
    install("sglang-jax", "0.0.2", __package__, "_plugin", "_requests", "_sampler")


def _run_scheduler(*args: Any, **kwargs: Any) -> None:
    """The scheduler's process is spawned, so it has none of its parent's hooks."""
    from sgl_jax.srt.managers.scheduler import run_scheduler_process

    _install()
    run_scheduler_process(*args, **kwargs)


HOOKS.replace("sgl_jax.srt.entrypoints.engine:run_scheduler_process", _run_scheduler)
