"""`audit_tokens`, and seeds from text."""

import math

import pytest
import torch
from support.rows import normal
from support.targets import assert_same

import rowseed
from rowseed._backends.reference import stream


def test_the_drawn_tokens_have_no_margin():
    logits, settings = normal(12, 300).view(3, 4, 300), dict(temperature=0.8, top_k=20, top_p=0.9)
    tokens = torch.stack([rowseed.sample(logits[:, j], [1, 2, 3], 7 + j, **settings) for j in range(4)], 1)
    result = rowseed.audit_tokens(logits, tokens, [1, 2, 3], 7, **settings)
    assert torch.equal(result.tokens, tokens) and not result.margins.any() and result.kept.all()


def test_a_margin_is_the_difference_of_two_scores_and_kept_is_the_kept_set():
    row, ids = normal(1, 300), torch.arange(300)
    scores = row[0].double() / 0.8 + stream.noise(torch.tensor([5]), torch.tensor([9]), 0, 300) * math.log(2) / 2**24
    result = rowseed.audit_tokens(row.expand(300, -1), ids, 5, 9, temperature=0.8, top_p=0.7)
    torch.testing.assert_close(result.margins, (scores[result.tokens] - scores).clamp(min=0).float(), atol=1e-5, rtol=0)
    assert torch.equal(result.kept, rowseed.filter_logits(row, temperature=0.8, top_p=0.7)[0].isfinite())


def test_tokens_that_could_not_be_drawn():
    logits = torch.tensor([[1, -math.inf]] * 3 + [[math.nan] * 2])
    result = rowseed.audit_tokens(logits, torch.tensor([1, -100, 2, 0]), 0, 0)
    assert_same(result.margins, torch.tensor([math.inf, 0, math.nan, math.nan]))
    assert not result.kept.any() and result.tokens.tolist() == [0, 0, 0, -1]
    with pytest.raises(ValueError, match="tokens must have"):
        rowseed.audit_tokens(logits, torch.zeros(4, 2).long(), 0, 0)


def test_a_batch_audits_each_position_after_the_given_tokens_before_it():
    params = [
        rowseed.SamplingParams(seed=1, top_k=9, frequency_penalty=9),
        rowseed.SamplingParams(seed=2, typical_p=0.5),
    ]
    batch, logits, prompt = (
        rowseed.SamplingBatch(params, "cpu"),
        normal(2, 40)[:, None].expand(2, 6, 40),
        torch.eye(2).long(),
    )
    tokens = prompt[:, :0]
    for j in range(6):
        tokens = torch.cat([tokens, batch.step(logits[:, j], prompt, tokens, 2 + j)[:, None]], 1)
    result = batch.audit_tokens(logits, tokens, 2, history=rowseed.History(prompt, tokens[:, :0]))
    assert torch.equal(result.tokens, tokens) and not result.margins.any() and result.kept.all()
    with pytest.raises(ValueError, match="history"):
        batch.audit_tokens(logits, tokens, 2)


@pytest.mark.parametrize("settings", [{"top_p": 0.7}, {"typical_p": 0.5}, {"dynatemp_range": 0.5}, {"top_k": 1}])
def test_a_batch_s_margins_and_leads_are_differences_of_scores(settings):
    row, ids, slots = normal(1, 70), torch.arange(70), torch.zeros(70).long()
    batch = rowseed.SamplingBatch(
        [rowseed.SamplingParams(seed=5, temperature=0.8, logit_bias={3: 1}, **settings)], "cpu"
    )
    allowed = (ids != 31).expand(70, -1)
    result = batch.audit_tokens(row.expand(70, -1), ids, 9, slots, with_leads=True, allowed=allowed)
    noise = stream.noise(torch.tensor([5]), torch.tensor([9]), 0, 70) * math.log(2) / 2**24
    scores = ((row[0] + (ids == 3)) / result.temperatures[0] + noise).where(ids != 31, -math.inf).float()
    assert torch.equal(result.kept, batch.processed_logits(row, 9, allowed=allowed[:1])[0].isfinite())
    torch.testing.assert_close(result.margins, (scores[result.tokens] - scores).clamp(min=0), atol=1e-4, rtol=0)
    first, second = scores.where(result.kept, -math.inf).topk(2).values
    torch.testing.assert_close(result.leads, (first - second).expand(70), atol=1e-4, rtol=0)


def test_text_is_an_index_of_its_own():
    seeds = [rowseed.derive_seed(1, *indices) for indices in (["1"], [1], [""], [], ["a", "b"], ["ab"], ["é"], ["e"])]
    assert len(set(seeds)) == 8
    assert rowseed.derive_seed(1, "a", torch.arange(3))[2] == rowseed.derive_seed(rowseed.derive_seed(1, "a"), 2)
