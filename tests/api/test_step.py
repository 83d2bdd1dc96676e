"""`SamplingBatch.step`: every sampler, in any order, with any neighbours."""

import dataclasses
import math
import pickle

import pytest
import torch
from scipy import stats
from support.cases import Cases
from support.rows import normal
from support.targets import assert_same

import rowseed
from rowseed import SamplingBatch, SamplingParams, filters


def step(params, logits, prompt=(), output=(), offset=0, **keywords):
    """One request on each row."""
    histories = (torch.tensor([ids], dtype=torch.int64).expand(len(logits), -1) for ids in (prompt, output))
    return SamplingBatch([params], "cpu").step(logits, *histories, offset, torch.zeros(len(logits)).long(), **keywords)


def drawn(probabilities, draws=300, **settings):
    logits = torch.tensor(probabilities).log().expand(draws, -1)
    return step(SamplingParams(seed=1, **settings), logits, offset=torch.arange(draws))


@pytest.mark.parametrize("number", range(12))
def test_no_request_changes_another_s_token(number):
    cases = Cases(number, max_vocab=2049)
    params, logits, history = [cases.params() for _ in range(9)], cases.normal(9, cases.vocab) * 3, cases.ids(9, 30)
    prompts, outputs, offsets, before = history[:, :20], history[:, 20:], torch.arange(9), logits.clone()
    alone = [
        SamplingBatch([own], "cpu").step(logits[b, None], prompts[b, None], outputs[b, None], b).item()
        for b, own in enumerate(params)
    ]
    assert SamplingBatch(params, "cpu").step(logits, prompts, outputs, offsets).tolist() == alone

    batch, slots = (
        SamplingBatch([cases.params() for _ in range(12)], "cpu", max_logit_bias=700),
        torch.tensor(cases.random.sample(range(12), 9)),
    )
    for slot, own in zip(slots.tolist(), params, strict=True):
        batch[slot] = own
    slots[4], alone[4], out = -1, rowseed.NO_TOKEN, torch.empty(9, dtype=torch.int64)
    assert batch.step(logits, prompts, outputs, offsets, slots, out=out) is out and out.tolist() == alone
    assert torch.equal(logits, before)


def test_the_order_decides():
    row = [0.5, 0.25, 0.15, 0.1]
    assert set(drawn(row, temperature=100, min_p=0.4).tolist()) == {0, 1, 2, 3}
    assert set(drawn(row, temperature=100, min_p=0.4, samplers=["min_p", "temperature"]).tolist()) == {0, 1}
    assert set(drawn(row, top_k=2, top_p=0.6, samplers=["top_k", "top_p"]).tolist()) == {0}
    assert set(drawn(row, top_k=2, top_p=0.6, samplers=["top_p", "top_k"]).tolist()) == {0, 1}
    last = dict(temperature=0, xtc_probability=1, xtc_threshold=0.2)
    assert set(drawn(row, **last).tolist()) == {0}
    assert set(drawn(row, **last, samplers=["xtc", "temperature"]).tolist()) == {1}


def test_a_step_is_the_filters_one_after_another():
    logits, offsets = normal(64, 500), torch.arange(64)
    mask = filters.top_n_sigma(logits, 3)
    mask = rowseed.kept_mask(logits, top_k=40, allowed=mask)
    mask = filters.typical(logits, 0.8, allowed=mask)
    mask = filters.xtc(logits, 9, offsets, 0.5, 0.05, temperature=0.7, allowed=mask)
    settings = dict(top_n_sigma=3, top_k=40, typical_p=0.8, xtc_probability=0.5, xtc_threshold=0.05, temperature=0.7)
    params = SamplingParams(seed=9, samplers=["top_n_sigma", "top_k", "typical", "temperature", "xtc"], **settings)
    assert_same(step(params, logits, offset=offsets), rowseed.sample(logits, 9, offsets, temperature=0.7, allowed=mask))


def test_xtc_s_coin_is_fair_and_independent_of_the_noise():
    counts = drawn([0.6, 0.3, 0.09, 0.01], 100_000, xtc_probability=0.3, xtc_threshold=0.2).bincount()
    expected = 0.7 * torch.tensor([0.6, 0.3, 0.09, 0.01]) + 0.3 * torch.tensor([0, 0.3, 0.09, 0.01]) / 0.4
    assert stats.chisquare(counts, expected.double() / expected.double().sum() * 100_000).pvalue > 1e-3


def test_one_token_repeated_for_long_is_penalised_and_stays_live():
    history, params = [1] * 100_000, SamplingParams(temperature=0, dry_multiplier=0.8)
    assert step(params, torch.tensor([[0.0, 1e30]]), history) == 0
    assert step(params, torch.tensor([[-math.inf, 0.0]]), history) == 1


@pytest.mark.parametrize("settings", [{"top_h": 0.5}, {"logit_bias": {1: 2}}, {"presence_penalty": 1}])
def test_settings_refuses_to_leave_anything_out(settings):
    batch = SamplingBatch([SamplingParams(), SamplingParams(**settings)], "cpu")
    with pytest.raises(ValueError, match=r"slot 1 has .*use SamplingBatch.sample"):
        _ = batch.settings
    batch[1] = SamplingParams(top_k=5, repetition_penalty=2, penalty_last_n=0)  # a window of no tokens is off
    assert batch.settings["top_k"].tolist() == [0, 5]


def test_a_step_compiles_whole():
    cases = Cases(3, max_vocab=100)
    batch, history = SamplingBatch([cases.params() for _ in range(4)], "cpu"), cases.ids(4, 9).contiguous()
    arguments = cases.normal(4, cases.vocab), history, history, torch.arange(4)
    assert_same(torch.compile(batch.step, fullgraph=True, backend="aot_eager")(*arguments), batch.step(*arguments))


@pytest.mark.parametrize("number", range(20))
def test_every_sampler_is_stored(number):
    params = Cases(number).params()
    assert SamplingParams.from_json(params.to_json()) == pickle.loads(pickle.dumps(params)) == params
    assert hash(dataclasses.replace(params)) == hash(params)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"typical_p": -1}, "typical_p"),
        ({"top_h": 1.5}, "top_h"),
        ({"xtc_probability": math.nan}, "xtc_probability"),
        ({"dry_base": 0.5}, "dry_base"),
        ({"dry_breakers": ["\n"]}, "a token id in dry_breakers must be an integer"),
        ({"no_repeat_ngram_size": 10**6}, "no_repeat_ngram_size"),
        ({"penalty_last_n": -2}, "penalty_last_n"),
        ({"samplers": "top_k"}, "list of names"),
        ({"samplers": ["top_k", "top_k"]}, "top_k twice"),
        ({"samplers": ["topk"]}, "topk"),
        ({"samplers": ["mirostat"]}, "mirostat, which carries state"),
        ({"samplers": ["adaptive_p"]}, "adaptive_p, which carries state"),
        ({"samplers": ["top_k"], "temperature": 0.5}, "does not name 'temperature'"),
        ({"samplers": ["top_k"], "filter_order": "joint"}, "leave filter_order out"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SamplingParams(**settings)
