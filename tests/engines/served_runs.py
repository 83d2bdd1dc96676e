"""What `rowseed generate --base-url` must do with each real server. An engine's file gives the fixture `server`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from engines.workload import MODEL

from rowseed._cli import main

PORT = 8124  # run.sh gives the tests a network of their own
URL = f"http://127.0.0.1:{PORT}"
KEY = "key-of-the-tests"


def ask(path, body=None):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    request = urllib.request.Request(URL + path, body and json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as reply:
        return json.load(reply)


class Server:
    def __init__(self, command, **env):
        self.command = [*command, "--host", "127.0.0.1", "--port", str(PORT), "--api-key", KEY]
        # With its own filter order, which the client has to find out.
        self.env = {name: it for name, it in os.environ.items() if name != "ROWSEED_FILTER_ORDER"} | env

    def start(self):
        self.process = subprocess.Popen(self.command, env=self.env, start_new_session=True)
        for _ in range(1200):
            assert self.process.poll() is None, "the server has stopped"
            with contextlib.suppress(urllib.error.URLError):
                return ask("/v1/models")
            time.sleep(1)
        pytest.fail("the server did not start")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @contextlib.contextmanager
    def running(self):
        try:
            self.start()
            yield self
        finally:
            self.kill()


@pytest.fixture(autouse=True)
def _as_a_client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROWSEED_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def samples(path):
    return sorted((json.loads(line) for line in Path(path).read_text().splitlines()), key=lambda it: it["id"])


@pytest.mark.parametrize(
    "flags",
    [
        "--top-k 50 --top-p 0.9 --min-p 0.05 --stop . --repetition-penalty 1.2",
        "--temperature 0 --frequency-penalty 0.5 --min-tokens 4",
        "--typical-p 0.8 --dry-multiplier 0.8 --xtc-probability 0.5 --samplers dry,typical,xtc,temperature",
    ],
)
def test_the_server_s_run_is_the_local_one(server, order, flags):
    prompts = "Once upon a time", "The end.\n", "東京"
    command = ["generate", *prompts, "--seed", "1", "--max-new-tokens", "10", *flags.split()]
    assert main([*command, "--base-url", URL, "--out", "served"]) == 0
    assert main([*command, "--out", "local", *([] if "--samplers" in flags else ["--filter-order", order])]) == 0
    for name in "model", "revision", "params", "prompt_tokens", "tokens", "text", "finish":
        assert [it[name] for it in samples("served")] == [it[name] for it in samples("local")], name
    assert KEY not in Path("served").read_text()


def test_a_wrong_key_is_named(server, monkeypatch, capsys):
    monkeypatch.setenv("ROWSEED_API_KEY", "another")
    assert main(["generate", "a", "--base-url", URL]) == 2
    assert "refuses the key in ROWSEED_API_KEY" in capsys.readouterr().err


def _written():
    return Path("run").read_bytes().rpartition(b"\n")[0].splitlines() if Path("run").exists() else []


def check_that_a_run_survives_kills(server, order, count, capsys):
    """A kill of the client, and then one of the server."""
    Path("prompts.txt").write_text("".join(f"Story {number}. Once upon a time\n" for number in range(count)))
    common = ["generate", "--input", "prompts.txt", "--seed", "1", "--max-new-tokens", "8", "--top-p", "0.95"]
    command = [*common, "--base-url", URL, "--concurrency", "8", "--out", "run", "--resume"]

    @contextlib.contextmanager
    def client_that_has_written(least):
        with subprocess.Popen([sys.executable, "-m", "rowseed", *command], stderr=subprocess.PIPE, text=True) as client:
            while len(_written()) < least:
                assert client.poll() is None, client.stderr.read()
                time.sleep(0.02)
            yield client

    with client_that_has_written(count // 4) as client:
        client.kill()
    first = _written()
    with client_that_has_written(len(first) + count // 8) as client:
        server.kill()
        message = client.stderr.read()
    second = _written()
    assert client.returncode == 2 and f"run has {len(second)} of {count} samples: pass --resume" in message
    server.start()
    assert main(command) == 0
    assert len(_written()) == count and _written()[: len(second)] == second and second[: len(first)] == first

    assert main([*common, "--model", MODEL, "--filter-order", order, "--batch-size", "16", "--out", "local"]) == 0
    capsys.readouterr()
    assert main(["audit", "run", "--json"]) == 0
    audit = json.loads(capsys.readouterr().out)
    main(["diff", "run", "local", "--json"])
    diff = json.loads(capsys.readouterr().out)
    print(len(first), len(second), message, audit, diff)
    assert diff["same"] > count / 2 and diff["same"] + len(diff["differences"]) == count
    for found in diff["differences"]:
        assert found["cause"] == "logits" and found["detail"].startswith("server")
