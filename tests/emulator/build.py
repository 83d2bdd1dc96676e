"""Compiles the emulator."""

import functools
from pathlib import Path

import native
from native import BINDING, CSRC

HERE = Path(__file__).parent
# A hardened longjmp refuses to change stacks.
EMULATED = ["-Wall", "-Wextra", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-DROWSEED_EMULATED", f"-I{HERE}"]
# -O1, since at -O2 the compiler adds loads of its own that memory.cpp would take for races.
KERNEL = ["-xc++", "-O1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]


@functools.cache
def load_extension():
    common = [*native.headers(), CSRC / "cuda/call.h", *HERE.glob("*.h")]
    units = {
        CSRC / "cuda/kernel.cu": (EMULATED + KERNEL, [*common, *CSRC.glob("cuda/*.h")]),
        CSRC / "cuda/module.cpp": (BINDING, common),
        HERE / "scheduler.cpp": ([*EMULATED, "-O2"], common),
        HERE / "memory.cpp": ([*EMULATED, "-O2"], common),
    }
    return native.load("emulated.cuda", native.library(units))
