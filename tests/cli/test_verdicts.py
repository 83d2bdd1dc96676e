"""The audit's verdict and cause, on made-up logits that the server sees with bfloat16's errors."""

import dataclasses
import math

import pytest
import torch
from scipy import stats

from rowseed import SamplingBatch, SamplingParams, derive_seed
from rowseed._runs.audit import audit
from rowseed._runs.evidence import binomial_evidence
from rowseed._runs.samples import Sample

STATED, PROMPT, LENGTH = SamplingParams(seed=0, temperature=0.8, top_k=20, top_p=0.9), [1] * 9, 125


def logits_of(sample):
    return [1.5 * torch.randn(LENGTH, 300, generator=torch.Generator().manual_seed(sample.id))]


def served(id, error=0.02, shift=0, stated=STATED, **changes):
    sample = Sample(id=id, tokens=[], prompt_tokens=PROMPT, params=dataclasses.replace(stated, seed=derive_seed(1, id)))
    [logits] = logits_of(sample)
    logits = logits + error * torch.randn(logits.shape, generator=torch.Generator().manual_seed(1000 + id))
    batch, none = SamplingBatch([dataclasses.replace(sample.params, **changes)], "cpu"), torch.zeros(LENGTH, 0).long()
    steps = torch.arange(LENGTH)
    sample.tokens = batch.step(logits, none, none, len(PROMPT) + shift + steps, steps * 0).tolist()
    return sample


@pytest.mark.parametrize(
    ("server", "cause", "detail"),
    [
        ({}, None, ""),
        ({"stated": SamplingParams(typical_p=0.8)}, None, ""),
        ({"stated": SamplingParams(temperature=0)}, None, ""),
        ({"temperature": 0.9}, "temperature", "about 0.9"),
        ({"temperature": 0}, "temperature", "greedy"),
        ({"filter_order": "joint"}, "filter_order", "joint"),
        ({"top_k": 0}, "filters", "top_k left out"),
        ({"min_p": 0.1, "stated": SamplingParams()}, "filters", "min_p 0.1"),
        ({"logit_bias": (), "stated": SamplingParams(logit_bias={3: 4})}, "penalties", "logit_bias left out"),
        ({"shift": -1}, "offset", "by -1"),
        ({"shift": -len(PROMPT)}, "offset", "leave out the prompt"),
        ({"seed": 5}, "seed", "another seed"),
        ({"error": 0.5}, "weights", ""),
        ({"error": 0.5, "stated": SamplingParams(temperature=0)}, "weights", ""),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_the_cause_is_named(server, cause, detail):
    report = audit([served(id, **server) for id in range(8)], logits_of)
    assert report.finding.cause == cause and detail in report.finding.detail and report.suspects == []
    assert len(report.margins) > 0 and report.worst[0].margin == report.margins.max()


def test_padding_that_is_counted_is_a_shift_for_each_sample():
    finding = audit([served(id, shift=7 * id) for id in range(1, 4)], logits_of).finding
    assert (finding.cause, finding.detail) == ("offset", "offsets shifted by 7, 14, 21")


def test_one_bad_sample_is_not_lost_among_many():
    samples = [served(id, shift=int(id == 37)) for id in range(40)]
    report = audit(samples, logits_of)
    assert (report.finding.cause, report.suspects) == ("offset", [samples[37].key])


def test_one_token_that_could_not_be_drawn_fails_the_run():
    samples = [served(id, stated=SamplingParams(logit_bias={3: -math.inf})) for id in range(4)]
    samples[2].tokens[50] = 3
    report = audit(samples, logits_of)
    assert report.suspects == [samples[2].key] and report.worst[0][::2] == (math.inf, 50) and report.mean_margin < 1


@pytest.mark.whole
def test_tolerance_admits_a_noisy_model_and_still_finds_a_temperature():
    honest, hot = ([served(id, error=0.08, **server) for id in range(16)] for server in ({}, {"temperature": 1}))
    assert [audit(honest, logits_of, tolerance).finding.cause for tolerance in (1, 5)] == ["weights", None]
    assert audit(hot, logits_of, 5).finding.cause == "temperature"


def test_large_logits_may_round_worse():
    samples = [served(id, error=0.06) for id in range(24)]
    assert audit(samples, logits_of).finding.cause == "weights"
    assert audit(samples, lambda sample: [logits_of(sample)[0] - 100]).finding.cause is None


@pytest.mark.parametrize(("hits", "tries", "chance"), [(10, 10, 0.5), (60, 1000, 0.04), (41_000, 10**6, 0.04)])
def test_evidence_is_the_binomial_tail(hits, tries, chance):
    assert binomial_evidence(hits, tries, chance) == pytest.approx(-math.log10(stats.binom.sf(hits - 1, tries, chance)))
