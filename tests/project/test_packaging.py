"""A wheel built from the sdist, and a git URL, each install outside the checkout and sample."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

import rowseed
from rowseed._native import builds

CHECKOUT = Path(__file__).parents[2]
HAS_NVCC = bool(shutil.which("nvcc"))
UNOPTIMISED = {"CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-O0"}  # which builds in a third of the time
PROGRAM = """
import sys, torch, rowseed
assert rowseed.__file__.startswith(sys.argv[1]), rowseed.__file__
print(rowseed.sample(torch.arange(800.0).view(8, 100).sin(), range(8), 3, top_p=0.9, backend="cpu").tolist())
assert not torch.cuda.is_initialized()
assert not {"triton", "transformers", "matplotlib", "rowseed._native.cuda"} & sys.modules.keys()
"""


def install(source, site, **environment):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([*command, source], check=True, env={**os.environ, **environment})


def python(site, *arguments):
    """Without `site`'s start-up, which would let the checkout's editable install take the import."""
    paths = [site, sysconfig.get_path("purelib"), Path(torch.__file__).parents[1]]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    return subprocess.check_output([sys.executable, "-S", *arguments], cwd=site.parent, env=environment, text=True)


def assert_samples(site):
    expected = rowseed.sample(torch.arange(800.0).view(8, 100).sin(), range(8), 3, top_p=0.9, backend="torch")
    assert python(site, "-c", PROGRAM, site).strip() == str(expected.tolist())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, pytestconfig):
    """`build` makes the sdist, and then the wheel from it."""
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", folder]
    environment = {**os.environ, **UNOPTIMISED, "ROWSEED_CUDA": str(int(HAS_NVCC)), "CUDAARCHS": "90-virtual"}
    if not pytestconfig.option.whole:
        environment |= {"ROWSEED_CUDA": "0", "ROWSEED_CPU": "native"}
    subprocess.run([*command, CHECKOUT], check=True, env=environment, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    site = tmp_path_factory.mktemp("installed") / "site"
    install(wheel, site)
    return site


def test_the_wheel_holds_the_package_alone(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"rowseed/py.typed", "rowseed/stream1.json", "rowseed/kernels/scan.py"} < set(names)
    assert {name.split("/")[0] for name in names} == {"rowseed", f"rowseed-{rowseed.__version__}.dist-info"}
    assert not [name for name in names if "results/" in name or name.endswith(".pyc")]


def test_the_wheel_samples_without_triton_or_cuda(site):
    assert_samples(site)


def test_the_wheel_s_command_runs_the_benchmark(site):
    assert "Wrote" in python(site, site / "bin/rowseed", "bench", "latency", "--rehearsal")


@pytest.mark.skipif(not HAS_NVCC or torch.cuda.is_available(), reason="needs nvcc and no GPU")
@pytest.mark.whole
def test_the_cuda_extension_imports_with_no_driver(site):
    program = "import torch, rowseed._backends as b; print(b.why_not('cuda', torch.device('cuda')))"
    assert python(site, "-c", program).strip() == "torch finds no NVIDIA GPU and driver"


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.whole
def test_a_git_url_installs_with_no_cuda_toolkit_and_for_this_processor_alone(tmp_path):
    settings = {"CUDACXX": "no-such-nvcc", "ROWSEED_CUDA": "", "ROWSEED_CPU": "native", **UNOPTIMISED}
    install(f"git+{CHECKOUT.as_uri()}", tmp_path / "site", **settings)
    assert_samples(tmp_path / "site")
    built = [path.name.partition(".")[0] for path in tmp_path.glob("site/rowseed/_native/c*.so")]
    assert built == [f"cpu_{builds.cpu.split()[0]}"]


def test_a_release_without_the_cuda_kernel_fails(tmp_path, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        install(CHECKOUT, tmp_path / "site", CUDACXX="no-such-nvcc", ROWSEED_CUDA="release")
    assert "ROWSEED_CUDA=release, but no nvcc works here" in capfd.readouterr().err
