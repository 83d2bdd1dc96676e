"""Readies a device before a server takes requests."""

import torch

from rowseed import _backends
from rowseed._backends import self_check, spot_checks
from rowseed._core import values
from rowseed._core.arguments import LOGIT_DTYPES
from rowseed._core.batch import MAX_VOCAB, MODES
from rowseed._requests.history import History
from rowseed._requests.params import SamplingParams

from .filtering import filter_logits, kept_mask
from .logprobs import logprobs, sample_with_logprobs
from .penalties import apply_penalties
from .sampling import sample, verify_draft
from .sampling_batch import SamplingBatch

_USUAL_VOCAB = 128_256


def warm_up(device: torch.device | str, *, dtype: torch.dtype = torch.bfloat16, vocab_size: int | None = None) -> str:
    """Checks the device's backends on a few known rows, and compiles every kernel that a step can launch.

    A backend that is wrong or cannot launch is dropped, with a warning that says why, and the next one serves
    `backend="auto"`. Call this before you capture a CUDA graph: it waits for the device.

    Args:
        device: where the logits will be.
        dtype: theirs. Call this once for each dtype that you use.
        vocab_size: their number of columns. Triton compiles apart for rows that are not a multiple of 16 bytes. The
            default stands for any vocabulary whose rows are.

    Returns:
        The name of the backend that draws tokens there.

    Example:
        >>> rowseed.warm_up("cpu", dtype=torch.float32, vocab_size=50_257)
        'cpu'
    """
    if dtype not in LOGIT_DTYPES:
        raise TypeError(f"dtype must be {' or '.join(map(str, LOGIT_DTYPES))}, got {dtype!r}")
    vocab = _USUAL_VOCAB if vocab_size is None else values.integer("vocab_size", vocab_size)
    if not 1 <= vocab <= MAX_VOCAB:
        raise ValueError(f"vocab_size must be between 1 and 2**22 = {MAX_VOCAB}, got {vocab}")
    device = torch.device(device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no device {device}: torch finds {torch.cuda.device_count()} GPUs")
    if self_check.must_wait(device):
        raise RuntimeError("warm_up waits for the device, so call it before you capture a graph or trace")
    device = torch.empty(0, device=device).device  # with its number, as the logits will have it

    for name in _backends.PREFERRED.get(device.type, ()):
        _backends.check(name, device, dtype)
    for operation in spot_checks.CALLS:
        _backends.resolve("auto", device, operation, dtype)
    serving = _backends.resolve("auto", device)
    if serving in ("cuda", "triton"):  # the others have nothing to compile or load
        _call_everything(torch.zeros(2, vocab, dtype=dtype, device=device))
    return serving


def _call_everything(logits: torch.Tensor) -> None:
    """No kernel compiles again for another batch size or setting."""
    ids = sample(logits, 0, 0, top_p=0.9)[:, None]
    sample_with_logprobs(logits, 0, 0, top_n=1)
    verify_draft(logits[None], ids[:1], 0, 0)
    for kept_set in kept_mask, filter_logits:
        kept_set(logits, top_p=0.9)
    apply_penalties(logits, ids, ids)
    _take_every_step(logits, ids)
    logprobs(logits, ids).tolist()


def _take_every_step(logits: torch.Tensor, ids: torch.Tensor) -> None:
    """A fused step launches the same kernels for any request, in a graph or not.

    A step that goes a stage at a time has a kernel for each. They read the logits, or with an edit a float32 copy.
    """
    filters = SamplingParams(seed=0, top_p=0.9, xtc_probability=1)
    order = "top_p", "xtc", "penalties", "dry"
    late_edits = SamplingParams(
        seed=0, top_p=0.9, xtc_probability=1, presence_penalty=1, dry_multiplier=1, samplers=order
    )
    history = History(ids, ids)
    for params in filters, late_edits:
        batch = SamplingBatch([params] * len(logits), logits.device)
        batch.sample(logits, 0, history=history)
        for mode in MODES:
            batch.sample_with_logprobs(logits, 0, history=history, mode=mode, top_n=1)
        batch.verify_draft(logits[:, None].expand(-1, 2, -1), ids, 0, history=history)
        batch.processed_logits(logits, 0, history=history)
