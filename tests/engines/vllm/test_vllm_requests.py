"""Each kind of request, on one vLLM engine."""

import pytest
import torch
import vllm_engine
from engines import workload
from engines.contract import Contract
from engines.workload import END, all_requests, expected
from vllm.config import ReasoningConfig
from vllm.exceptions import VLLMValidationError
from vllm_engine import params

THINKING = ReasoningConfig(reasoning_start_str=" Think", reasoning_end_str=" Answer")


@pytest.fixture(scope="module")
def engine():
    with vllm_engine.started(enable_prompt_embeds=True, reasoning_config=THINKING) as engine:
        yield engine


class TestContract(Contract):
    pass


def test_raw_logprobs_come_before_penalties(engine):
    vllm_engine.assert_logprobs_mode(engine)


@pytest.mark.parametrize("options", [{}, {"ignore_eos": True}])
def test_a_request_with_no_token_gets_the_end_token_and_the_others_go_on(engine, options):
    requests = all_requests()[:3]
    broken = vllm_engine.with_no_token(requests[1], 4, **options)
    before, ended, after = engine.generate(requests, [params(requests[0], 4), broken, params(requests[2], 4)])
    assert (list(ended.token_ids), ended.finish_reason) == (([END] * 4, "length") if options else ([END], "stop"))
    assert [list(before.token_ids), list(after.token_ids)] == expected(requests[::2], 4)


def test_a_grammar_that_leaves_no_token_fails_only_its_request(engine):
    requests = all_requests()[:2]
    broken = params(requests[0], 4, allowed_token_ids=workload.tokenizer().encode(" cat"), **engine.regex("[0-9]+"))
    ended, other = engine.generate(requests, [broken, params(requests[1], 4)])
    assert ended.finish_reason in ("stop", "error") and list(ended.token_ids) in ([], [END])
    assert [list(other.token_ids)] == expected(requests[1:], 4)


def test_seeds_have_64_bits(engine):
    requests = [all_requests()[0].changed(seed=seed) for seed in (2**63, 2**64 - 1)]
    too_large = params(requests[0])
    too_large.seed = 2**64
    with pytest.raises(VLLMValidationError, match=f"seed must be .*, got {2**64}"):
        engine.generate(requests[:1], [too_large])
    assert engine.run(requests, 4) == expected(requests, 4)


def test_a_thinking_budget_forces_its_marker_past_a_ban(engine):
    [marker] = workload.tokenizer().encode(THINKING.reasoning_end_str)
    request = workload.request("Now Think", seed=1, logit_bias={marker: -float("inf")})
    [tokens] = engine.run([request], 3, thinking_token_budget=2)
    assert tokens == [*expected([request], 2)[0], marker]


def test_a_repetition_penalty_on_embeddings_is_refused(engine):
    with pytest.raises(VLLMValidationError, match="needs the prompt's ids"):
        engine.llm.generate({"prompt_embeds": torch.zeros(3, 768)}, params(all_requests()[8]))


def test_a_request_that_has_ended_leaves_no_work_in_its_slot(engine):
    engine.run(all_requests()[7:], 1)
    slots = engine.llm.llm_engine.model_executor.driver_worker.worker.model_runner.sampler.slots
    assert slots.reads_history()
    engine.run(all_requests()[:1], 1)
    assert not slots.needs


def test_settings_are_copied_when_a_request_arrives(engine):
    request, core = all_requests()[8], engine.llm.llm_engine
    given = params(request, 4)
    core.add_request("changed", vllm_engine.prompt(request), given)
    given.seed, given.temperature, given.logit_bias[11] = 1, 5.0, 100
    results = []
    while core.has_unfinished_requests():
        results += core.step()
    assert [list(results[-1].outputs[0].token_ids)] == expected([request], 4)
