"""llama.cpp's sampler chain, through the C API of the libllama that is installed beside `llama-cli`."""

import contextlib
import ctypes
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from rowseed import SamplingParams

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
    "init_temp": [ctypes.c_float],
    "init_top_k": [ctypes.c_int32],
    "init_top_p": [ctypes.c_float, ctypes.c_size_t],
    "init_min_p": [ctypes.c_float, ctypes.c_size_t],
    "apply": [ctypes.c_void_p, ctypes.POINTER(_Candidates)],
    "free": [ctypes.c_void_p],
}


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
            self._api = {name: getattr(library, f"llama_sampler_{name}") for name in _SIGNATURES}
        except (OSError, AttributeError) as error:
            raise Unavailable(f"libllama did not load: {error}") from None
        for name, function in self._api.items():
            function.argtypes, function.restype = _SIGNATURES[name], ctypes.c_void_p

    def sample(self, logits: Tensor, params: list[SamplingParams]) -> tuple[list[int], float]:
        """The tokens, and the seconds spent inside the chains.

        Copying a row into llama.cpp's candidates is not counted, since NumPy is slower at it than llama.cpp's own loop.
        """
        candidates = np.zeros(logits.shape[1], _CANDIDATE)
        ids = np.arange(len(candidates), dtype=np.int32)
        tokens, seconds = [], 0.0
        for row, row_params in zip(logits.numpy(), params, strict=True):
            with self._chain(row_params) as chain:
                candidates["id"], candidates["logit"] = ids, row
                view = _Candidates(candidates.ctypes.data, len(candidates), -1, False)
                start = time.perf_counter()
                self._api["apply"](chain, view)
                seconds += time.perf_counter() - start
                tokens.append(ctypes.c_int32.from_address(view.data + view.selected * _CANDIDATE.itemsize).value)
        return tokens, seconds

    def sampler(self, cold: ColdLogits, params: list[SamplingParams], rows: int) -> Sampler:
        """Times the first `rows` rows, and scales that to the batch."""
        timed = params[:rows]
        return lambda: self.sample(cold.next()[:rows], timed)[1] * len(params) / len(timed)

    @contextlib.contextmanager
    def _chain(self, params: SamplingParams) -> Iterator[int]:
        """Only the links that the row needs."""
        links = [
            (params.temperature not in (0, 1), "init_temp", params.temperature),
            (params.top_k > 0, "init_top_k", params.top_k),
            (params.top_p < 1, "init_top_p", params.top_p, 1),
            (params.min_p > 0, "init_min_p", params.min_p, 1),
            (params.temperature == 0, "init_greedy"),
            (params.temperature != 0, "init_dist", params.seed % (1 << 31)),
        ]
        chain = self._api["chain_init"](_ChainOptions(True))
        try:
            for needed, name, *arguments in links:
                if needed:
                    self._api["chain_add"](chain, self._api[str(name)](*arguments))
            yield chain
        finally:
            self._api["free"](chain)
