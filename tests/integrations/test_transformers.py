"""rowseed's `generate` on distilgpt2."""

import copy

import pytest
import torch
from engines import workload
from engines.workload import LENGTH, all_requests, expected, on_transformers

from rowseed.integrations.transformers import generate


def test_a_left_padded_batch_gives_the_tokens_of_each_request_alone():
    requests = all_requests()
    assert all(len(tokens) == LENGTH for tokens in expected(requests))
    assert on_transformers(requests) == expected(requests)


def test_a_request_resubmitted_with_its_output_ends_as_if_it_had_never_stopped():
    requests = workload.movable_requests()
    resumed = [request.after(tokens[:20]) for request, tokens in zip(requests, expected(requests), strict=True)]
    assert on_transformers(resumed, LENGTH - 20) == [tokens[20:] for tokens in expected(requests)]


@pytest.mark.whole
def test_where_two_runs_differ_their_logits_differed_first():
    """In bfloat16 the model's logits are not those of float32, and that is the only way for a token to change."""
    requests = all_requests()
    ids, mask = workload.left_padded(requests)
    model = copy.deepcopy(workload.language_model()).bfloat16()
    params = [request.params for request in requests]
    run = generate(
        model, ids, params, attention_mask=mask, max_new_tokens=8, return_dict_in_generate=True, output_logits=True
    )
    outputs, parted = run.sequences[:, ids.shape[1] :].tolist(), 0
    for request, tokens, logits in zip(requests, outputs, torch.stack(run.logits, 1), strict=True):
        assert tokens == [workload.draw(request, tokens[:step], logits[step, None]) for step in range(8)]
        [wanted] = expected([request])
        step = next((step for step in range(8) if tokens[step] != wanted[step]), None)
        if step is not None:
            parted += 1
            other_logits = workload.logits_before(request, wanted[: step + 1])[-1:]
            assert not torch.equal(other_logits, logits[step, None])
            assert workload.draw(request, tokens[:step], other_logits) == wanted[step]
    assert parted
