"""The main job on the GPU backends: a real model decodes a batch of mixed requests, and gets the tokens of `cpu`."""

import functools

import pytest
import torch
from engines.workload import language_model, left_padded, request
from support.targets import Target, assert_same

import rowseed
from rowseed import History
from rowseed.bench import steps

ROUNDS, DRAFTS = 4, 2
PROMPTS = "Once upon a time, there lived", "one two three one two three one two"


@functools.cache
def requests():
    kinds = [steps.REQUESTS[name] for name in (steps.PLAIN, steps.PENALISED, steps.DRY_AND_XTC)]
    return [request(text, seed=3 * n + m, **own) for n, text in enumerate(PROMPTS) for m, own in enumerate(kinds)]


@functools.cache
@torch.no_grad()
def decode_by_steps():
    """The tokens, and the logits before each. The model stays on the CPU, so equal tokens lead to equal logits."""
    prompts, mask = left_padded(requests(), -1)
    batch, output, rows = rowseed.SamplingBatch([each.params for each in requests()], "cpu"), prompts[:, :0], []
    for _ in range(ROUNDS * (DRAFTS + 2)):
        ids, positions = torch.cat([prompts.clamp(min=0), output], 1), (mask.cumsum(1) - 1).clamp(min=0)
        rows.append(language_model()(ids, attention_mask=mask, position_ids=positions, logits_to_keep=1).logits[:, 0])
        tokens = batch.step(rows[-1], prompts, output, mask.sum(1))[:, None]
        mask, output = torch.cat([mask, torch.ones_like(tokens)], 1), torch.cat([output, tokens], 1)
    return output, torch.stack(rows, 1)


def decode(target):
    """Each round draws a token with its log-probabilities, and verifies drafts. Odd rows' last draft is wrong."""
    (known, logits), params = decode_by_steps(), [each.params for each in requests()]
    prompts, mask = left_padded(requests(), -1)
    output, results = known[:, :0], []
    for start in range(0, known.shape[1], DRAFTS + 2):
        arguments = "sample_with_logprobs", params, logits[:, start], mask.sum(1) + start
        drawn = target.batched(*arguments, history=(History, prompts, output), top_n=5)
        output = torch.cat([output, drawn.tokens[:, None]], 1)
        drafts = known[:, start + 1 :][:, :DRAFTS].clone()
        drafts[1::2, -1] += 1
        arguments = "verify_draft", params, logits[:, start + 1 :][:, : DRAFTS + 1], drafts, mask.sum(1) + start + 1
        verified = target.batched(*arguments, history=(History, prompts, output))
        assert verified.accepted.tolist() == [DRAFTS, DRAFTS - 1] * 3
        output = torch.cat([output, verified.tokens[:, :-1]], 1)
        last = target.step(params, logits[:, output.shape[1]], prompts, output, mask.sum(1) + output.shape[1])
        assert torch.equal(last[::2], verified.tokens[::2, -1])
        output = torch.cat([output, last[:, None]], 1)
        results.append(drawn)
    assert torch.equal(output, known)
    return results


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_distilgpt2_decodes_the_tokens_of_cpu(backend):
    expected = decode(Target.or_skip("cpu"))
    assert_same(decode(Target.or_skip(backend)), expected)
    assert len(decode_by_steps()[0].unique()) > 30
