"""Every eager call gives its usual result when all of torch's random number API raises."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from engines.no_rng import RngUsed, no_rng
from support.cases import Cases
from support.ranks import LOOPBACK
from support.targets import REFERENCE, assert_same

import rowseed
from rowseed import SamplingBatch, SamplingParams
from rowseed.distributed import VocabShard, logprobs_sharded, sample_sharded

LOGITS = Cases(0).normal(2, 70)
TOKENS = LOGITS.topk(2).indices
FILTERS = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01}


@pytest.mark.parametrize(
    "use",
    [
        "torch.Generator()",
        "torch.manual_seed(0)",
        "torch.get_rng_state()",
        "torch.set_rng_state(None)",
        "torch.rand(1)",
        "torch.randint(2, (1,))",
        "torch.ones(2).multinomial(1)",
        "torch.ones(2).exponential_()",
        "torch.nn.functional.dropout(torch.ones(2))",
    ],
)
def test_the_guard_stops(use):
    with no_rng(), pytest.raises(RngUsed):
        eval(use)


def gradient(logprobs):
    leaf = LOGITS.clone().requires_grad_()
    values = logprobs(leaf)
    return values.detach(), torch.autograd.grad(values[:, 0].sum(), leaf)


def kernel_calls(target):
    return {
        "sample": target.sample(LOGITS, [1, 2], 3, **FILTERS),
        "sample_with_logprobs": target.sample_with_logprobs(LOGITS, 1, 3, top_n=2),
        "logprobs": gradient(lambda leaf: target.logprobs(leaf, TOKENS)),
        "logprobs_with_entropy": target.logprobs_with_entropy(LOGITS, TOKENS),
        "linear_logprobs": target.linear_logprobs(LOGITS[:, :1], LOGITS[:1].T, TOKENS),
        "audit_tokens": target.audit_tokens(LOGITS, TOKENS[:, 1], 1, 3, **FILTERS),
        "kept_tokens": target.kept_tokens(LOGITS, 20, **FILTERS),
        "filters": target.xtc(LOGITS, 1, 3, 0.5, 0.01),
        "count_kept": target.count_kept(LOGITS, **FILTERS),
        "kept_mask": target.kept_mask(LOGITS, **FILTERS),
        "filter_logits": target.filter_logits(LOGITS, **FILTERS),
        "verify_draft": target.verify_draft(LOGITS[None], TOKENS[:1, :1], 1, 3),
        "apply_penalties": target.apply_penalties(LOGITS, TOKENS, TOKENS, repetition=1.2, presence=0.5),
    }


def test_the_kernels(target):
    expected = kernel_calls(REFERENCE)
    with no_rng():
        assert_same(kernel_calls(target), expected)
    others = {"derive_seed", "SamplingParams", "SamplingBatch", "History", "NO_TOKEN", "warm_up"}
    assert {name for name in rowseed.__all__ if not name.endswith("Result")} <= {*expected, *others}


def test_seeds_and_params():
    with no_rng():
        assert rowseed.warm_up("cpu") == "cpu"
        unseeded = SamplingParams(presence_penalty=0.5, **FILTERS)
        assert unseeded.seed != SamplingParams().seed
        batch = SamplingBatch(SamplingParams.from_json(unseeded.to_json()).split(2), "cpu")
        batch[1] = pickle.loads(pickle.dumps(batch[1]))
        tokens = batch.sample(LOGITS, 3, history=rowseed.History(TOKENS, TOKENS))
        seeds = rowseed.derive_seed(unseeded.seed, torch.arange(2))
    penalised = rowseed.apply_penalties(LOGITS, TOKENS, TOKENS, presence=0.5)
    assert_same(tokens, rowseed.sample(penalised, seeds, 3, **FILTERS))


@pytest.mark.parametrize("settings", [{}, FILTERS, {"top_p": 0.9}], ids=["race", "candidates", "histograms"])
def test_shards(settings, monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    with no_rng():
        shard = VocabShard(0, 70, 70)
        tokens = sample_sharded(LOGITS, shard, 1, 3, **settings)
        scored = gradient(lambda leaf: logprobs_sharded(leaf, shard, TOKENS, mode="filtered", **settings))
    assert_same(tokens, rowseed.sample(LOGITS, 1, 3, **settings))
    assert_same(scored, gradient(lambda leaf: rowseed.logprobs(leaf, TOKENS, mode="filtered", **settings)))


def test_generate():
    from transformers import GPT2Config, GPT2LMHeadModel

    from rowseed.integrations.transformers import generate

    config = GPT2Config(vocab_size=70, n_embd=8, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=None)
    model, params = GPT2LMHeadModel(config).eval(), SamplingParams(seed=1, **FILTERS).split(2)
    expected = generate(model, TOKENS, params, max_new_tokens=4, num_return_sequences=2)
    with no_rng():
        assert_same(generate(model, TOKENS, params, max_new_tokens=4, num_return_sequences=2), expected)
        with pytest.raises(RngUsed):
            model.generate(TOKENS, max_new_tokens=4, do_sample=True)


def test_the_import_and_the_first_call():
    script = """
import torch
from engines.no_rng import no_rng
with no_rng():
    import rowseed.distributed
    print(rowseed.sample(torch.zeros(1, 1000), 1, 3).item())
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], timeout=120)
    assert int(output) == rowseed.sample(torch.zeros(1, 1000), 1, 3).item()
