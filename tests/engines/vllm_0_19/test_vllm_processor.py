"""A vLLM without the sampler's hooks, where rowseed runs as a logits processor."""

import functools

import pytest
import vllm_engine
from engines.contract import Contract, assert_scores
from engines.workload import END, all_requests, expected
from vllm_engine import CONFIRMED, NGRAM_DRAFTS, allow_async_scheduling, logged, params, reported

started = functools.partial(vllm_engine.started, worker_cls="old_worker.Worker")


class TestOneEngine(Contract):
    @pytest.fixture(scope="class")
    def engine(self):
        with started() as engine:
            yield engine

    def test_raw_logprobs_are_not_those_of_the_forced_row(self, engine):
        requests = all_requests()[5:]
        for request, sample in zip(requests, engine.samples(requests, 6, logprobs=3), strict=True):
            assert_scores(request, list(sample.token_ids), reported(sample))

    def test_a_request_with_no_token_ends_and_the_others_go_on(self, engine):
        requests = all_requests()[:2]
        ended, other = engine.generate(requests, [vllm_engine.with_no_token(requests[0], 4), params(requests[1], 4)])
        assert [list(ended.token_ids), list(other.token_ids)] == [[END], *expected(requests[1:], 4)]


def test_the_log_chunked_prefill_preemption_and_processed_logprobs():
    small_steps = {"enable_chunked_prefill": True, "max_num_batched_tokens": 12, "max_num_seqs": 10}
    small_cache = {"block_size": 32, "num_gpu_blocks_override": 11, "max_model_len": 64, "enable_prefix_caching": False}
    requests = all_requests()
    with logged() as messages, started(**small_steps, **small_cache, logprobs_mode="processed_logprobs") as engine:
        assert engine.run(requests) == expected(requests)
        assert engine.count("num_preemptions") > 0
        samples = engine.samples(requests[5:], 6, logprobs=3)
    for request, sample in zip(requests[5:], samples, strict=True):
        assert_scores(request, list(sample.token_ids), reported(sample), processed=True, filtered=True)
    confirmed, mode = messages
    assert confirmed == CONFIRMED and "runs as a logits processor" in mode


def test_async_scheduling(monkeypatch):
    allow_async_scheduling(monkeypatch)
    with started() as engine:
        assert engine.llm.llm_engine.model_executor.driver_worker.worker.model_runner.use_async_scheduling
        assert engine.run(all_requests()) == expected(all_requests())


@pytest.mark.parametrize("arguments", [{"speculative_config": NGRAM_DRAFTS}, {"enable_prompt_embeds": True}])
def test_what_a_processor_cannot_serve_is_refused(arguments):
    with pytest.raises(ValueError, match=f"0.34 or later for {min(arguments)}"), started(**arguments):
        pass
