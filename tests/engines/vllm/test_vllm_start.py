"""What is decided when vLLM starts."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import vllm
from engines import workload
from engines.contract import assert_kept_sets, assert_one_log_probability, save_model_with_exact_logits
from engines.workload import all_requests, expected
from vllm_engine import NGRAM_DRAFTS, reported, started

import rowseed
from rowseed.integrations._vllm import plugin


def test_the_default_filter_order_sampling_masks_and_replayed_traces(monkeypatch):
    monkeypatch.delenv("ROWSEED_FILTER_ORDER")
    requests = [all_requests()[i].changed(filter_order="min_p_first") for i in (5, 7)]
    assert expected(requests[:1], 12) != expected(all_requests()[5:6], 12)
    trace = [*requests[1].prompt[2:6], 7, 9]  # drafts that fit, then one that does not
    features = {"return_sampling_mask": True, "enable_trace_replay": True, "logprobs_mode": "processed_logprobs"}
    with started(speculative_config=NGRAM_DRAFTS, **features) as engine:
        samples = engine.samples(requests, 12)
        assert engine.run(requests[1:], len(trace), trace_decode_token_ids=trace) == [trace]
    assert [list(sample.token_ids) for sample in samples] == expected(requests, 12)
    for request, sample in zip(requests, samples, strict=True):
        assert_kept_sets(request, list(sample.token_ids), sample.sampling_mask.token_ids)


def test_in_bfloat16_the_kernels_are_warmed_up_and_the_tokens_follow_from_vllms_own_logits(monkeypatch):
    """They are not transformers' logits, which is the only way for a token to change. Drafts are verified too."""
    monkeypatch.setattr(plugin, "warm_up", warm_up := mock.Mock(wraps=plugin.warm_up))
    requests = [all_requests()[i] for i in (0, 2, 7)]
    with started(
        dtype="bfloat16", logprobs_mode="raw_logits", max_logprobs=-1, speculative_config=NGRAM_DRAFTS
    ) as engine:
        assert warm_up.mock_calls == [
            mock.call(torch.device("cpu"), dtype=dtype, vocab_size=50257) for dtype in (torch.bfloat16, torch.float32)
        ]
        samples = engine.samples(requests, 5, logprobs=-1, detokenize=False)
        assert engine.count("spec_decode_num_accepted_tokens") > 0
    for request, sample in zip(requests, samples, strict=True):
        tokens = list(sample.token_ids)
        logits = torch.tensor([[scores[token] for token in sorted(scores)] for scores in reported(sample)])
        assert (logits - workload.logits_before(request, tokens)).abs().max() > 0.1
        assert tokens == [workload.draw(request, tokens[:step], logits[step, None]) for step in range(5)]


def test_scoring_a_text_gives_the_bits_that_it_was_sampled_with(tmp_path):
    logits = save_model_with_exact_logits(tmp_path)
    with started(model=str(tmp_path)) as engine:
        assert_one_log_probability(engine, logits)


def test_installing_rowseed_changes_nothing():
    code = """
from engines.workload import all_requests
from vllm_engine import started
with started() as engine:
    print("tokens", engine.run(all_requests()[:1], 4))
    sampler = engine.llm.llm_engine.model_executor.driver_worker.worker.model_runner.sampler
    print("sampler", type(sampler).__module__)
"""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    del env["ROWSEED_SAMPLER"]
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=600)
    assert "sampler vllm.v1.worker.gpu.sample.sampler" in output
    assert "tokens [[" in output and f"tokens {expected(all_requests()[:1], 4)}" not in output


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ROWSEED_SAMPLER", "yes", "ROWSEED_SAMPLER must be.*'0'.*'1'"),
        ("ROWSEED_FILTER_ORDER", "top_p_first", "ROWSEED_FILTER_ORDER.*'joint'"),
        ("VLLM_USE_RUST_FRONTEND", "1", "Rust front end"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, message):
    vllm.envs.disable_envs_cache()
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        plugin.register()


def test_a_moved_hook_names_the_tested_version(monkeypatch):
    import torch_ops_worker  # noqa: F401
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    monkeypatch.setattr(RejectionSampler, "_verify", lambda self, logits: None)
    with pytest.raises(RuntimeError, match=r"_verify has other parameters.*Tested versions: .*0\.36\.0"), started():
        pass


def test_inexact_draft_verification_is_refused():
    drafts = {**NGRAM_DRAFTS, "rejection_sample_method": "block"}
    with pytest.raises(ValueError, match="rowseed verifies drafts exactly"), started(speculative_config=drafts):
        pass


def test_another_sampler_is_refused():
    with pytest.raises(RuntimeError, match="cannot replace GPUWatermarkSampler"), started(watermark_config={"key": 1}):
        pass


def test_the_sampling_mask_is_rowseed_s_kept_set():
    requests = [workload.all_requests()[n].changed(temperature=0.8, top_k=20, top_p=0.7, min_p=0) for n in (0, 1)]
    with started(return_sampling_mask=True, logprobs_mode="processed_logprobs") as engine:
        samples = engine.samples(requests, 5)
    for request, sample in zip(requests, samples, strict=True):
        logits = workload.language_model()(torch.tensor([[*request.prompt, *sample.token_ids[:-1]]])).logits[0, -5:]
        kept = rowseed.kept_tokens(logits, 20, temperature=0.8, top_k=20, top_p=0.7).tolist()
        assert [set(ids) for ids in sample.sampling_mask.token_ids] == [set(ids) - {-1} for ids in kept]
