"""A few known rows, which a backend has to get right on a device before `auto` trusts it there."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from rowseed._core.batch import FILTERED, SUMMARY_FIELDS, Batch, Outputs
from rowseed._core.settings import SETTINGS

from . import known_rows, spot_checks
from .protocol import Backend, BackendBroken, BackendUnavailable

# stream1.json has one row of logits for each of these sizes, under settings that reach every filter. The long row is
# exact in 16 bits, and is split over tiles and thread blocks as a model's is. The brief one is exact only in float32,
# and is too short to start torch's threads, which would hang in a forked process.
_LONG, _BRIEF = 151_936, 1025


def must_wait(device: torch.device) -> bool:
    """A check copies its results to the host, which neither a graph's capture nor a trace can hold."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def verify(load: Callable[[], Backend], device: torch.device, dtype: torch.dtype, brief: bool) -> None:
    """Raises BackendBroken with what is wrong, or BackendUnavailable if the backend is not installed."""
    with _checking(device):
        _compare(load(), device, torch.float32 if brief else dtype, _BRIEF if brief else _LONG)


def verify_operation(backend: Backend, operation: str, device: torch.device, dtype: torch.dtype) -> None:
    """The same for one of `spot_checks.CALLS`. Each waits until it is needed, since Triton has to compile it."""
    from .reference import operations as reference

    with _checking(device):
        call, logits = spot_checks.CALLS[operation], spot_checks.logits(dtype)
        for got, expected in zip(call(backend, logits.to(device)), call(reference, logits), strict=True):
            if not torch.equal(got.cpu(), expected):
                raise BackendBroken(f"its kernel for {operation!r} does not give the results of the torch backend")


@contextlib.contextmanager
def _checking(device: torch.device) -> Iterator[None]:
    try:
        with torch.device("cpu"), _may_wait_for(device):
            yield
    except (BackendUnavailable, torch.OutOfMemoryError):  # a full device does not say that the kernels are bad
        raise
    except Exception as error:
        raise BackendBroken(f"it cannot launch: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _may_wait_for(device: torch.device) -> Iterator[None]:
    """An engine may have told torch to raise on any wait."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield


def _compare(backend: Backend, device: torch.device, dtype: torch.dtype, vocab: int) -> None:
    rows = [row for row in known_rows.load()["rows"] if known_rows.vocab_size(row) == vocab]
    given = [{"seed": row["seed"], "offset": row["offset"], **row["settings"]} for row in rows]
    settings = {
        name: torch.tensor([it.check(name, row.get(name, it.default)) for row in given], dtype=it.dtype, device=device)
        for name, it in SETTINGS.items()
    }
    logits = known_rows.row_logits(rows[0]).to(device, dtype).repeat(len(rows), 1, 1)
    batch = Batch(logits, dict(settings), mode=FILTERED)
    scored = torch.tensor([[row["scored"][:1]] for row in rows], device=device)
    full = functools.partial(logits.new_full, fill_value=-2)  # so that a kernel that writes nothing cannot pass
    known = {
        "tokens": [row["tokens"][0] for row in rows],
        "counts": [row["kept"] for row in rows],
        "scores": [float.fromhex(row["logprobs"]["filtered"][0]) for row in rows],
    }
    for name, expected in known.items():
        if not backend.offers(name):
            continue
        if name == "scores":
            result = full(scored.shape, dtype=torch.float32)
            summary = full((len(rows), 1, SUMMARY_FIELDS), dtype=torch.float32)
            backend.run(batch._replace(scored=scored), Outputs(scores=result, summary=summary))
        else:
            result = full((len(rows),), dtype=torch.int64)
            backend.run(batch, Outputs(**{name: result}))
        if (got := result.flatten().tolist()) != expected:
            raise BackendBroken(f"it gives wrong {name} on known rows: {got}, not {expected}")
