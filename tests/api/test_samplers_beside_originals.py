"""On a real model's logits, each sampler keeps what transformers' or llama.cpp's does.

The originals work in floats, so a kept set may differ in tokens at its edge. Most rows must be equal outright.
"""

import functools

import pytest
import torch
import transformers
from engines.workload import language_model

import rowseed
from rowseed import SamplingBatch, SamplingParams
from rowseed.bench.peers import llama_cpp
from rowseed.bench.workloads import REAL_MODEL, Unavailable

TEXT = 'He said: "the tide comes in, the tide goes out, the tide comes in, the tide goes out." Nobody knew why the tide'
EDGE = 5e-3  # nats


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


@functools.cache
@torch.no_grad()
def real_rows():
    """The logits after each token of the text, and the history up to it."""
    ids = torch.tensor(tokenizer().encode(TEXT))
    return language_model()(ids[None]).logits[0], torch.ones(len(ids), len(ids)).long().tril() * (ids + 1) - 1


@pytest.fixture(scope="module")
def llama():
    try:
        return llama_cpp.Llama()
    except Unavailable as reason:
        pytest.skip(str(reason))


def own(params):
    """What rowseed draws from: logits over the temperature, and -inf outside the kept set."""
    logits, history = real_rows()
    batch = SamplingBatch([params] * len(logits), "cpu")
    return batch.processed_logits(logits, 0, history=rowseed.History(history, history[:, :0]))


def assert_like(original, params):
    got, expected = own(params), original(params)
    kept, wanted = got.isfinite(), expected.isfinite()
    for logits, mine, theirs in zip(real_rows()[0], kept, wanted, strict=True):
        edges = torch.stack(logits[theirs].aminmax())
        assert ((logits[mine != theirs, None] - edges).abs().amin(1) < EDGE).all()
    assert (kept == wanted).all(1).float().mean() >= 0.7
    both = [rows.where(kept & wanted, -torch.inf).log_softmax(1) for rows in (got, expected)]
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-3)
    plain = SamplingParams(seed=params.seed, temperature=params.temperature)
    assert not torch.allclose(got, own(plain)), "the case has no effect"


def by_transformers(params):
    """With the processors that `model.generate` would make, so the order is its own too."""
    given = {name: value for name, value in params._stored().items() if hasattr(transformers.GenerationConfig(), name)}
    config = transformers.GenerationConfig(do_sample=True, **{**given, "min_p": params.min_p or None})
    model = language_model()
    config = model._prepare_generation_config(config)[0]
    model._prepare_special_tokens(config, device="cpu")
    processors = model._get_logits_processor(config, 1, logits_processor=transformers.LogitsProcessorList())
    return torch.cat(
        [processors(ids[ids >= 0][None], row[None].clone()) for row, ids in zip(*real_rows(), strict=True)]
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.2},
        {"typical_p": 0.7, "temperature": 0.7},
        {"epsilon_cutoff": 3e-4, "temperature": 1.5},
        {"epsilon_cutoff": 0.5},
        {"eta_cutoff": 2e-3},
        {"top_h": 0.4},
        {"top_h": 0.8, "temperature": 1.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 3},
        {"repetition_penalty": 1.2, "temperature": 1.3, "top_h": 0.9, "top_k": 60, "top_p": 0.95, "min_p": 0.01}
        | {"typical_p": 0.9, "epsilon_cutoff": 0.01, "eta_cutoff": 0.05, "no_repeat_ngram_size": 4},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_beside_transformers(settings):
    assert_like(by_transformers, SamplingParams(seed=0, **settings))


OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}


@pytest.mark.parametrize(
    "body",
    [
        {},
        OFF | {"typical_p": 0.5},
        OFF | {"top_n_sigma": 1.5},
        OFF | {"top_k": 100, "top_n_sigma": 2, "samplers": ["top_k", "top_n_sigma"]},
        OFF | {"xtc_probability": 1, "xtc_threshold": 0.05},
        {"dynatemp_range": 0.5},
        {"dynatemp_range": 1, "dynatemp_exponent": 2.5},
        OFF | {"dry_multiplier": 0.8, "dry_sequence_breakers": []},
        OFF | {"dry_multiplier": 0.8, "dry_base": 3, "dry_allowed_length": 1, "dry_sequence_breakers": [","]},
        OFF | {"dry_multiplier": 2, "dry_penalty_last_n": 16},
        OFF | {"repeat_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2, "repeat_last_n": 12},
        {"dry_multiplier": 0.8, "xtc_probability": 1, "top_n_sigma": 4, "typical_p": 0.9, "repeat_penalty": 1.1},
        {"samplers": "temperature;min_p;dry;top_p;penalties", "temperature": 1.7, "dry_multiplier": 1}
        | {"frequency_penalty": 0.5, "min_p": 0.002},
    ],
    ids=lambda body: ",".join(name for name in body if OFF.get(name) != body[name]),
)
def test_beside_llama_cpp(llama, body):
    def original(params):
        rows = zip(*real_rows(), strict=True)
        return torch.stack([llama.filtered(row, params, ids[ids >= 0].tolist()) for row, ids in rows])

    params = SamplingParams.from_llama_cpp(body, tokenizer=tokenizer(), seed=0)
    assert_like(original, params)
