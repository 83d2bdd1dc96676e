"""The `cuda` backend: one launch from logits to tokens. Triton has the operations that this kernel lacks."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from rowseed._backends.protocol import BackendBroken, BackendUnavailable
from rowseed._core.batch import Batch, Outputs
from rowseed._core.requests import Requests

from .launch_shape import Gpu, choose_shape


@dataclass(frozen=True)
class CudaBackend:
    extension: ModuleType
    index: int  # of its device
    gpu: Gpu
    cluster: int | None = None  # the CTAs that a request gets, in place of the heuristic's choice

    def run(self, batch: Batch, outputs: Outputs, routes: Tensor | None = None) -> None:
        """`routes` is uint8 [B, 48], and gets a flag for each `Route` of csrc/cuda/shared.h that a request took."""
        self._launch(self.extension.run, 0, batch, outputs, routes)

    def step(self, batch: Batch, requests: Requests, outputs: Outputs, routes: Tensor | None = None) -> None:
        self._launch(self.extension.step, requests.served, batch, outputs, routes, requests)

    def offers(self, operation: str) -> bool:
        return operation in ("tokens", "counts", "step")

    def _launch(self, function: Callable[..., None], served: int, batch: Batch, *arguments: object) -> None:
        if torch._C._cuda_getDevice() != self.index:
            with torch.cuda.device(self.index):
                return self._launch(function, served, batch, *arguments)
        logits, shared_bytes = batch.logits, self.gpu.shared_bytes
        requests, positions, vocab = logits.shape
        team, width = choose_shape(self.gpu, requests, positions, vocab * logits.itemsize, self.cluster)
        workspace_bytes = requests * team * width * self.extension.workspace_bytes(vocab, team, served, shared_bytes)
        workspace = logits.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        function(stream, team, width, shared_bytes, workspace, batch, *arguments)


def load(device: torch.device) -> CudaBackend:
    try:
        extension = importlib.import_module("rowseed._native.cuda")
    except ModuleNotFoundError:
        raise BackendUnavailable("this build has no CUDA kernel: install again with nvcc 12.0 or later") from None
    except ImportError as error:
        raise BackendBroken(f"its extension did not load: {error}") from None
    if device.type != "cuda" or torch.version.hip:
        raise BackendUnavailable("it takes tensors on an NVIDIA GPU")
    if not torch.cuda.is_available():
        raise BackendUnavailable("torch finds no NVIDIA GPU and driver")
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        raise BackendUnavailable(f"it needs sm_80 or later, and this GPU is sm_{properties.major}{properties.minor}")
    try:
        with torch.cuda.device(device):
            index = torch.cuda.current_device()
            gpu = Gpu(properties.multi_processor_count, extension.prepare(), extension.shared_bytes_limit())
    except RuntimeError as error:
        raise BackendBroken(f"its kernel did not load: {error}") from None
    return CudaBackend(extension, index, gpu)
