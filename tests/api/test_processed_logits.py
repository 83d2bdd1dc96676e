"""`SamplingBatch.processed_logits`: the logits that a step draws from."""

import math

import pytest
import torch
from support.cases import Cases
from support.targets import assert_same

from rowseed import History, SamplingBatch, SamplingParams


@pytest.mark.parametrize("number", range(6))
def test_they_are_the_distribution_of_the_draw(number):
    cases = Cases(number, max_vocab=200)
    params = [own for own in (cases.params() for _ in range(16)) if own.temperature > 0.01 and not own.dynatemp_range]
    batch, ids = SamplingBatch(params, "cpu"), cases.ids(len(params), 12)
    logits, history = cases.normal(len(params), cases.vocab).bfloat16(), History(ids[:, :8], ids[:, 8:])
    processed = batch.processed_logits(logits, 5, history=history)
    assert_same(processed, batch.processed_logits(logits, 5, history=history, backend="torch"))
    drawn = batch.sample_with_logprobs(logits, 5, history=history, mode="filtered", top_n=cases.vocab)
    assert torch.equal(processed.isfinite().sum(1), (drawn.top_tokens >= 0).sum(1))
    probabilities = processed.softmax(1).gather(1, drawn.top_tokens.clamp(min=0))
    torch.testing.assert_close(probabilities[drawn.top_tokens >= 0], drawn.top_logprobs.exp()[drawn.top_tokens >= 0])


def test_greedy_rows_are_only_edited_and_padding_is_dead():
    greedy = SamplingParams(temperature=0, top_k=1, typical_p=0.1, logit_bias={0: 0.5})
    batch = SamplingBatch([greedy, SamplingParams(temperature=math.inf, top_k=2)], "cpu")
    arguments = torch.tensor([[1.0, 2, 3, 4]] * 3), 0, torch.tensor([0, 1, -1])
    allowed = torch.tensor([[True, True, True, False]] * 3)
    expected = torch.tensor([[1.5, 2, 3, -math.inf], [-math.inf, 0, 0, -math.inf], [-math.inf] * 4])
    for call in batch.processed_logits, torch.compile(batch.processed_logits, fullgraph=True, backend="eager"):
        torch.testing.assert_close(call(*arguments, allowed=allowed), expected)
