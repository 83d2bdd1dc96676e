"""The backends under test, by the names that `backend=` takes."""

import dataclasses
from importlib import import_module

import torch

from rowseed import _backends
from rowseed._backends.protocol import Backend


@dataclasses.dataclass(frozen=True)
class Candidate:
    label: str
    backend: str
    device: torch.device

    @classmethod
    def of(cls, label: str, device: torch.device) -> "Candidate":
        """On a CPU, the tests' emulator stands in for the cuda backend."""
        emulated = label == "cuda" and device.type == "cpu"
        return cls(label, import_module("emulator").register() if emulated else label, device)

    def variants(self) -> list["Candidate"]:
        """The backend under each of its launch settings."""
        if self.label == "torch":
            return [self]
        if self.backend != self.label:
            variants = _backends.choose(self.backend, self.device).variants()  # type: ignore[attr-defined]
        else:
            variants = import_module(f"rowseed._backends.{self.label}").launch_variants(self.device)
        return [self._registered(label, variant) for label, variant in variants.items()]

    def _registered(self, label: str, variant: Backend) -> "Candidate":
        name = f"_{self.label}: {label}"
        _backends.LOADERS[name] = lambda device: variant
        return Candidate(label, name, self.device)
