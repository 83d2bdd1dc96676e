"""Turns a caller's arguments into a `Batch`, or an error that names what is wrong. Reads no tensor's values."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import values
from .batch import ANY_SLOT, BLOCK, MAX_VOCAB, MODES, Batch, Column
from .bitmasks import pack_bits
from .operator import tensor_of
from .settings import DEFAULTS, SETTINGS, FilterOrder, Setting

Integers: TypeAlias = int | Sequence[int] | Tensor
Reals: TypeAlias = float | Sequence[float] | Tensor
Orders: TypeAlias = FilterOrder | Sequence[FilterOrder] | Tensor

LOGIT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INTEGER_DTYPES = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
)
REAL_DTYPES = (*LOGIT_DTYPES, torch.float64, *INTEGER_DTYPES)


def tensor(
    name: str,
    value: Any,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    shape: Sequence[int | str] | None = None,
) -> Tensor:
    """Checks a tensor argument. A letter in `shape` stands for any size."""
    if type(value) is not Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
        if hasattr(value, "placements"):
            raise TypeError(f"{name} must hold its own values, got a DTensor: pass its to_local() or full_tensor()")
    if value.dtype not in dtypes:
        names = "an integer type" if dtypes is INTEGER_DTYPES else " or ".join(map(str, dtypes))
        raise TypeError(f"the dtype of {name} must be {names}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the device of logits, {device}, got {value.device}")
    if shape is not None:
        sizes = value.shape
        if len(sizes) != len(shape) or any(type(n) is not str and n != sizes[axis] for axis, n in enumerate(shape)):
            raise _wrong_shape(name, shape, sizes)
    return value  # type: ignore[no-any-return]


def _wrong_shape(name: str, shape: Sequence[int | str], sizes: Sequence[int]) -> ValueError:
    return ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(sizes)}")


def logits_tensor(logits: Any, shape: Sequence[str] = ("B", "V")) -> Tensor:
    checked = tensor("logits", logits, LOGIT_DTYPES)
    if len(sizes := checked.shape) != len(shape):
        raise _wrong_shape("logits", shape, sizes)
    if not 1 <= sizes[-1] <= MAX_VOCAB:
        raise ValueError(f"logits must have a vocabulary of 1 to 2**22 = {MAX_VOCAB} tokens, got {sizes[-1]}")
    return checked


def logits_with_positions(logits: Any) -> Tensor:
    """[B, V] or [B, T, V]."""
    return logits_tensor(logits, ("B", "T", "V") if isinstance(logits, Tensor) and logits.dim() >= 3 else ("B", "V"))


def out_tensor(out: Any, dtype: torch.dtype, device: torch.device, shape: Sequence[int]) -> Tensor:
    checked = tensor("out", out, (dtype,), device, shape)
    if checked.numel() and any(size > 1 and checked.stride(axis) == 0 for axis, size in enumerate(shape)):
        raise ValueError("out must not be an expanded tensor, whose elements share memory")
    if not torch.compiler.is_compiling() and checked.is_neg():
        raise ValueError("out must not be a lazy negation, whose memory does not hold its values")
    if checked.requires_grad and torch.is_grad_enabled():
        raise ValueError("out must not require grad: this operation has no gradient")
    return checked


def detached(value: Tensor) -> Tensor:
    return value.detach() if value.requires_grad else value


class Columns:
    """Checks the per-row arguments of one call: one value a row, or with `index`, tables of any one length."""

    def __init__(self, rows: int, device: torch.device, index: Any) -> None:
        self.rows, self.device = rows, device
        self.index = None if index is None else tensor("index", index, INTEGER_DTYPES, device, (rows,))
        self.first_table: str | None = None
        self.slots = ANY_SLOT

    def fit(self, name: str, length: int) -> None:
        if self.index is None or name == "offset":
            if length != self.rows:
                raise ValueError(f"{name} must have length {self.rows}, one for each row of logits, got {length}")
        elif self.first_table is None:
            self.first_table, self.slots = name, length
        elif length != self.slots:
            raise ValueError(
                f"with index, all tables must have one length: {self.first_table} has {self.slots}, {name} has {length}"
            )

    def read(self, table: dict[str, Setting], given: Sequence[Any]) -> dict[str, Column]:
        """`given` has a value for each setting of the table, in its order."""
        columns: dict[str, Column] = {}
        for place, name in enumerate(table):
            value, setting = given[place], table[name]
            if (kind := type(value)) is float or kind is int or kind is str:
                columns[name] = setting.check(name, value)
            elif isinstance(value, Tensor):
                tensor(name, value, INTEGER_DTYPES if setting.dtype is torch.int64 else REAL_DTYPES, self.device)
                if len(shape := value.shape) > 1:
                    raise ValueError(f"{name} must have one dimension or none, got shape {list(shape)}")
                if shape and (self.index is not None or shape[0] != self.rows):
                    self.fit(name, shape[0])
                columns[name] = value.detach() if value.requires_grad else value
            elif isinstance(value, (list, tuple, range)):
                self.fit(name, len(value))
                entries = [setting.check(f"{name}[{position}]", entry) for position, entry in enumerate(value)]
                columns[name] = tensor_of(entries, setting.dtype, self.device)
            elif hasattr(value, "__len__") and not isinstance(value, str):
                raise TypeError(f"{name} must be a scalar, a list or a torch.Tensor, got {type(value).__name__}")
            else:
                columns[name] = setting.check(name, value)
        return columns


def bitmask(allowed: Any, rows: Sequence[int], vocab: int, device: torch.device) -> Tensor:
    """`allowed` as int32 words, whether it came as those or as one bool a token."""
    if tensor("allowed", allowed, (torch.int32, torch.bool), device).dtype is torch.bool:
        return pack_bits(tensor("allowed", allowed, (torch.bool,), shape=(*rows, vocab)))
    return tensor("allowed", allowed, (torch.int32,), shape=(*rows, (vocab + BLOCK - 1) // BLOCK))


def make_batch(
    logits: Tensor,
    settings: Sequence[Any],
    allowed: Tensor | None,
    index: Tensor | None,
    mode: Any = "raw",
    vocab_size: int | None = None,
) -> Batch:
    """`logits` is checked already. `vocab_size` is what `allowed` covers, if not the logits' columns."""
    shape, device = logits.shape, logits.device
    if allowed is not None:
        allowed = bitmask(allowed, shape[:-1], shape[-1] if vocab_size is None else vocab_size, device)
    if len(shape) == 2:
        logits, allowed = logits.unsqueeze(1), None if allowed is None else allowed.unsqueeze(1)
    columns = Columns(shape[0], device, index)
    read = columns.read(SETTINGS, settings)
    return Batch(logits, read, allowed, index, columns.slots, 0, mode_of(mode, read))


def logits_with_drafts(logits: Any, draft_tokens: Any) -> Tensor:
    logits = detached(logits_tensor(logits, ("B", "K + 1", "V")))
    rows, positions, _ = logits.shape
    if positions == 0:
        raise ValueError(f"logits must have at least one position, got shape {list(logits.shape)}")
    tensor("draft_tokens", draft_tokens, INTEGER_DTYPES, logits.device, (rows, positions - 1))
    return logits  # type: ignore[no-any-return]


def top_n(given: Any, vocab: int) -> int:
    if not 0 <= (n := values.integer("top_n", given)) <= vocab:
        raise ValueError(f"top_n must be between 0 and the vocabulary's size, {vocab}, got {n}")
    return n


def kept_width(name: str, given: Any) -> int:
    if not 1 <= (width := values.integer(name, given)) <= MAX_VOCAB:
        raise ValueError(f"{name} must be between 1 and 2**22 = {MAX_VOCAB}, got {width}")
    return width


def with_scored(batch: Batch, rows: Sequence[int], tokens: Any) -> Batch:
    """The batch with the ids to score: one for each of the caller's rows, or n."""
    several = isinstance(tokens, Tensor) and tokens.dim() > len(rows)
    tensor("tokens", tokens, INTEGER_DTYPES, batch.logits.device, (*rows, "n") if several else rows)
    return batch._replace(scored=tokens.reshape(*batch.logits.shape[:2], tokens.shape[-1] if several else 1))


def mode_of(mode: Any, settings: dict[str, Column]) -> int:
    """None stands for "raw", which reads no setting. So with a setting, the caller has to name the mode."""
    if mode is None:
        refuse_unread([name for name, it in settings.items() if isinstance(it, Tensor) or it != DEFAULTS[name]])
    return values.choice("mode", "raw" if mode is None else mode, MODES)


def refuse_unread(settings: list[str]) -> None:
    if settings:
        raise ValueError(
            f'{", ".join(settings)} needs a mode: pass mode="scaled" to apply the temperature, mode="filtered" to '
            'apply the filters too, or mode="raw" to apply neither'
        )
