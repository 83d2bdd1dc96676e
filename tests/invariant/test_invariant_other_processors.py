"""The kernels, built for processors that this one may not be, give the bits of this one's build."""

import platform
import shutil
import subprocess

import native
import pytest

pytestmark = [pytest.mark.whole, pytest.mark.skipif(platform.machine() != "x86_64", reason="compares with x86-64")]

ARM, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FLAGS = ["-O3", "-fno-trapping-math", "-fno-math-errno", "-fno-strict-aliasing", "-pthread"]  # as in invariant.cmake
AVX2 = ["-mavx2", "-mf16c", "-mfma"]


def digests(*flags, compiler=native.CXX, emulator=()):
    source = native.HERE / "invariant_digests.cpp"
    program = native.made([*FLAGS, *flags, source], [source, *native.headers("cpu", "invariant")], compiler)
    return subprocess.check_output([*emulator, program], text=True).splitlines()


@pytest.fixture(scope="module")
def expected(builds):
    lines = digests(*AVX2 if len(builds) > 1 else ())
    assert len(set(lines)) == len(lines) == 81
    return lines


def test_vectors_as_wide_as_avx_512_s(expected):
    """Its tiles and its shuffles, though not its instructions."""
    assert digests("-DROWSEED_WIDTH=16", "-O1", "-Wno-psabi") == expected


@pytest.mark.skipif(not (shutil.which(ARM) and shutil.which(EMULATOR)), reason="needs g++-aarch64-linux-gnu and qemu")
def test_aarch64(expected):
    assert digests("-static", compiler=ARM, emulator=[EMULATOR]) == expected
