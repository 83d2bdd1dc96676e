"""The CUDA kernel's machine code, for the real targets."""

import re
import shutil
import subprocess

import pytest
import torch
from native import CSRC
from support.machine_code import LOCAL_ACCESS, WIDE_LOAD, Listing, count

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def loops_that_read(folder, architecture, source=CSRC / "cuda/kernel.cu", *flags):
    cubin = folder / "kernel.cubin"
    command = ["nvcc", "-std=c++17", "-O3", "-fmad=false", "-cubin", f"-arch={architecture}", *flags, "-o", cubin]
    subprocess.run([*command, source], check=True)
    return [loop for loop in Listing(cubin).innermost_loops() if count(WIDE_LOAD, loop)]


@pytest.mark.parametrize(
    "architecture", ["sm_90", *(pytest.param(sm, marks=pytest.mark.whole) for sm in ("sm_80", "sm_100"))]
)
def test_the_scans_loops_are_short_with_wide_loads_and_no_spill(tmp_path, architecture):
    if architecture not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split():
        pytest.skip("this nvcc is too old")
    loops = loops_that_read(tmp_path, architecture)
    # The scan's, without a mask: one for each dtype, of 16 or 32 logits. bfloat16's can also count values.
    scans = [loop for loop in loops if count("SHFL", loop) and count(WIDE_LOAD, loop) == count("LDG", loop) == 4]
    reloads = 1 if architecture == "sm_80" else 0  # there bfloat16's loop reads one spilled value back each round
    assert len(scans) == 3 and sum(count(LOCAL_ACCESS, loop) for loop in scans) <= reloads
    assert sorted(len(loop) <= 100 for loop in scans if not count("ATOMS", loop)) == [True, True]


@pytest.mark.whole
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
def test_a_step_compiles_with_the_same_scans(tmp_path, architecture):
    if architecture not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split():
        pytest.skip("this nvcc is too old")
    loops = loops_that_read(tmp_path, architecture, CSRC / "cuda/step.cu")
    assert sum(count("SHFL", loop) and count(WIDE_LOAD, loop) == count("LDG", loop) == 4 for loop in loops) == 3


def test_a_spill_in_a_read_loop_would_be_seen(tmp_path):
    source = tmp_path / "spills.cu"
    source.write_text("""
        __global__ void spills(const float4 *in, float *out, int n) {
          float sums[64] = {};
          for (int i = 0; i < n; ++i) {
            const float4 four = in[i];
            #pragma unroll
            for (int j = 0; j < 64; ++j) sums[j] = sums[j] * (four.x + j) + four.y * four.z - four.w;
          }
          #pragma unroll
          for (int j = 0; j < 64; ++j) out[j] = sums[j];
        }""")
    assert any(count(LOCAL_ACCESS, loop) for loop in loops_that_read(tmp_path, "sm_90", source, "-maxrregcount=32"))


@pytest.mark.parametrize("team", [1, 2, 4, 8])
def test_every_cta_of_the_largest_grid_finds_its_cluster(team):
    """ptxas divides a CTA's index by the cluster's size in float32."""
    bits = int(re.search(r"kMaxGrid = 1 << (\d+);", (CSRC / "cuda/device.h").read_text())[1])
    last_ctas = torch.arange(2**bits - 4096, 2**bits)
    assert torch.equal((last_ctas.float() * (1 / team)).long(), last_ctas // team)
