"""Each kind of request, on one SGLang engine."""

import math

import pytest
import sglang_engine
import torch
from engines import workload
from engines.contract import Contract, assert_kept_sets, assert_scores
from engines.workload import END, all_requests, expected
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor
from sglang_engine import params

import rowseed


@pytest.fixture(scope="module")
def engine():
    with sglang_engine.started(enable_custom_logit_processor=True) as engine:
        yield engine


class TestContract(Contract):
    pass


def test_logprobs_are_scaled_and_unfiltered(engine):
    requests = all_requests()[5:]
    for request, (tokens, reported) in zip(requests, engine.scores(requests), strict=True):
        assert_scores(request, tokens, reported, processed=True)


def test_a_request_that_only_scores_gets_the_same_alone_as_beside_another(engine):
    scored, other = all_requests()[8].changed(temperature=0.5), all_requests()[0]
    wanted = workload.processed(scored, [], workload.logits_before(scored, [0]), filtered=False).log_softmax(1)
    for requests in [scored], [scored, other]:
        settings = [params(request, length) for length, request in enumerate(requests)]
        result = engine.generate(requests, settings, return_logprob=True, token_ids_logprob=[11, 318])[0]
        [scores] = result["meta_info"]["output_token_ids_logprobs"]
        assert [score for score, _, _ in scores] == pytest.approx(wanted[0, [11, 318]].tolist(), abs=1e-3)


def test_the_other_samplers_log_probabilities_are_the_step_s(engine):
    requests = workload.with_other_samplers()
    results = engine.generate(requests, [params(request, 1) for request in requests], return_logprob=True)
    for request, result in zip(requests, results, strict=True):
        history = rowseed.History(torch.tensor([request.prompt]), torch.tensor([[-1]]))
        wanted = rowseed.SamplingBatch([request.params], "cpu").sample_with_logprobs(
            workload.logits_before(request, [0]), len(request.prompt), history=history, mode="scaled"
        )
        [(score, token, _)] = result["meta_info"]["output_token_logprobs"]
        assert (token, score) == (wanted.tokens.item(), pytest.approx(wanted.logprobs.item(), abs=1e-2))
    with pytest.raises(ValueError, match="token_ids_logprob cannot go with dynatemp_range"):
        list(engine.scores(requests[2:]))


def test_a_long_bias_and_min_new_tokens(engine):
    request = all_requests()[9].changed(logit_bias={END: 100, **dict.fromkeys(range(2000), -5)})
    held_back = request.changed(logit_bias={END: -math.inf, **dict.fromkeys(range(2000), -5)})
    assert engine.run([request], 8, min_new_tokens=3) == [[*expected([held_back], 3)[0], END]]


def test_the_sampling_mask_is_the_kept_set(engine):
    request = all_requests()[5]
    # As the HTTP server sends it: Engine.generate has no such keyword.
    asked = GenerateReqInput(
        input_ids=list(request.prompt), sampling_params=params(request, 4), return_sampling_mask=True
    )
    result = engine.engine.loop.run_until_complete(anext(engine.engine.tokenizer_manager.generate_request(asked, None)))
    assert_kept_sets(request, result["output_ids"], result["meta_info"]["output_token_sampling_mask"])


@pytest.mark.parametrize("options", [{}, {"regex": "[0-9]+"}])
def test_a_request_with_no_token_ends_and_the_others_go_on(engine, options):
    class Spoiler(CustomLogitProcessor):
        def __call__(self, logits, custom_params):
            return logits.fill_(float("nan"))

    requests = all_requests()[:3]
    before, ended, after = engine.generate(
        requests,
        [params(requests[0], 4), params(requests[1], 4, **options), params(requests[2], 4)],
        custom_logit_processor=[None, Spoiler.to_str(), None],
        return_logprob=True,
    )
    assert ended["output_ids"] == [END]
    assert ended["meta_info"]["finish_reason"]["type"] == "stop"
    assert -math.inf < ended["meta_info"]["output_token_logprobs"][0][0] < -1e38
    assert [before["output_ids"], after["output_ids"]] == expected(requests[::2], 4)


def test_settings_are_copied_when_a_request_arrives(engine):
    request = all_requests()[8]
    given = params(request)
    chunks = engine.engine.generate(input_ids=list(request.prompt), sampling_params=given, stream=True)
    next(chunks)
    given["sampling_seed"], given["temperature"], given["logit_bias"]["11"] = 1, 2.0, 100
    assert [list(chunks)[-1]["output_ids"]] == expected([request])
