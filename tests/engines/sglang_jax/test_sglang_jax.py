"""sglang-jax's real server on a CPU, with a small random Llama: each request gets the tokens of decoding it alone."""

import concurrent.futures
import contextlib
import math
import os
import signal
import subprocess
import sys
import time

import pytest
import requests
import torch
from engines import workload
from transformers import LlamaConfig, LlamaForCausalLM

LENGTH = 12
SMALL = {
    "device": "cpu",
    "dtype": "float32",
    "max_total_tokens": 1024,
    "max_running_requests": 8,
    "chunked_prefill_size": 16,
    "max_prefill_tokens": 16,
    "precompile_bs_paddings": 8,
    "precompile_token_paddings": 16,
    "context_length": 64,
    "max_seq_len": 64,
}
LAUNCHER = sys.executable, "-m", "rowseed.integrations.sglang_jax"
REQUESTS = [r.changed(filter_order="joint") for r in workload.all_requests() if not r.params.logit_bias]
REQUESTS.append(workload.request("The top of the range", seed=2**64 - 1, top_k=500, top_p=0.5, filter_order="joint"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes["tie_word_embeddings"] = True  # the engine keeps a separate head in bfloat16, whatever it is told
    config = LlamaConfig(vocab_size=workload.END + 1, eos_token_id=workload.END, initializer_range=0.2, **sizes)
    model = LlamaForCausalLM(config).eval()
    # The logits then follow from the last token alone, so the engine's attention is no part of the comparison.
    torch.nn.init.zeros_(model.model.layers[0].self_attn.o_proj.weight)
    model.folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(model.folder)
    tokenizer = workload.tokenizer()
    tokenizer.chat_template = "{{ messages[0]['content'] }}"
    tokenizer.save_pretrained(model.folder)
    return model


@contextlib.contextmanager
def serving(model, port, *flags):
    sizes = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    command = [*LAUNCHER, f"--model-path={model.folder}", f"--port={port}", "--skip-server-warmup", *sizes, *flags]
    address, process = f"http://127.0.0.1:{port}", subprocess.Popen(command, start_new_session=True)
    try:
        for _ in range(600):
            assert process.poll() is None, "the server ended"
            with contextlib.suppress(requests.ConnectionError):
                requests.get(f"{address}/health", timeout=10)
                break
            time.sleep(0.5)
        yield lambda path, **body: requests.post(address + path, json=body, timeout=300)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def post(model):
    with serving(model, 30000, "--disable-overlap-schedule") as post:
        yield post


def body(request, **more):
    names = "temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"
    params = {name: getattr(request.params, name) for name in names} | {"top_k": request.params.top_k or -1}
    params |= {"sampling_seed": request.params.seed, "max_new_tokens": LENGTH} | more
    return {"input_ids": list(request.prompt), "sampling_params": params}


def generate(post, bodies):
    with concurrent.futures.ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda each: post("/generate", **each).json()["output_ids"], bodies))


def expected(model, chosen, length=LENGTH):
    return [workload.decode_alone(request, length, model) for request in chosen]


def test_among_unseeded_requests_with_chunked_prefill(post, model):
    strangers = [body(REQUESTS[0], sampling_seed=None)] * 3
    outputs = generate(post, [*strangers, *map(body, REQUESTS)])
    assert outputs[3:] == expected(model, REQUESTS)
    assert len(set(map(tuple, outputs[:3]))) == 3


def test_a_request_can_be_resubmitted_half_way(post, model):
    [whole] = expected(model, [request := REQUESTS[3]])
    assert generate(post, [body(request.after(whole[:5]), max_new_tokens=LENGTH - 5)]) == [whole[5:]]


def test_sample_i_has_the_derived_seed(post, model):
    texts = [workload.tokenizer().decode(REQUESTS[3].prompt)]  # the engine ignores n unless it is given a list of texts
    samples = post("/generate", text=texts, sampling_params=body(REQUESTS[3], n=3)["sampling_params"]).json()
    assert [sample["output_ids"] for sample in samples] == expected(model, REQUESTS[3].split(3))


def test_the_openai_endpoints_take_the_seed(post, model):
    text, settings = "A story:", {"model": "any", "seed": 2**40, "temperature": 0.9, "top_p": 1, "max_tokens": LENGTH}
    [tokens] = expected(model, [workload.request(text, seed=2**40, temperature=0.9)])
    completion = post("/v1/completions", prompt=text, **settings).json()["choices"][0]["text"]
    chat = post("/v1/chat/completions", messages=[{"role": "user", "content": text}], **settings).json()
    assert completion == chat["choices"][0]["message"]["content"] == workload.tokenizer().decode(tokens)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"sampling_seed": seed}, "seed must be") for seed in (2**64, 1.5, "7")),
        ({"repetition_penalty": 1.3}, "repetition_penalty is not supported"),
        ({"logit_bias": {"262": 3}}, "logit_bias is not supported"),
    ],
)
def test_a_bad_setting_fails_its_request_alone(post, model, settings, cause):
    response = post("/generate", **body(REQUESTS[0], **settings))
    assert response.status_code == 400 and cause in response.text
    assert generate(post, [body(REQUESTS[0])]) == expected(model, REQUESTS[:1])


def test_in_its_deterministic_mode_in_one_process_with_overlap(model):
    """Three short prompts at a time: after three prefills in a row, its overlap scheduler feeds rows wrong tokens."""
    with serving(
        model, 30100, "--disable-jax-precompile", "--enable-deterministic-sampling", "--enable-single-process"
    ) as post:
        for chosen in REQUESTS[2:5], REQUESTS[-3:]:
            assert generate(post, list(map(body, chosen))) == expected(model, chosen)
        assert generate(post, [body(REQUESTS[0], sampling_seed=None)]) == expected(
            model, [REQUESTS[0].changed(seed=42)]
        )


def test_a_row_with_no_token_gets_the_end_token():
    import jax.numpy as jnp
    from sgl_jax.srt.sampling.sampling_batch_info import SamplingMetadata

    from rowseed.integrations.sglang_jax._sampler import _draw
    from rowseed.jax import pack_seeds

    ones, counts = jnp.ones(2), jnp.ones(2, int)
    metadata = SamplingMetadata(False, None, None, ones[:, None], ones, counts, 0 * ones, pack_seeds([1, 2]))
    assert _draw(jnp.array([[math.nan] * 3, [0, 1, 0]]), metadata, counts, 2).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"ROWSEED_SAMPLER": ""}, "set ROWSEED_SAMPLER"), ({"ROWSEED_FILTER_ORDER": "x"}, "ROWSEED_FILTER_ORDER must be")],
)
def test_the_launcher_names_a_bad_setting(variables, cause):
    done = subprocess.run(LAUNCHER, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith(f"rowseed: {cause}")
