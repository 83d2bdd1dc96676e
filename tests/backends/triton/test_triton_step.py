"""The routes of the Triton kernels' whole step, each against the `torch` backend."""

import math

import pytest
import simulator
import torch
from support.rows import normal, peaked
from support.targets import REFERENCE, Target, assert_same

from rowseed import History, SamplingBatch, SamplingParams
from rowseed._core.batch import MODES
from rowseed._core.requests import Need

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.01, "presence_penalty": 0.2}
NONE = torch.zeros(1, 0, dtype=torch.int64)


@pytest.fixture
def triton():
    return Target.or_skip("triton")


def compare(target, requests, logits, prompt, output, modes=("scaled",), top_n=5):
    """Each request on the same row. The total weight in the scaled mode shows an error in any edited logit."""
    params = [SamplingParams(seed=seed, **settings) for seed, settings in enumerate(requests)]
    logits, prompt, output = (tensor.expand(len(params), -1) for tensor in (logits, prompt, output))
    for mode in modes:
        call, keywords = ("sample_with_logprobs", params, logits, 7), {"mode": mode, "top_n": top_n}
        results = [each.batched(*call, history=(History, prompt, output), **keywords) for each in (target, REFERENCE)]
        assert_same(*results)
    return results[0]


def shuffled(vocab):
    return normal(1, vocab, seed=1).argsort()


def test_every_statement_runs(triton):
    if not triton.simulated:
        pytest.skip("only the simulator shows which statements run")
    logits = peaked(1, 3000).bfloat16()
    best = logits.argsort(descending=True)[:, :40]
    looping = best.repeat(1, 3).masked_fill(normal(1, 120) > 1, -1)
    edits = {"logit_bias": {int(best[0, 9]): 2}, "min_tokens": 500, "end_tokens": [int(best[0, 0]), 9999], **PENALTIES}
    requests = [
        {**edits, "top_p": 0.9},
        {"presence_penalty": 1, "dry_multiplier": 0.8, "dry_penalty_last_n": 90, "dry_breakers": [int(best[0, 3])]},
        {"no_repeat_ngram_size": 3, "min_p": 0.01, "xtc_probability": 1, "xtc_threshold": 0.02, "dynatemp_range": 0.5},
    ]
    with simulator.watch() as launches:
        compare(triton, requests, logits, looping[:, :50], torch.nn.functional.pad(looping, (0, 3), value=-1), MODES)
        compare(triton, [{**PENALTIES, "top_k": 5}], logits, shuffled(3000), best)  # more than the table holds
    steps = [launch for launch in launches if launch.kernel.name == "step"]
    run = {line for launch in steps for line in launch.kernel.lines(launch.hits)}
    files = {f"{name}.py" for name in ("step", "request", "history", "edits", "edit_table", "repair")}
    assert files <= {file for file, _ in run}
    assert sorted(line for line in set(steps[0].kernel.lines()) - run if line[0] in files) == []


@pytest.mark.parametrize("length", [0, 1, 131_072])
def test_a_history_of_any_length_with_few_ids(triton, length):
    logits = peaked(1, 2000)
    tokens = logits.argsort(descending=True)[:, normal(length).abs().mul(8).long()].int()
    requests = [{**PENALTIES, "frequency_penalty": 1e-4, "dry_multiplier": 0.8, "top_k": 20}]
    compare(triton, requests, logits, tokens[:, : length // 2], tokens[:, length // 2 :])


def test_a_history_that_loops_past_the_longest_repeat(triton):
    logits = peaked(1, 100)
    tokens = logits.topk(2).indices.repeat(1, 900)
    compare(triton, [{"dry_multiplier": 0.1, "dry_base": 1.002}], logits, NONE, tokens, ["filtered"])


def test_repeats_cross_long_runs_of_padding(triton):
    logits, padding = peaked(1, 100), torch.full((1, 1500), -1)
    ids = logits.topk(6).indices
    prompt, output = torch.cat([ids, ids[:, :2], padding], 1), torch.cat([padding, ids[:, 2:5], padding], 1)
    compare(triton, [{"dry_multiplier": 0.5}, {"no_repeat_ngram_size": 6}], logits, prompt, output)


@pytest.mark.parametrize(
    "settings",
    [
        {**PENALTIES, "top_k": 200, "top_p": 0.9},
        {**PENALTIES, "top_p": 0.9},
        {"logit_bias": dict(enumerate(normal(2500, seed=2).tolist())), "min_p": 0.01, "typical_p": 0.5},
        {"dry_multiplier": 1, "dry_allowed_length": 0, "xtc_probability": 1, "xtc_threshold": 0.01},
        {"no_repeat_ngram_size": 1},
    ],
    ids=["top_k", "top_p", "bias", "dry", "ban"],
)
def test_every_id_is_edited(triton, settings):
    ids = shuffled(2500)
    compare(triton, [settings], peaked(1, 2500).half(), ids[:, :1500], ids[:, 1000:], ["scaled", "filtered"])


@pytest.mark.whole
def test_every_id_of_a_model_s_vocabulary_is_in_a_history_of_131_072(triton):
    ids = shuffled(131_072) % 32_000
    compare(triton, [{**PENALTIES, "top_k": 50}], peaked(1, 32_000).bfloat16(), ids[:, :999], ids[:, 999:], ["raw"])


def test_a_thousand_edits_fit_the_table_and_the_logits_are_read_little_more_than_once(triton):
    if not triton.simulated:
        pytest.skip("only the simulator counts loads")
    logits, ids = peaked(1, 128_256).bfloat16(), shuffled(128_256)
    params = SamplingParams(seed=1, top_k=50, logit_bias=dict.fromkeys(range(0, 5000, 100), 1), **PENALTIES)
    with simulator.watch() as launches:
        tokens = [each.step([params], logits, ids[:, :512], ids[:, 512:1024], 0) for each in (triton, REFERENCE)]
    assert_same(*tokens)
    assert sum(launch.loaded_bytes(logits) for launch in launches) < 1.1 * logits.nbytes
    assert launches[1].instructions < 100_000  # a table that did not fit would be built many times


@pytest.mark.parametrize("bias", [-math.inf, -12, -1, 1, 12, 90])
@pytest.mark.parametrize("lead", [0, 12, 90])
def test_top_p_on_its_edge_after_an_edit_that_cancels_or_swamps_the_scan_s_estimate(triton, bias, lead):
    """The edited token is last, after 8 that tie. Top-p ends within a rounding of one of those, on either side."""
    logits = torch.tensor([[0.0] * 8 + [lead]])
    edited = torch.tensor([0.0] * 8 + [lead + bias]).double().softmax(0).sort(descending=True).values
    edge = float(edited[:4].sum())
    requests = [{"logit_bias": {8: bias}, "top_p": min(edge + side * 2**-19, 0.99999)} for side in (-1, 2)] * 8
    params = [SamplingParams(seed=seed, **settings) for seed, settings in enumerate(requests)]
    assert_same(*(each.batched("sample", params, logits.expand(16, -1), 0) for each in (triton, REFERENCE)))


def test_a_graph_serves_the_requests_that_come_after_its_capture(triton):
    if not triton.simulated:
        pytest.skip("`make gpu-report` captures on a GPU")
    logits, batch = peaked(2, 500), SamplingBatch([SamplingParams(seed=1)] * 2, "cpu")
    history = History.by_slot(logits.topk(4).indices.repeat(1, 3), torch.tensor([2, 5]))
    batch._slots._on_gpu = True
    with simulator.Graph().capture() as graph:
        drawn = batch.sample_with_logprobs(logits, 11, history=history, mode="filtered", backend=triton.name)
    for settings in {}, PENALTIES, {"dry_multiplier": 2, "top_k": 9, "typical_p": 0.8}:
        batch[1] = SamplingParams(seed=2, **settings)
        graph.replay()
        assert_same(drawn, batch.sample_with_logprobs(logits, 11, history=history, mode="filtered", backend="torch"))

    batch._slots.columns["needs"][0] = Need.LATE_EDITS  # which `batch[0] = ...` would have refused
    graph.replay()
    assert (drawn.tokens < 0).tolist() == [True, False]
