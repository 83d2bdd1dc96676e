"""With TRITON_INTERPRET=1, `backend="triton"` takes CPU tensors. Engines are tested on a CPU that way."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys, torch
from support.cases import Cases
from support.checks import CHECKS
from support.targets import Target

for number, check in enumerate([*CHECKS] * int(sys.argv[1])):
    check(Target("triton", torch.device("cpu"), True), Cases(number, 2049))
"""


def test_the_interpreter_gives_the_reference_results(pytestconfig):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    rounds = "3" if pytestconfig.option.whole else "1"
    assert subprocess.run([sys.executable, "-c", PROGRAM, rounds], env=environment).returncode == 0
