"""What is decided when SGLang starts."""

import os
import subprocess
import sys

import pytest
from engines import workload
from engines.contract import assert_one_log_probability, assert_scores, save_model_with_exact_logits
from engines.workload import all_requests, expected
from sglang_engine import CONFIRMED, params, started

from rowseed.integrations._sglang import plugin

DRAFTS = {"speculative_draft_model_path": workload.MODEL}


def test_warm_up_chunked_prefill_retraction_raw_logprobs_and_the_default_filter_order(monkeypatch, capfd):
    """One start for all five, since a start is slow."""
    monkeypatch.delenv("ROWSEED_FILTER_ORDER")
    monkeypatch.setenv("SGLANG_TEST_RETRACT", "1")
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
    requests = all_requests()
    requests[5] = requests[5].changed(filter_order="joint")  # the only one on which the orders disagree
    assert expected(requests) != expected(all_requests())
    with started(chunked_prefill_size=12, log_level="info") as engine:
        assert capfd.readouterr().err.count(CONFIRMED) == 1
        results = engine.generate(requests, [params(request) for request in requests])
        scores = list(engine.scores(requests[5:]))
    assert [result["output_ids"] for result in results] == expected(requests)
    assert sum(result["meta_info"]["num_retractions"] for result in results) > 0
    for request, (tokens, reported) in zip(requests[5:], scores, strict=True):
        assert_scores(request, tokens, reported)


def test_the_overlap_scheduler_with_mixed_chunks():
    """It is the default on a GPU."""
    with started(disable_overlap_schedule=False, enable_mixed_chunk=True, chunked_prefill_size=12) as engine:
        assert not engine.engine.get_server_info()["disable_overlap_schedule"]
        assert engine.run(all_requests()) == expected(all_requests())


def test_scoring_a_text_gives_the_bits_that_it_was_sampled_with(tmp_path):
    logits = save_model_with_exact_logits(tmp_path)
    with started(model_path=str(tmp_path)) as engine:
        assert_one_log_probability(engine, logits)


def test_installing_rowseed_changes_nothing():
    code = """
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.layers import sampler
print(sampler._CUSTOM_SAMPLER_FACTORIES, [name for name in sys.modules if "._sglang." in name])
"""
    env = {name: value for name, value in os.environ.items() if name != "ROWSEED_SAMPLER"}
    output = subprocess.check_output([sys.executable, "-c", "import sys" + code], env=env, text=True, timeout=600)
    assert output.splitlines()[-1] == "{} ['rowseed.integrations._sglang.plugin']"


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ({"speculative_algorithm": "STANDALONE", **DRAFTS}, "--speculative-algorithm STANDALONE"),
        ({"speculative_algorithm": "NGRAM", "speculative_accept_threshold_acc": 0.5}, "--speculative-accept"),
        ({"rl_on_policy_target": "fsdp", "attention_backend": "triton"}, "--rl-on-policy-target"),
    ],
)
def test_what_the_hook_cannot_reach_is_refused(arguments, flag):
    with pytest.raises(ValueError, match=f"rowseed's sampler cannot serve {flag}"), started(**arguments):
        pass


def test_a_moved_hook_stops_the_start_and_names_the_tested_version(monkeypatch):
    monkeypatch.delattr("sglang.srt.layers.sampler._CUSTOM_SAMPLER_FACTORIES")
    with pytest.raises(SystemExit, match=r"_CUSTOM_SAMPLER_FACTORIES is missing.*Tested versions: 1\.0\.1"):
        plugin.register()
