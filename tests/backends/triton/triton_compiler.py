"""Compiles the `triton` backend's kernels for a GPU that is not here, and prints a JSON report.

It runs as a script, because a process has one driver for Triton. A stand-in driver names the target.
"""

import json
import os
import re
import sys
import tempfile

import torch
import triton
from recorded import VOCAB, call_everything, recording
from support.machine_code import WIDE_LOAD, Listing, count
from triton.backends.compiler import GPUTarget

from rowseed import _backends
from rowseed._backends.triton.launcher import compile_kernel

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# Triton's loads clear their result first, but do not tell LLVM that it must not share a register with the address.
CLEARED_ADDRESS = re.compile(r"ld\.[\w.:]+ \{[^}]*(%rd\d+)\b[^}]*\}, \[ \1\b")


class Driver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def every_launch(target, dtype):
    triton.runtime.driver.set_active(Driver(TARGETS[target]))
    backend, launches = recording()
    call_everything(backend, torch.zeros(1, VOCAB, dtype=getattr(torch, dtype)))
    # The first launch of each, since a step that goes a stage at a time reads a float32 copy.
    return {each.kernel.__name__: tuple(each) for each in reversed(launches)}


def read_nvidia(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        listing = Listing(cubin.name)
    return {
        "local_bytes": listing.local_bytes,
        "wide_loads": count(WIDE_LOAD, listing.instructions()),
        "fused_products": count(r"\bFFMA", listing.instructions()),
        "fused_pairs": count(r"\bFFMA2", listing.instructions()),
        "cleared_addresses": CLEARED_ADDRESS.findall(kernel.asm["ptx"]),
    }


def read_amd(kernel):
    listing = kernel.asm["amdgcn"]
    return {
        "local_bytes": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", listing)[1]),
        "wide_loads": listing.count("_load_dwordx4 v"),
    }


def machine_code(target, dtype, *names):
    read = read_nvidia if target.startswith("sm") else read_amd
    launches = every_launch(target, dtype)
    return {name: read(compile_kernel(*launches[name])) for name in names}


def assertions():
    """How many run-time assertions a kernel that computes weights has."""
    return compile_kernel(*every_launch("sm_90", "float32")["write_gradient"]).asm["ttir"].count("tt.assert")


def why_not():
    os.environ.pop("CC", None)
    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    return _backends.why_not("triton", torch.device("cuda", 0))


if __name__ == "__main__":
    json.dump(globals()[sys.argv[1]](*sys.argv[2:]), sys.stdout)
