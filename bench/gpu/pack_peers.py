"""Packs FlashInfer's and vLLM's samplers for a GPU machine that has no network and little time.

This needs a network, torch and nvcc, but no GPU. The peers' wheels hold far more than their samplers, and FlashInfer
compiles for many minutes at first use. So each part that the report needs becomes a small archive: first the Python
files, then each of FlashInfer's modules once it is compiled. A run that is stopped leaves the finished parts, and the
next one goes on from there.
"""

import argparse
import os
import subprocess
import sys
import tarfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
FLASHINFER, VLLM = "flashinfer-python==0.7.2", "vllm==0.36.0"
TVM_FFI = "apache-tvm-ffi==0.1.16"  # FlashInfer's modules are bound through it, so they suit any Python
MODULES = ("sampling", "topk", "cake_sampling")
_IMPORTS = (TVM_FFI, "nvidia-ml-py", "packaging", "requests")  # what FlashInfer imports, beyond torch's requirements
_VLLM_FOLDERS = ("v1/worker/gpu/sample", "v1/sample/ops", "model_executor/warmup", "utils")


def install(site: Path, *arguments: str) -> None:
    """Does nothing if an earlier run installed the same."""
    done = site / "installed.txt"
    if not done.exists() or done.read_text() != str(arguments):
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade", "--target"]
        subprocess.run([*command, str(site), *arguments], check=True)
        done.write_text(str(arguments))


def for_python(version: str) -> list[str]:
    """pip's options to take another Python's wheels. It matches a platform's tag exactly, so all are named."""
    platforms = [f"--platform=manylinux_2_{glibc}_{os.uname().machine}" for glibc in range(17, 40)]
    return ["--only-binary=:all:", f"--python-version={version}", *platforms]


def write_archive(path: Path, files: Mapping[str, Path]) -> None:
    unfinished = path.with_suffix(".unfinished")
    with tarfile.open(unfinished, "w:xz", preset=3) as archive:
        for name, source in files.items():
            archive.add(source, name, recursive=False)
    unfinished.replace(path)
    print(f"Wrote {path} ({path.stat().st_size / 2**20:.1f} MiB)", flush=True)


def python_files(peers: Path, imports: Path) -> dict[str, Path]:
    patterns = [
        "*.dist-info/METADATA",
        "flashinfer/**/*.py",
        "flashinfer/data/csrc/cake_sampling/**/*",  # that module's name is a hash of its source
        "flashinfer/data/include/flashinfer/sampling.cuh",  # FlashInfer checks that this folder exists
        "vllm/__init__.py",
        *(f"vllm/{folder}/*.py" for folder in _VLLM_FOLDERS),
    ]
    found = [(peers, path) for pattern in patterns for path in peers.glob(pattern)]
    found += [(imports, path) for path in imports.rglob("*")]
    return {str(path.relative_to(site)): path for site, path in found if path.is_file()}


def compile_module(name: str) -> dict[str, Path]:
    """The compiled module, under the name at which FlashInfer looks for a prebuilt one."""
    spec = getattr(import_module(f"flashinfer.jit.{name}"), f"gen_{name}_module")()
    spec.build()
    return {f"flashinfer/data/aot/{spec.name}/{spec.name}.so": spec.jit_library_path}


def prepare_compiler(work: Path, capability: str) -> None:
    # FlashInfer links the driver's library, which only a machine with a GPU has. These modules call nothing in it.
    subprocess.run(["c++", "-shared", "-x", "c++", os.devnull, "-o", work / "libcuda.so"], check=True)
    sys.path[:0] = [str(work / "peers"), str(work / "tools")]
    os.environ.update(
        PATH=f"{work / 'tools/bin'}{os.pathsep}{os.environ['PATH']}",
        CUDA_HOME=os.environ.get("CUDA_HOME", "/usr/local/cuda"),
        FLASHINFER_WORKSPACE_BASE=str(work),
        FLASHINFER_CUDA_ARCH_LIST=capability,
        FLASHINFER_EXTRA_CUDAFLAGS=f"-I{next(work.glob('curand/nvidia/*/include'))}",
        FLASHINFER_EXTRA_LDFLAGS=f"-L{work} -s",
    )
    os.environ["CXX"] = f"{os.environ.get('CXX', 'c++')} -Wl,--as-needed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default="3.12", help="the GPU machine's Python (default: %(default)s)")
    parser.add_argument("--capability", default="9.0a", help="its GPU's compute capability (default: %(default)s)")
    arguments = parser.parse_args()
    work, out = CHECKOUT / "build/gpu-peers", CHECKOUT / "gpu-peers"
    install(work / "peers", "--no-deps", *for_python(arguments.python), FLASHINFER, VLLM)
    install(work / "imports", *for_python(arguments.python), *_IMPORTS)
    install(work / "tools", "ninja", *_IMPORTS)
    install(work / "curand", "--no-deps", "nvidia-curand")  # for curand.h, which a slim CUDA toolkit lacks
    out.mkdir(exist_ok=True)
    for stale in out.iterdir():
        stale.unlink()
    write_archive(out / "python.tar.xz", python_files(work / "peers", work / "imports"))
    prepare_compiler(work, arguments.capability)
    for name in MODULES:
        write_archive(out / f"{name}.tar.xz", compile_module(name))


if __name__ == "__main__":
    main()
