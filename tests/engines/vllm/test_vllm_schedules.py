"""However vLLM schedules and splits the work, the tokens are those of each request alone.

A start is slow, so these engines also share out vLLM's other log-probability modes.
"""

import pytest
from engines import workload
from engines.contract import assert_follows_pattern, unseeded
from engines.workload import all_requests, expected, with_other_samplers
from vllm_engine import CONFIRMED, NGRAM_DRAFTS, allow_async_scheduling, assert_logprobs_mode, logged, reported, started


def assert_same_tokens(engine):
    assert engine.run(all_requests()) == expected(all_requests())


def test_chunked_prefill_and_processed_logits():
    assert max(len(request.prompt) for request in all_requests()) > 12
    small_steps = {"enable_chunked_prefill": True, "max_num_batched_tokens": 12, "max_num_seqs": 10}
    with started(**small_steps, logprobs_mode="processed_logits") as engine:
        assert_same_tokens(engine)
        assert_logprobs_mode(engine)


def test_preemption_and_raw_logits():
    small_cache = {"block_size": 32, "num_gpu_blocks_override": 11, "max_model_len": 64, "enable_prefix_caching": False}
    with started(**small_cache, logprobs_mode="raw_logits") as engine:
        assert_same_tokens(engine)
        assert engine.count("num_preemptions") > 0
        assert_logprobs_mode(engine)


def test_ngram_drafts_and_processed_logprobs():
    with started(speculative_config=NGRAM_DRAFTS, logprobs_mode="processed_logprobs") as engine:
        assert_logprobs_mode(engine)
        assert 0 < engine.count("spec_decode_num_accepted_tokens") < engine.count("spec_decode_num_draft_tokens")
        assert_same_tokens(engine)
        assert_follows_pattern(engine)


def test_drafts_with_the_other_samplers_and_penalties():
    """A history has the drafts before it, so the penalties on a drafted repeat decide whether the next is accepted."""
    requests = [*with_other_samplers(), all_requests()[6].changed(frequency_penalty=0.7)]
    with started(speculative_config=NGRAM_DRAFTS) as engine:
        assert engine.run(requests, 16) == expected(requests, 16)
        assert 0 < engine.count("spec_decode_num_accepted_tokens") < engine.count("spec_decode_num_draft_tokens")


@pytest.mark.parametrize("drafter", [None, workload.MODEL])
def test_a_gpu_s_defaults(monkeypatch, drafter):
    """Async scheduling, and the run that warms the sampler up. The drafter is greedy, so it is often wrong."""
    allow_async_scheduling(monkeypatch)
    drafts = drafter and {"method": "draft_model", "model": drafter, "num_speculative_tokens": 2}
    with started(speculative_config=drafts) as engine:
        assert engine.llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        worker = engine.llm.llm_engine.model_executor.driver_worker.worker
        from vllm.v1.worker.gpu.warmup import warmup_kernels  # a platform's worker must import the runner first

        warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
        assert_same_tokens(engine)
        if drafter:
            assert 0 < engine.count("spec_decode_num_accepted_tokens") < engine.count("spec_decode_num_draft_tokens")


@pytest.mark.parametrize("kind", ["pipeline", "tensor"])
def test_parallel_2(kind):
    with logged() as messages, started(**{f"{kind}_parallel_size": 2}) as engine:
        assert len(engine.llm.collective_rpc("check_health")) == 2
        assert_same_tokens(engine)
        [sample] = engine.samples([unseeded(temperature=2.0)], 4, logprobs=0)

    assert messages == [CONFIRMED]

    # Had the ranks gone on from different tokens of an unseeded request, these would not be the model's scores.
    tokens = list(sample.token_ids)
    wanted = workload.logits_before(unseeded(), tokens).log_softmax(1)[range(len(tokens)), tokens]
    scores = [step[token] for step, token in zip(reported(sample), tokens, strict=True)]
    assert scores == pytest.approx(wanted.tolist(), abs=1e-3)
