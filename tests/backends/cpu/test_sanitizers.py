"""A short run of `make fuzz`, on the best instruction set here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rowseed._native import builds


@pytest.mark.whole
def test_no_fault_under_address_and_undefined_behaviour_sanitizers():
    command = [sys.executable, "-m", "native.fuzz", builds.cpu.split()[0], "--cases", "200"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0 and "200 cases" in done.stdout, done.stderr[-5000:]
