"""llama.cpp's sampler chain, through the C API of the libllama that is installed beside `llama-cli`."""

import ctypes
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowseed import SamplingParams
from rowseed._requests.samplers import SWITCHES, order_of

from ..timing import ColdLogits, Sampler
from ..workloads import Unavailable

NAME = "llama.cpp"
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class _Candidates(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


class _ChainOptions(ctypes.Structure):
    _fields_ = (("no_perf", ctypes.c_bool),)


_SIGNATURES: dict[str, list[type]] = {
    "chain_init": [_ChainOptions],
    "chain_add": [ctypes.c_void_p, ctypes.c_void_p],
    "init_greedy": [],
    "init_dist": [ctypes.c_uint32],
    "init_top_k": [ctypes.c_int32],
    "init_top_p": [ctypes.c_float, ctypes.c_size_t],
    "init_min_p": [ctypes.c_float, ctypes.c_size_t],
    "init_typical": [ctypes.c_float, ctypes.c_size_t],
    "init_top_n_sigma": [ctypes.c_float],
    "init_xtc": [ctypes.c_float, ctypes.c_float, ctypes.c_size_t, ctypes.c_uint32],
    "init_temp_ext": [ctypes.c_float] * 3,
    "init_penalties": [ctypes.c_int32, *[ctypes.c_float] * 3],
    "init_dry": [ctypes.c_int32, ctypes.c_float, ctypes.c_float, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p],
    "accept": [ctypes.c_void_p, ctypes.c_int32],
    "apply": [ctypes.c_void_p, ctypes.POINTER(_Candidates)],
    "free": [ctypes.c_void_p],
}

# The C API takes DRY's breakers as texts, and needs a model for them. This one, made for its tests, takes ids.
_SYMBOLS = {"init_dry": "_Z30llama_sampler_init_dry_testingiffiiRKSt6vectorIS_IiSaIiEESaIS1_EE"}
_CONTEXT = 1 << 17


class Llama:
    def __init__(self) -> None:
        program = shutil.which("llama-cli")
        if program is None:
            raise Unavailable("llama-cli is not on PATH (conda-forge's llama.cpp has it)")
        prefix = Path(program).resolve().parents[1]
        self.version = next(
            (record.name.split("-")[1] for record in prefix.glob("conda-meta/llama.cpp-*.json")), "of unknown version"
        )
        try:
            library = ctypes.CDLL(str(prefix / "lib" / "libllama.so"))
            self._api = {name: getattr(library, _SYMBOLS.get(name, f"llama_sampler_{name}")) for name in _SIGNATURES}
        except (OSError, AttributeError) as error:
            raise Unavailable(f"libllama did not load: {error}") from None
        for name, function in self._api.items():
            function.argtypes, function.restype = _SIGNATURES[name], ctypes.c_void_p

    def sample(
        self, logits: Tensor, params: list[SamplingParams], history: Sequence[int] = ()
    ) -> tuple[list[int], float]:
        """The tokens, and the seconds spent inside the chains."""
        draws = [self._apply(row, own, history, draws=True) for row, own in zip(logits, params, strict=True)]
        return [int(left["id"][selected]) for left, selected, _ in draws], sum(seconds for *_, seconds in draws)

    def filtered(self, row: Tensor, params: SamplingParams, history: Sequence[int] = ()) -> Tensor:
        """The logits that the chain would draw from: over the temperature, and -inf for the tokens that it dropped."""
        left, result = self._apply(row, params, history, draws=False)[0], torch.full_like(row, -torch.inf)
        result.numpy()[left["id"]] = left["logit"]
        return result

    def sampler(
        self, cold: ColdLogits, params: list[SamplingParams], rows: int, history: Sequence[int] = ()
    ) -> Sampler:
        """Times the first `rows` rows, and scales that to the batch."""
        timed = params[:rows]
        return lambda: self.sample(cold.next()[:rows], timed, history)[1] * len(params) / len(timed)

    def _apply(
        self, row: Tensor, params: SamplingParams, history: Sequence[int], draws: bool
    ) -> tuple[Any, int, float]:
        """The candidates that are left, the place of the drawn one, and the seconds.

        Copying a row into llama.cpp's candidates is not counted, since NumPy is slower at it than llama.cpp's own loop.
        """
        links = [link for name in order_of(params) if (link := self._link(name, params))]
        if draws:
            greedy = params.temperature == 0 and not params.dynatemp_range
            links.append(self._api["init_greedy"]() if greedy else self._api["init_dist"](params.seed % (1 << 31)))
        chain = self._api["chain_init"](_ChainOptions(True))
        try:
            for link in links:
                self._api["chain_add"](chain, link)
            for token in history:
                self._api["accept"](chain, token)
            candidates = np.zeros(len(row), _CANDIDATE)
            candidates["id"], candidates["logit"] = np.arange(len(row), dtype=np.int32), row.numpy()
            view = _Candidates(candidates.ctypes.data, len(candidates), -1, False)
            start = time.perf_counter()
            self._api["apply"](chain, view)
            seconds = time.perf_counter() - start
            left = np.frombuffer(ctypes.string_at(view.data, view.size * _CANDIDATE.itemsize), _CANDIDATE)
            return left, view.selected, seconds
        finally:
            self._api["free"](chain)

    def _link(self, name: str, params: SamplingParams) -> Any:
        own = [getattr(params, setting) for setting in SWITCHES[name]]
        match name:
            case "temperature":
                return None if own == [0, 0] else self._api["init_temp_ext"](*own, params.dynatemp_exponent)
            case "penalties":
                return self._api["init_penalties"](
                    _CONTEXT if params.penalty_last_n == -1 else params.penalty_last_n, *own
                )
            case "dry":
                ids = np.array(params.dry_breakers, np.int32)
                each = _vectors(ids, ids.itemsize)
                shape = params.dry_base, params.dry_allowed_length, params.dry_penalty_last_n
                whole = np.array([0, each.nbytes, each.nbytes], np.uintp) + np.uintp(each.ctypes.data)
                return self._api["init_dry"](_CONTEXT, *own, *shape, whole.ctypes.data)
            case "xtc":
                return self._api["init_xtc"](*own, params.xtc_threshold, 1, params.seed % (1 << 31))
            case "top_k" | "top_n_sigma":
                return self._api[f"init_{name}"](*own)
        return self._api[f"init_{name}"](*own, 1)


def _vectors(items: Any, size: int) -> Any:
    """A std::vector of each item alone: its start, its end, and the end of its room."""
    return (items.ctypes.data + size * (np.arange(len(items))[:, None] + [0, 1, 1])).astype(np.uintp)
