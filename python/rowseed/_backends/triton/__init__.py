"""Loads the `triton` backend. Triton itself is imported only here, when the backend is first asked for."""

import importlib

import torch

from rowseed._backends.protocol import Backend, BackendBroken, BackendUnavailable

OLDEST_TRITON = (3, 6)
# From sm_100 on, Triton 3.6 writes products and sums of float pairs that ptxas fuses, which changes their bits.
OLDEST_FOR_SM_100 = (3, 7)


def load(device: torch.device) -> Backend:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise BackendUnavailable(f"Triton cannot be imported ({error}): install rowseed[triton]") from None
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    if version < OLDEST_TRITON:
        raise BackendBroken(f"it needs Triton 3.6 or later, and {triton.__version__} is installed")
    interpreted = triton.knobs.runtime.interpret
    if interpreted and device.type != "cpu":
        raise BackendUnavailable("with TRITON_INTERPRET=1 it takes only CPU tensors")
    if not interpreted and device.type != "cuda":
        raise BackendUnavailable("it needs a GPU, or TRITON_INTERPRET=1 to run slowly on a CPU")
    if not interpreted:
        if version < OLDEST_FOR_SM_100 and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 10:
            raise BackendBroken(f"from sm_100 on it needs Triton 3.7 or later, and {triton.__version__} is installed")
        try:
            triton.runtime.driver.active  # noqa: B018  # the first use builds its launcher, with the C compiler
        except Exception as error:
            raise BackendBroken(f"Triton's driver did not start: {error}") from None

    from .launcher import Launcher, interpret
    from .launches import TritonBackend
    from .plans import GPU, INTERPRETER

    return TritonBackend(INTERPRETER, interpret) if interpreted else TritonBackend(GPU, Launcher(device))
