"""Two ranks of DeepSpeed inference, each with its own global seed, draw the same text."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from engines.no_rng import no_rng
from transformers import AutoModelForCausalLM, LlamaConfig

from rowseed import SamplingParams
from rowseed.integrations.transformers import generate

RANKS = 2
PROMPTS = torch.tensor([[464, 640, 373], [464, 640, 373], [40, 423, 257]])
PARAMS = [
    SamplingParams(seed=1),
    SamplingParams(seed=2, temperature=0.8, top_p=0.9),
    SamplingParams(seed=3, top_k=50, repetition_penalty=1.2),
]
LENGTH = {"min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0}


def load(name):
    if name == "distilgpt2":
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=1024, initializer_range=0.2, **sizes)).eval()


def serve(meeting_file, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_SIZE=str(RANKS))
    import deepspeed

    deepspeed.init_distributed(
        "gloo", False, timeout=timedelta(minutes=5), init_method=meeting_file.as_uri(), rank=rank, world_size=RANKS
    )
    results = {}
    # DeepSpeed cannot split GPT-2, so each rank has all of it.
    for name, parts in ("distilgpt2", 1), ("split llama", RANKS):
        engine = deepspeed.init_inference(load(name), dtype=torch.float32, tensor_parallel={"tp_size": parts})
        torch.manual_seed(100 + rank)  # undoes the broadcast of rank 0's RNG state in init_inference
        with no_rng(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            tokens = generate(engine.module, PROMPTS, PARAMS, **LENGTH)
        results[name] = SimpleNamespace(
            tokens=tokens.tolist(),
            operators={event.name() for event in profile.profiler.kineto_results.events()},
            weights=sum(parameter.numel() for parameter in engine.parameters()),
            by_torch=engine.generate(PROMPTS, do_sample=True, **LENGTH).tolist(),
        )
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(functools.partial(serve, tmp_path_factory.mktemp("ranks") / "meeting"), range(RANKS)))


@pytest.mark.parametrize("name", ["distilgpt2", "split llama"])
def test_every_rank_draws_the_text_of_one_process(results, name):
    first, second = (result[name] for result in results)
    assert first.by_torch != second.by_torch
    assert first.tokens == second.tokens == generate(load(name), PROMPTS, PARAMS, **LENGTH).tolist()


def test_the_only_collectives_are_the_split_model_s_sums(results):
    for result in results:
        whole, split = (
            {op for op in run.operators if op.startswith(("c10d::", "deepspeed::"))} for run in result.values()
        )
        # Which of the two does the sums depends on the processor.
        assert not whole and split and split <= {"c10d::allreduce_", "deepspeed::inference_all_reduce_"}
        assert result["split llama"].weights < load("split llama").num_parameters()
