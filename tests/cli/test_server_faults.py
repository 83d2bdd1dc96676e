"""`rowseed generate --base-url`, against a stand-in on loopback. The real servers are in tests/engines."""

import http.server
import json
import threading
from pathlib import Path

import openai
import pytest
import torch
import transformers
from byte_models import lines, saved

from rowseed import History, SamplingBatch, SamplingParams

KEY = "sk-of-the-server"
_SETTINGS = "seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
_SETTINGS += "frequency_penalty", "presence_penalty"
pytestmark = pytest.mark.usefixtures("in_a_new_folder")


class StandIn(http.server.ThreadingHTTPServer):
    """It answers as vLLM does. `fault` sees each request for a sample, and may give a status and reply for it."""

    order, seed_shift, takes_extras = "top_k_first", 0, True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.headers, self.fault = f"http://127.0.0.1:{self.server_port}/v1", [], lambda body: None
        self.model, self.lock = transformers.AutoModelForCausalLM.from_pretrained("model"), threading.Lock()

    @torch.no_grad()
    def complete(self, body):
        settings = {name: body[name] for name in _SETTINGS} | {"logit_bias": body["logit_bias"] or {}}
        settings |= {"seed": body["seed"] + self.seed_shift, "filter_order": self.order}
        batch = SamplingBatch(
            [SamplingParams(**settings | body.get("vllm_xargs", {}) if self.takes_extras else settings)], "cpu"
        )
        prompt, tokens = torch.tensor([body["prompt"]]), []
        while len(tokens) < body["max_tokens"] and not set(tokens) & set(body.get("stop_token_ids", ())):
            ids = torch.tensor([body["prompt"] + tokens])
            history = History(prompt, ids[:, prompt.shape[1] :])
            tokens += batch.sample(self.model(ids).logits[:, -1], ids.shape[1], history=history).tolist()
        reason = "length" if len(tokens) == body["max_tokens"] else "stop"
        return {"choices": [{"token_ids": tokens, "finish_reason": reason}]}

    def handle_error(self, request, address):
        """A client that has given up leaves a broken pipe."""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "served", "root": "model", "owned_by": "vllm", "max_model_len": 64}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "stop" in body and (fault := self.server.fault(body)):
            return None if fault == "hang up" else self.reply(*fault)
        with self.server.lock:
            completion = self.server.complete(body)
        return self.reply(200, completion)

    def reply(self, status, reply):
        self.server.headers.append(self.headers)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(in_a_new_folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("ROWSEED_API_KEY", raising=False)
    monkeypatch.setattr(openai.OpenAI, "_calculate_retry_timeout", lambda *arguments, **keywords: 0)
    saved("model")
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def generate(run, server):
    def generate(*flags):
        common = "a", "b", "c", "d", "--max-new-tokens", 4, "--seed", 1
        return run("generate", *common, "--base-url", server.url, "--out", "run", *flags)

    return generate


@pytest.mark.parametrize(
    ("order", "flags"), [("top_k_first", ["--typical-p", 0.8]), ("min_p_first", ["--stop", "a"]), ("joint", [])]
)
def test_a_server_s_run_is_the_local_one_in_the_server_s_filter_order(generate, run, server, order, flags):
    server.order, flags = order, [*flags, "--top-k", 9, "--top-p", 0.8, "--min-p", 0.1, "--presence-penalty", 1]
    status, _, err = generate(*flags)
    assert status == 0 and f"in the filter order {order}" in err
    local = "--model", "model", "--filter-order", order, "--out", "local", *flags
    assert run("generate", *"abcd", "--max-new-tokens", 4, "--seed", 1, *local)[0] == 0
    names = "id", "params", "prompt_tokens", "tokens", "text", "finish"
    assert sorted([it[n] for n in names] for it in lines("run")) == [[it[n] for n in names] for it in lines("local")]
    assert "made on a server: pass --base-url" in run("generate", *"abcd", "--out", "run", "--resume")[2]


@pytest.mark.parametrize(
    ("state", "flags", "message"),
    [
        ({"seed_shift": 1}, [], "the server does not sample with rowseed"),
        ({"takes_extras": False}, ["--typical-p", 0.8], "the server would pass over typical_p"),
        ({}, ["--filter-order", "joint"], "ROWSEED_FILTER_ORDER=joint"),
        ({}, ["--temperature", 0.001], "a temperature of 0, or a finite one from 0.01"),
        ({}, ["--max-new-tokens", 64], "past the model's 64"),
        ({}, ["--model", "another"], "serves 'served'"),
        ({}, ["--batch-size", 2], "leave it out with --base-url"),
    ],
)
def test_a_run_that_would_not_be_what_it_states_is_not_begun(generate, server, state, flags, message):
    vars(server).update(state)
    status, _, err = generate(*flags)
    assert status == 2 and message in err and not Path("run").exists()


def test_so_many_requests_are_in_flight(generate, server):
    barrier, waiting, most = threading.Barrier(2, timeout=60), [], []

    def wait_for_another(body):
        waiting.append(body)
        barrier.wait()
        most.append(len(waiting))
        waiting.remove(body)

    server.fault = wait_for_another
    assert generate("--concurrency", 2)[0] == 0 and max(most) == 2 and len(lines("run")) == 4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang up", "cannot be reached"),
        ((400, {"error": {"message": f"too long for {KEY}\n"}}), r"status 400: too long for [the key]\n"),
        ((401, {}), "refuses the key in ROWSEED_API_KEY"),
        ((200, "<html>"), "does not answer /completions as vLLM or SGLang would"),
        ((200, {"choices": [{"finish_reason": "abort", "token_ids": [1]}]}), "gave up on a request"),
        ((200, {"choices": [{"finish_reason": "length", "token_ids": [1]}]}), "cut it short of 4 tokens"),
        ((200, {"choices": [{"finish_reason": "stop", "text": "a"}]}), "gives no token ids"),
    ],
)
def test_a_fault_loses_no_finished_sample(generate, server, monkeypatch, fault, message):
    monkeypatch.setenv("ROWSEED_API_KEY", KEY)
    server.fault = lambda body: body["prompt"] == [66] and fault  # the third prompt
    status, out, err = generate("--concurrency", 1)
    assert status == 2 and message in err and "run has 2 of 4 samples: pass --resume" in err
    assert [it["id"] for it in lines("run")] == [1, 2] and KEY not in out + err + Path("run").read_text()


def test_a_timeout_is_named_and_the_others_in_flight_are_kept(generate, server):
    done = threading.Event()
    server.fault = lambda body: body["prompt"] == [66] and done.wait() and "hang up"
    try:
        status, _, err = generate("--timeout", 1)
    finally:
        done.set()
    assert status == 2 and "within --timeout 1 seconds" in err and sorted(it["id"] for it in lines("run")) == [1, 2, 4]


def test_resume_goes_on_only_with_the_same_model(generate, server):
    assert generate()[0] == generate("--resume", "-n", 2)[0] == 0 and len(lines("run")) == 8
    server.model = transformers.AutoModelForCausalLM.from_pretrained(saved("other", seed=1))
    status, _, err = generate("--resume", "-n", 3)
    assert status == 2 and "the server has another model" in err and len(lines("run")) == 8


@pytest.mark.parametrize("key", [KEY, ""])
def test_nothing_of_openai_s_own_is_sent(generate, server, monkeypatch, key):
    for name in "API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID":
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: secret")
    monkeypatch.setenv("ROWSEED_API_KEY", key)
    assert generate()[0] == 0
    assert {headers["Authorization"] for headers in server.headers} == {f"Bearer {key or 'none'}"}
    assert not any("secret" in str(headers) for headers in server.headers)


def test_an_address_with_a_password_is_refused_unquoted(generate, server):
    status, _, err = generate("--base-url", server.url.replace("//", "//me:secret@"))
    assert status == 2 and "secret" not in err and server.headers == []
