"""vLLM's OpenAI-compatible server, with the `openai` client."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from engines import workload
from engines.contract import unseeded
from engines.workload import all_requests, expected, on_transformers, with_other_samplers
from vllm_engine import ARGUMENTS, sampling_arguments

PORT = 8123  # run.sh gives the tests a network of their own


@pytest.fixture(scope="module")
def client():
    command = ["vllm", "serve", workload.MODEL, "--host", "127.0.0.1", "--port", str(PORT)]
    command += ["--override-generation-config", json.dumps({"temperature": 1.1})]  # for a request that states none
    for name, value in ARGUMENTS.items():
        command += [f"--{name}"] if value is True else [f"--{name}", value if type(value) is str else json.dumps(value)]
    env = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(command, env=env, start_new_session=True) as server:
        try:
            wait_for(client, server)
            yield client
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)


def wait_for(client, server):
    for _ in range(600):
        assert server.poll() is None, "the server has stopped"
        try:
            return client.models.list()
        except openai.APIConnectionError:
            time.sleep(1)
    pytest.fail("the server did not start")


def complete(client, request, length=workload.LENGTH, **options):
    settings = sampling_arguments(request, length)
    seed = settings.pop("seed")
    settings["vllm_xargs"] = options.pop("vllm_xargs", workload.extra_settings(request.params))
    return client.completions.create(
        model=workload.MODEL, prompt=list(request.prompt), seed=seed, extra_body=settings, **options
    )


def texts(requests, length=workload.LENGTH):
    return workload.tokenizer().batch_decode(expected(requests, length), skip_special_tokens=True)


def test_a_seed_gives_the_same_completion_alone_and_under_load(client):
    requests = all_requests()
    assert [complete(client, request).choices[0].text for request in requests[2:4]] == texts(requests[2:4])
    load = [each for request in requests for each in (request, unseeded())]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda request: complete(client, request).choices[0].text, load))
    assert answers[::2] == texts(requests)
    assert len(set(answers[1::2])) == len(requests)


def test_vllm_xargs_give_the_tokens_of_transformers_and_a_bad_one_is_named(client):
    requests = with_other_samplers()
    with pytest.raises(openai.BadRequestError, match="dry_base must be at least 1"):
        complete(client, requests[0], vllm_xargs={"dry_base": 0.5})
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda request: complete(client, request, 16).choices[0].text, requests))
    assert answers == workload.tokenizer().batch_decode(on_transformers(requests, 16), skip_special_tokens=True)


def test_several_streamed_samples(client):
    request, streamed = all_requests()[3], [""] * 3
    for chunk in complete(client, request, 8, n=3, stream=True):
        for choice in chunk.choices:
            streamed[choice.index] += choice.text
    assert streamed == texts(request.split(3), 8)
