"""The backends under test. `target.sample(...)` runs where the backend does, and takes and returns CPU tensors."""

import importlib
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils import _pytree

import rowseed
from rowseed import _backends

NAMES = ["torch", *(f"_cpu_{variant}" for variant in _backends.CPU_VARIANTS), "triton", "cuda"]
MISSING = "this processor has no", "it needs sm_80", "it takes tensors on an NVIDIA GPU"


@dataclass(frozen=True)
class Target:
    name: str
    device: torch.device
    simulated: bool  # GPU code on a CPU, thousands of times slower

    @classmethod
    def or_skip(cls, name):
        """Skips only for missing hardware or tools. Any other reason that a backend cannot run fails the test."""
        for_gpu = name in ("triton", "cuda")
        on_gpu = for_gpu and torch.cuda.is_available()
        device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        if for_gpu and not on_gpu:
            simulator = importlib.import_module("simulator")
            if reason := simulator.missing_tool(name):
                pytest.skip(reason)
            simulator.install()
        reason = _backends.why_not(name, device)
        if reason and reason.startswith(MISSING):
            pytest.skip(f"{name}: {reason}")
        assert reason is None, f"{name}: {reason}"
        return cls(name, device, for_gpu and not on_gpu)

    def variant(self, label, backend):
        """The same target, served by a backend with other launch settings."""
        _backends.LOADERS[name := f"_{self.name}_{label}"] = lambda device: backend
        _backends._load.cache_clear()
        _backends._chosen.clear()
        return replace(self, name=name)

    @property
    def backend(self):
        return _backends.choose(self.name, self.device)

    def put(self, value):
        """A tensor on the backend's device, with its strides and its offset."""
        if not isinstance(value, torch.Tensor) or value.device == self.device:
            return value
        if value.requires_grad:
            return value.to(self.device)
        storage = value.new_empty(0).set_(value.untyped_storage()).to(self.device)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())

    def step(self, params, *arguments, **keywords):
        return self.batched("step", params, *arguments, **keywords)

    def batched(self, method, params, *arguments, history=None, **keywords):
        """A method of `SamplingBatch`. `history` is `History` or `History.by_slot`, and then its two tensors."""
        arguments, keywords = _pytree.tree_map(self.put, (arguments, keywords))
        if history:
            keywords["history"] = history[0](*map(self.put, history[1:]))
        batch = rowseed.SamplingBatch(params, self.device)
        return _pytree.tree_map(torch.Tensor.cpu, getattr(batch, method)(*arguments, backend=self.name, **keywords))

    def __getattr__(self, operation):
        function = getattr(rowseed.filters if operation in rowseed.filters.__all__ else rowseed, operation)

        def call(*arguments, **keywords):
            arguments, keywords = _pytree.tree_map(self.put, (arguments, keywords))
            return _pytree.tree_map(torch.Tensor.cpu, function(*arguments, backend=self.name, **keywords))

        return call


REFERENCE = Target("torch", torch.device("cpu"), False)


def assert_same(got, expected):
    """Equal to the bit, except that any NaN equals any other."""
    for a, b in zip(_pytree.tree_leaves(got), _pytree.tree_leaves(expected), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        assert not a.is_floating_point() or torch.equal(a.signbit() & ~a.isnan(), b.signbit() & ~b.isnan())
