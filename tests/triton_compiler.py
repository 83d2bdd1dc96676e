"""Sends the `triton` backend's launches through Triton's real front end with no GPU, and prints a JSON report.

It runs as a script, because a process has either Triton's interpreter or its compiler. A stand-in driver names the
target, and each launch stops where it would meet the device.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import rowseed
from rowseed import _backends
from rowseed._backends.triton_launches import TritonBackend
from rowseed._backends.triton_plans import GPU

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
VOCAB = 128_256


class Driver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def stop_before_the_device(target):
    """Returns a dictionary that collects the kernels compiled."""
    compiled = {}

    def prepare(kernel, grid):
        return lambda *values, **options: compiled.update(
            {kernel.__name__: kernel.run(*values, grid=grid, warmup=True, **options)}
        )

    triton.runtime.driver.set_active(Driver(TARGETS[target]))
    triton.JITFunction.__getitem__ = prepare
    _backends.LOADERS["triton"] = lambda device: TritonBackend(GPU)
    return compiled


def call_everything(logits, seed=0, offset=0, mode="raw", n=1, **settings):
    settings["backend"] = "triton"
    ids = torch.zeros(len(logits), n, dtype=torch.int64)
    rowseed.sample(logits, seed, offset, **settings)
    rowseed.sample_with_logprobs(logits, seed, offset, mode=mode, top_n=n - 1, **settings)
    for operation in (rowseed.count_kept, rowseed.kept_mask, rowseed.filter_logits):
        operation(logits, **settings)
    rowseed.logprobs(logits.detach().requires_grad_(), ids, mode=mode, **settings).sum().backward()
    rowseed.apply_penalties(logits, ids, ids, repetition=1.1, index=settings.get("index"), backend="triton")
    if "allowed" in settings:
        settings["allowed"] = settings["allowed"][:, None].expand(-1, n, -1)
    rowseed.verify_draft(logits[:, None].expand(-1, n, -1), ids[:, 1:], seed, offset, **settings)


def read_nvidia(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "local_bytes": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", listing))),
        "wide_loads": len(re.findall(r"LDG\S*\.128", listing)),
        "code": re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing),
    }


def read_amd(kernel):
    listing = kernel.asm["amdgcn"]
    return {
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", listing)[1]),
        "local_bytes": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", listing)[1]),
        "wide_loads": listing.count("_load_dwordx4 v"),
    }


def machine_code(target, dtype="bfloat16"):
    compiled = stop_before_the_device(target)
    call_everything(torch.zeros(1, VOCAB, dtype=getattr(torch, dtype)))
    return {name: (read_nvidia if target.startswith("sm") else read_amd)(kernel) for name, kernel in compiled.items()}


if __name__ == "__main__":
    json.dump(globals()[sys.argv[1]](*sys.argv[2:]), sys.stdout)
