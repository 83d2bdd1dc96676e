"""`rowseed generate --base-url` with SGLang's server."""

import sys

import pytest
from engines.served_runs import (  # noqa: F401
    Server,
    _as_a_client,
    test_a_wrong_key_is_named,
    test_the_server_s_run_is_the_local_one,
)
from sglang_engine import ARGUMENTS


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, "-m", "sglang.launch_server", "--skip-server-warmup"]
    for name, value in ARGUMENTS.items():
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    with Server(command).running() as server:
        yield server


@pytest.fixture
def order():
    return "joint"
