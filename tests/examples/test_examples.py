"""examples/demo.py, speculative.py and policy_gradient.py, on real models."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch


def load(name):
    spec = importlib.util.spec_from_file_location(f"{name}_example", Path(__file__).parents[2] / f"examples/{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


demo, speculative, policy_gradient = map(load, ("demo", "speculative", "policy_gradient"))


def test_the_demo_gets_the_same_tokens_shuffled_alone_and_in_another_process(capsys, monkeypatch):
    monkeypatch.setattr(demo, "REQUESTS", [demo.REQUESTS[row] for row in (0, 1, 4)])
    assert demo.main() == 0
    printed = capsys.readouterr().out
    for how in ("shuffled", "alone", "handed only JSON"):
        assert re.search(f"{how}: +3 of 3 requests have the same 20 tokens", printed)
    first, second = re.findall('The old lighthouse keeper(?!", )(.+)', printed)
    assert first != second  # they differ only in their seeds


def test_the_demo_fails_on_tokens_that_depend_on_the_row(capsys, monkeypatch):
    def by_row(self, requests):
        return [[row] for row in range(len(requests))]

    monkeypatch.setattr(demo.Decoder, "decode", by_row)
    monkeypatch.setattr(demo, "in_another_process", lambda requests: by_row(None, requests))
    assert demo.main() == 1
    assert re.search("alone: +1 of 6", capsys.readouterr().out)


@pytest.mark.whole
def test_speculation_gives_the_text_of_plain_decoding_with_any_drafter(capsys):
    assert speculative.main(count=10) == 0
    printed = capsys.readouterr().out
    runs = re.findall(r"Drafts of (\d) from (.*): (\d+) passes, the same text", printed)
    assert [(int(length), name) for length, name, _ in runs] == [
        *((length, "distilbert/distilgpt2") for length in range(1, 9)),
        (4, "random guesses"),
    ]
    *drafted, guessed = (int(passes) for _, _, passes in runs)
    assert max(drafted) < guessed == 10

    shared, best, unrelated = (float(share) / 100 for share in re.findall(r"([\d.]+)% ", printed))
    # Shared Gumbel noise agrees at least (1 - d) / (1 + d) of the time, where d = 1 - best. 0.03 is three sigmas.
    assert best / (2 - best) - 0.03 < shared < best + 0.03
    assert unrelated < shared - 0.2


@pytest.fixture(scope="module")
def training():
    trainer = policy_gradient.Trainer(rows=5, length=4)
    return trainer, [trainer.step(number) for number in (1, 2)]


def test_importance_ratios_start_at_one_and_stay_finite(training):
    for step in training[1]:
        torch.testing.assert_close(step.before, torch.ones_like(step.before), atol=1e-3, rtol=0)
        assert step.after.log().isfinite().all() and "entropy" in policy_gradient.describe(step)


def test_an_update_favours_the_rewarded_rows(training):
    gain = 0
    for step in training[1]:
        advantages = (step.rewards - step.rewards.mean())[:, None].expand_as(step.drawn.tokens)
        gain += ((step.after - step.before) * advantages[step.drawn.tokens >= 0]).sum()
    assert gain > 0
