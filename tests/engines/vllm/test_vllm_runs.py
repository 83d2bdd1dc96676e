"""`rowseed generate --base-url` with vLLM's server."""

import json

import pytest
from engines import workload
from engines.served_runs import (  # noqa: F401
    URL,
    Server,
    _as_a_client,
    ask,
    check_that_a_run_survives_kills,
    test_a_wrong_key_is_named,
    test_the_server_s_run_is_the_local_one,
)
from support.chats import LINES, TEMPLATES
from transformers import AutoTokenizer
from vllm_engine import ARGUMENTS

from rowseed._cli import main
from rowseed._runs.prompts import prompts_in
from rowseed._runs.texts import ids_of


def serving(**env):
    command = ["vllm", "serve", workload.MODEL, "--trust-request-chat-template"]
    command += ["--override-generation-config", json.dumps({"temperature": 1.1, "top_k": 5})]  # no run may get these
    for name, value in ARGUMENTS.items():
        command += [f"--{name}"] if value is True else [f"--{name}", value if type(value) is str else json.dumps(value)]
    return Server(command, VLLM_ENABLE_V1_MULTIPROCESSING="1", **env).running()


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture
def order():
    return "min_p_first"


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_chat_has_vllm_s_ids(server, family):
    tokenizer = AutoTokenizer.from_pretrained(workload.MODEL, chat_template=TEMPLATES[family])
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    called = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "user", "content": "And?"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": it} for it in "ab"]}]
    for line in [*LINES[family], {"messages": parts}, *([{"messages": called}] if family == "qwen" else [])]:
        body = {"model": workload.MODEL, "chat_template": TEMPLATES[family], **line}
        if line["messages"][-1]["role"] == "assistant" and "continue_final_message" not in line:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        theirs = ask("/v1/chat/completions", body | {"max_tokens": 1, "return_token_ids": True, "tool_choice": "none"})
        [prompt] = prompts_in([("a line", line)])
        assert tokenizer.decode(ids_of(tokenizer, prompt, None)) == tokenizer.decode(theirs["prompt_token_ids"])


def test_a_run_survives_a_kill_of_the_client_and_of_the_server(server, order, capsys):
    check_that_a_run_survives_kills(server, order, 200, capsys)


def test_a_server_without_rowseed_is_refused(server, capsys):
    server.kill()
    with serving(ROWSEED_SAMPLER="0"):
        assert main(["generate", "a", "--base-url", URL]) == 2
    assert "does not sample with rowseed" in capsys.readouterr().err
