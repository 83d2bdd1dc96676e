"""Turns a caller's arguments into a `Batch`, or an error that names what is wrong. Reads no JAX array's values.

Each setting becomes one value a row, in one dtype, so that every way to give it shares a compilation.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rowseed._core import values
from rowseed._core.arguments import refuse_unread
from rowseed._core.batch import BLOCK, MAX_VOCAB, MODES
from rowseed._core.settings import DEFAULTS, SETTINGS, FilterOrder

from . import _floats as floats
from ._operations import Batch
from ._scan import Settings
from ._wide import Wide

AnyArray: TypeAlias = Array | np.ndarray[Any, Any]
Integers: TypeAlias = int | Sequence[int] | AnyArray
Reals: TypeAlias = float | Sequence[float] | AnyArray
Orders: TypeAlias = FilterOrder | Sequence[FilterOrder] | AnyArray

_LOGIT_DTYPES = "float32", "bfloat16", "float16"
_INTEGER_DTYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (64, 32, 16, 8))
_REAL_DTYPES = (*_LOGIT_DTYPES, "float64", *_INTEGER_DTYPES)


def _array(name: str, value: Any, dtypes: Sequence[str], *shapes: Sequence[int | str]) -> Any:
    """Checks an array that may have any of some shapes. A letter stands for any size."""
    if not isinstance(value, (Array, np.ndarray)):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}")
    if str(value.dtype) not in dtypes:
        names = "an integer type" if dtypes is _INTEGER_DTYPES else " or ".join(dtypes)
        raise TypeError(f"the dtype of {name} must be {names}, got {value.dtype}")
    for shape in shapes:
        if len(shape) == value.ndim and all(type(n) is str or n == value.shape[axis] for axis, n in enumerate(shape)):
            return value
    wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
    raise ValueError(f"{name} must have shape {wanted}, got {list(value.shape)}")


def _library(array: Any) -> Any:
    """NumPy's arrays are converted by NumPy, since JAX would first cut 64-bit integers down to their low halves."""
    return np if isinstance(array, np.ndarray) else jnp


def _as_int32(integers: Any) -> Any:
    """As int32. A count or an id that does not fit becomes one that does, and is out of range on the same side."""
    if not np.can_cast(integers.dtype, np.int32):
        integers = integers.clip(max(np.iinfo(integers.dtype).min, -1), MAX_VOCAB + 1)
    return integers.astype(np.int32)


def _column(name: str, value: Any, rows: int, dtypes: Sequence[str], exact: type) -> Any:
    """An array of one value a row. Python's values are checked, and become a NumPy array of the `exact` dtype."""
    if isinstance(value, (Array, np.ndarray)):
        return _library(value).broadcast_to(_array(name, value, dtypes, (rows,), ()), (rows,))
    check = SETTINGS[name].check
    if isinstance(value, (list, tuple, range)):
        if len(value) != rows:
            raise ValueError(f"{name} must have length {rows}, one for each row of logits, got {len(value)}")
        if any(isinstance(entry, Array) for entry in value):
            raise TypeError(f"{name} must be one array, got a list of them, which is what `jit` makes of a list")
        return np.array([check(f"{name}[{place}]", entry) for place, entry in enumerate(value)], exact)
    if hasattr(value, "__len__") and not isinstance(value, str):
        raise TypeError(f"{name} must be a scalar, a list, or a JAX or NumPy array, got {type(value).__name__}")
    return np.full(rows, check(name, value), exact)


def _setting(name: str, value: Any, rows: int) -> Any:
    if not SETTINGS[name].dtype.is_floating_point:
        return _as_int32(_column(name, value, rows, _INTEGER_DTYPES, np.int32))
    column = _column(name, value, rows, _REAL_DTYPES, np.float32)
    if isinstance(column, Array) and str(column.dtype) in _LOGIT_DTYPES[1:]:
        return _widened(column)
    with np.errstate(over="ignore"):
        return column.astype(np.float32)


@jax.custom_jvp
def _widened(column: Array) -> Array:
    """`astype`, which XLA cannot merge with the rounding that made the 16-bit values."""
    return floats.from_bits(floats.widened_bits(column))


_widened.defjvps(lambda tangent, *_: tangent.astype(jnp.float32))


def word64(name: str, value: Any, rows: int) -> Wide:
    """A seed or an offset. A narrower integer has its own value, so -1 is the same seed in every dtype."""
    if isinstance(value, (Array, np.ndarray)) and value.ndim > 1:
        pairs = _array(f"{name}, as pairs of words,", value, ("uint32",), (rows, 2))
        return Wide(pairs[:, 0], pairs[:, 1])
    if name == "seed":
        _refuse_a_cut_seed(value)
    column = _column(name, value, rows, _INTEGER_DTYPES, np.int64)
    high = column >> 32 if column.dtype.itemsize == 8 else -(column < 0).astype(np.int32)
    return Wide(column.astype(np.uint32), high.astype(np.uint32))


def _refuse_a_cut_seed(seed: Any) -> None:
    """Without x64, JAX has kept only the low half of a 64-bit array, and nothing tells that from a small seed. What
    it makes of a Python integer has a weak type, and is whole: one that does not fit raises."""
    is_word = isinstance(seed, Array) and seed.ndim < 2 and str(seed.dtype) in ("int32", "uint32")
    if is_word and not jax.typeof(seed).weak_type and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise TypeError(
            f"seed is a JAX array of {seed.dtype}, which is what `jit` and `jnp.asarray` cut 64-bit seeds down to: "
            "give them rowseed.jax.pack_seeds(seeds)"
        )


def _is_set(name: str, value: Any) -> bool:
    is_array = isinstance(value, (Array, np.ndarray, list, tuple, range))
    return is_array or bool(SETTINGS[name].check(name, value) != DEFAULTS[name])


def _bitmask(allowed: Any, shape: Sequence[int]) -> Any:
    """`allowed` as 32-bit words, whether it came as those or as one bool a token."""
    *rows, vocab = shape
    words = (vocab + BLOCK - 1) // BLOCK
    if str(getattr(allowed, "dtype", "")) != "bool":
        return _array("allowed", allowed, ("int32", "uint32", "bool"), (*rows, words))
    flags = jnp.pad(_array("allowed", allowed, ("bool",), shape), [(0, 0)] * len(rows) + [(0, -vocab % BLOCK)])
    bits = flags.reshape(*rows, words, BLOCK).astype(jnp.uint32) << jnp.arange(BLOCK, dtype=jnp.uint32)
    return bits.sum(-1, dtype=jnp.uint32)


def make_batch(logits: Any, settings: Sequence[Any], allowed: Any, mode: Any = "raw", positions: bool = False) -> Batch:
    """`settings` are in the order of `Settings`. With `positions`, the logits may be [B, T, V]."""
    logits = _array("logits", logits, _LOGIT_DTYPES, *[("B", "V"), ("B", "T", "V")][: 1 + positions])
    rows, vocab = logits.shape[0], logits.shape[-1]
    if not 1 <= vocab <= MAX_VOCAB:
        raise ValueError(f"logits must have a vocabulary of 1 to 2**22 = {MAX_VOCAB} tokens, got {vocab}")
    if allowed is not None:
        allowed = _bitmask(allowed, logits.shape)
    columns = Settings(*(_setting(name, value, rows) for name, value in zip(Settings._fields, settings, strict=True)))
    if mode is None:
        refuse_unread([name for name, it in zip(Settings._fields, settings, strict=True) if _is_set(name, it)])
    modes: Any = np.full(rows, values.choice("mode", "raw" if mode is None else mode, MODES), np.int32)
    return Batch(logits, allowed, columns, modes)


def with_scored(batch: Batch, tokens: Any) -> tuple[Batch, Array]:
    """The batch with logits of [B, T, V], and the ids to score as [B, T, n]."""
    rows = batch.logits.shape[:-1]
    ids = _as_int32(_array("tokens", tokens, _INTEGER_DTYPES, rows, (*rows, "n")))
    ids = ids[..., None] if ids.ndim == len(rows) else ids
    if len(rows) == 2:
        return batch, ids
    allowed = None if batch.allowed is None else batch.allowed[:, None]
    return batch._replace(logits=batch.logits[:, None], allowed=allowed), ids[:, None]
