"""Fuzzes the CPU kernels against the `torch` backend, under AddressSanitizer and UBSan. `make fuzz` runs it."""

import argparse
import itertools
import os
import random
import subprocess
import sys
import time

import native

_AVX2 = ["-mavx2", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]
VARIANTS = {
    "portable": [],
    "avx2": _AVX2,
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512ifma"],
}
SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def build(variant):
    flags = [*SANITIZERS, *VARIANTS[variant], *native.BINDING, f"-DROWSEED_MODULE={variant}"]
    return native.library({native.CSRC / "cpu/module.cpp": (flags, native.headers("cpu"))})


def restart_with_the_runtimes():
    """AddressSanitizer has to be loaded before anything allocates, and the C++ library before anything throws."""
    names = "libasan.so", "libubsan.so", "libstdc++.so"
    paths = [subprocess.check_output([native.CXX, f"-print-file-name={name}"], text=True).strip() for name in names]
    environment = {**os.environ, "LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0"}
    os.execve(sys.executable, [sys.executable, "-m", "native.fuzz", *sys.argv[1:]], environment)


def fuzz(libraries, numbers, deadline):
    import torch
    from support.cases import WildCases
    from support.checks import CHECKS, check_shard_kernels
    from support.targets import Target

    from rowseed import _backends
    from rowseed._backends.cpu import CpuBackend

    for variant, path in libraries.items():
        backend = CpuBackend(native.load(f"sanitized.{variant}", path))
        _backends.LOADERS[f"_cpu_sanitized_{variant}"] = lambda device, backend=backend: backend
    done = 0
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, numbers):
        choose = random.Random(number).choice
        variant, check = choose(list(libraries)), choose([*CHECKS, check_shard_kernels])
        print(f"\rcase {number}: {check.__name__} on {variant}".ljust(70), end="", file=sys.stderr, flush=True)
        check(Target(f"_cpu_sanitized_{variant}", torch.device("cpu"), False), WildCases(number))
        done += 1
    print(f"\n{done} cases on {', '.join(libraries)}, with no fault")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help="instruction sets (default: all that run here)")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=sys.maxsize // 2)
    arguments = parser.parse_args()
    from rowseed._native import builds

    libraries = {variant: build(variant) for variant in arguments.variants or builds.cpu.split()}
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        restart_with_the_runtimes()
    numbers = range(arguments.first, arguments.first + arguments.cases)
    fuzz(libraries, numbers, time.monotonic() + 60 * arguments.minutes)


if __name__ == "__main__":
    main()
