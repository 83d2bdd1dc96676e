"""Compiles the emulator into build/emulator, again only when a source has changed."""

import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import nanobind
from filelock import FileLock

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CACHE = HERE.parents[1] / "build" / "emulator"
NANOBIND = Path(nanobind.include_dir()).parent

COMPILER = [os.environ.get("CXX", "g++"), "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
# A hardened longjmp refuses to change stacks.
EMULATED = ["-Wall", "-Wextra", "-U_FORTIFY_SOURCE", "-DROWSEED_EMULATED", f"-I{HERE}", f"-I{CSRC}"]
# -O1, since at -O2 the compiler adds loads of its own that memory.cpp would take for races.
KERNEL = ["-xc++", "-O1", "-ffp-contract=off", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
HEADERS = sysconfig.get_path("include"), NANOBIND / "include", NANOBIND / "ext/robin_map/include"
BINDING = [f"-I{path}" for path in HEADERS]


def _made(suffix, arguments, sources=()):
    """The compiler's output, named after all that went into it."""
    digest = hashlib.sha256(repr([COMPILER, arguments, nanobind.__version__]).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    output = CACHE / f"{digest.hexdigest()[:16]}{suffix}"
    if not output.exists():
        subprocess.run([*COMPILER, *arguments, "-o", CACHE / "partial"], check=True)
        (CACHE / "partial").rename(output)
    return output


@functools.cache
def load_extension():
    common = [*CSRC.glob("*.h"), *CSRC.glob("stream/*"), CSRC / "cuda/call.h", *HERE.glob("*.h")]
    units = {
        CSRC / "cuda/kernel.cu": (EMULATED + KERNEL, [*common, *CSRC.glob("cuda/*.h")]),
        CSRC / "cuda/module.cpp": (BINDING, common),
        HERE / "scheduler.cpp": ([*EMULATED, "-O2"], common),
        HERE / "memory.cpp": ([*EMULATED, "-O2"], common),
        NANOBIND / "src/nb_combined.cpp": (BINDING, []),
    }
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        objects = [_made(".o", [*flags, "-c", unit], [unit, *headers]) for unit, (flags, headers) in units.items()]
        library = _made(".so", ["-shared", *objects])
    specification = importlib.util.spec_from_file_location("emulated.cuda", library)
    extension = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(extension)
    return extension
