"""The two-process pipeline of examples/pipeline.py against the unsplit model."""

from pathlib import Path

import pytest
import torch
from support.ranks import LOOPBACK
from transformers import AutoTokenizer, GPT2LMHeadModel

import rowseed

MODEL = "distilbert/distilgpt2"
COUNT = 10


@pytest.fixture(scope="module")
def pipeline():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        # The model's own sums depend on the thread count, so every process gets the same one.
        patch.setenv("OMP_NUM_THREADS", "1")
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        from pipeline import Pipeline

        pipeline = Pipeline(MODEL)
        yield pipeline
        pipeline.stop_last_stage()
        torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def prompt():
    return AutoTokenizer.from_pretrained(MODEL).encode("The lighthouse keeper")


@pytest.fixture(scope="module")
def one_process(prompt):
    model = GPT2LMHeadModel.from_pretrained(MODEL)

    @torch.inference_mode()
    def generate(seed, **settings):
        tokens = list(prompt)
        for _ in range(COUNT):
            logits = model(torch.tensor([tokens]), logits_to_keep=1, use_cache=False).logits[:, -1]
            tokens.append(rowseed.sample(logits, seed, len(tokens), **settings).item())
        return tokens[len(prompt) :]

    return generate


def test_interleaved_requests_get_the_text_of_one_process(pipeline, prompt, one_process):
    requests = [{"seed": 1}, {"seed": 2**64 - 1, "temperature": 1.3, "top_k": 40, "min_p": 0.01}]
    streams = [pipeline.generate(prompt, rowseed.SamplingParams(**request), COUNT) for request in requests]
    outputs = [list(output) for output in zip(*zip(*streams, strict=True), strict=True)]
    assert outputs == [one_process(**request) for request in requests]
    assert outputs[0] != outputs[1]


@pytest.mark.whole
def test_killing_the_last_stage_changes_no_token(pipeline, prompt, one_process):
    request = {"seed": 42, "temperature": 0.8, "top_p": 0.9}
    output = []
    for token in pipeline.generate(prompt, rowseed.SamplingParams(**request), COUNT):
        output.append(token)
        if len(output) == 4:
            pipeline.last_stage.kill()
    assert pipeline.restarts == 1
    assert output == one_process(**request)
