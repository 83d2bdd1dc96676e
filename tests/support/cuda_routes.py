"""The CUDA kernel in the simulator, with a record of the routes that its rows take."""

import dataclasses
import re

import torch
from native import CSRC

from .targets import REFERENCE, Target, assert_same

CLUSTERS = 1, 2, 4, 8
ROUTES = re.findall(r"k(\w+)", re.search(r"enum Route.*?{(.*?)}", (CSRC / "cuda/shared.h").read_text(), re.DOTALL)[1])
STEP_ROUTES = ROUTES[ROUTES.index("Window") :]


class Watched:
    """A backend that notes which routes its rows take."""

    def __init__(self, real):
        self.real, self.offers, self.routes = real, real.offers, set()

    def run(self, batch, outputs):
        self._watch(self.real.run, batch, outputs)

    def step(self, batch, requests, outputs):
        self._watch(self.real.step, batch, requests, outputs)

    def _watch(self, method, batch, *arguments):
        taken = torch.zeros(len(batch.logits), 48, dtype=torch.uint8)
        method(batch, *arguments, taken)
        self.routes.update(name for flag, name in zip(taken.any(0).tolist(), ROUTES, strict=False) if flag)


def simulated(cluster=None, shared_bytes=None):
    """With few `shared_bytes`, a short row takes the routes of a long one."""
    target = Target.or_skip("cuda")
    gpu = target.backend.gpu._replace(shared_bytes=shared_bytes or target.backend.gpu.shared_bytes)
    backend = dataclasses.replace(target.backend, cluster=cluster, gpu=gpu)
    return target.variant(f"{cluster}_{shared_bytes}", Watched(backend))


def compare(target, operation, *arguments, **settings):
    assert_same(*(getattr(backend, operation)(*arguments, **settings) for backend in (target, REFERENCE)))


def barriers(in_steps):
    """The place of each barrier in the source that only a whole step runs, or in the rest."""
    step_files = "slot.h", "history.h", "edits.h", "remeasure.h", "narrow.h", "stages.h"
    sources = sorted(path for path in (CSRC / "cuda").iterdir() if (path.name in step_files) == in_steps)
    lines = [(path.name, *line) for path in sources for line in enumerate(path.read_text().splitlines(), 1)]
    return [f"{name}:{number}" for name, number, text in lines if "_barrier();" in text and name != "device.h"]
