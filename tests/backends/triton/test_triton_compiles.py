"""The Triton kernels, through the real compiler for each target."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rowseed._backends.protocol import BackendBroken
from rowseed._backends.triton import load

triton = pytest.importorskip("triton")
SOURCES = (Path(__file__).parents[3] / "kernels").glob("*.py")
KERNELS = {name for path in SOURCES for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())}
WHOLE_ROW_PASSES = "scan", "weigh_tiles", "score", "write_kept", "write_gradient"


def report(*arguments, **environment):
    command = [sys.executable, Path(__file__).with_name("triton_compiler.py"), *arguments]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(Path(__file__).parents[2]), **environment}
    return json.loads(subprocess.check_output(command, env=environment, timeout=1200))


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [
        ("sm_90", "bfloat16"),
        *(pytest.param(*case, marks=pytest.mark.whole) for case in [("sm_80", "float16"), ("sm_100", "float32")]),
        ("gfx942", "bfloat16"),
    ],
)
def test_every_kernel_compiles_and_reads_rows_in_wide_loads_with_no_spill(gpu, dtype, pytestconfig):
    """The kernels with a program for each row take minutes, and the simulator's tests compile them to PTX anyway."""
    names = sorted(KERNELS if pytestconfig.option.whole else WHOLE_ROW_PASSES)
    kernels = report("machine_code", gpu, dtype, *names)
    assert [name for name in names if kernels[name].get("cleared_addresses")] == []
    assert [name for name in names if kernels[name].get("fused_pairs")] == []
    for name in WHOLE_ROW_PASSES:
        assert kernels[name]["wide_loads"] >= 2 and kernels[name]["local_bytes"] == 0, name


@pytest.mark.whole
@pytest.mark.parametrize("gpu", ["sm_100", "sm_120"])
def test_ptxas_fuses_no_product_with_a_sum(gpu):
    """The simulator reads PTX, and cannot see this. The gradient has no division, which is made of fused products."""
    kernels = report("machine_code", gpu, "float32", "write_gradient", "shard_race")
    assert kernels["write_gradient"]["fused_products"] == kernels["shard_race"]["fused_pairs"] == 0
    assert kernels["shard_race"]["fused_products"] > 0


@pytest.mark.parametrize(
    ("version", "capability", "hip", "refused"),
    [
        ("3.6.0", (10, 0), None, True),
        ("3.6.0", (12, 0), None, True),
        ("3.6.0", (9, 0), None, False),
        ("3.6.0", (11, 0), "7.0", False),
        ("3.7.0", (12, 0), None, False),
    ],
)
def test_triton_3_6_is_refused_on_the_cards_where_it_fuses_them(version, capability, hip, refused, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=None))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(BackendBroken, match=r"needs Triton 3\.7") if refused else contextlib.nullcontext():
        load(torch.device("cuda", 0))


def test_debug_mode_does_not_trip_on_arithmetic_that_is_meant_to_wrap():
    assert report("assertions", TRITON_DEBUG="1") == 0


def test_the_backend_is_unavailable_with_no_c_compiler(tmp_path):
    empty = str(tmp_path)
    assert "C compiler" in report("why_not", PATH=empty, TRITON_CACHE_DIR=empty, TRITON_LIBCUDA_PATH=empty)
