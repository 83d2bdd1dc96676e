"""`History`, and the three methods of `SamplingBatch` that apply all that a request asks for."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.cases import Cases
from support.rows import normal
from support.targets import REFERENCE, Target, assert_same
from torch.utils import _pytree

import rowseed
from rowseed import NO_TOKEN, History, SamplingBatch, SamplingParams

NONE = torch.zeros(1, 0, dtype=torch.int64)
DRAW = dict(temperature=0.7, top_k=20, top_p=0.9)
EDITS = dict(logit_bias={3: 2.5, 9: -math.inf}, repetition_penalty=1.3, frequency_penalty=0.4)


def penalised(logits, prompts, outputs):
    ids, values = (torch.tensor([column] * len(logits)) for column in zip(*EDITS["logit_bias"].items(), strict=True))
    return rowseed.apply_penalties(
        logits, prompts, outputs, repetition=1.3, frequency=0.4, bias_tokens=ids, bias_values=values
    )


@pytest.fixture(params=["torch", "cpu"])
def backend(request):
    return request.param


@pytest.fixture
def requests():
    """A batch with EDITS and DRAW, its logits, and histories of likely tokens."""
    logits = normal(40, 60) * 2
    likely = logits.topk(12).indices
    return (
        SamplingBatch(SamplingParams(seed=5, **EDITS, **DRAW).split(40), "cpu"),
        logits,
        likely[:, ::2],
        likely[:, 1:4],
    )


def test_sample_applies_the_bias():
    batch = SamplingBatch([SamplingParams(temperature=0, logit_bias={0: -math.inf})], "cpu")
    assert batch.sample(torch.tensor([[9.0, 1, 2]]), 0).tolist() == [2]


def test_each_mode_scores_its_own_logits(requests, backend):
    batch, logits, prompts, outputs = requests
    edited, allowed = penalised(logits, prompts, outputs), normal(40, 60).flip(1) > -1
    given = dict(history=History(prompts, outputs), top_n=4, allowed=allowed, backend=backend)
    expected = rowseed.sample_with_logprobs(edited, batch.seed, 7, mode="filtered", top_n=4, allowed=allowed, **DRAW)
    assert_same(batch.sample_with_logprobs(logits, 7, mode="filtered", **given), expected)
    assert not torch.equal(expected.tokens, rowseed.sample(logits, batch.seed, 7, allowed=allowed, **DRAW))
    for mode, scored, temperature in ("raw", logits, 1.0), ("scaled", edited, 0.7):
        got = batch.sample_with_logprobs(logits, 7, mode=mode, kept_width=20, **given)
        ids, order = got.tokens[:, None], scored.masked_fill(~allowed, -math.inf).argsort(descending=True, stable=True)
        ids = torch.cat([ids, order[:, :4]], 1)
        scores = rowseed.logprobs(scored, ids, mode="scaled", temperature=temperature, allowed=allowed)
        assert_same((got.tokens, got.logprobs, got.top_logprobs), (expected.tokens, scores[:, 0], scores[:, 1:]))
        assert_same((got.ranks, got.top_tokens), ((order == ids[:, :1]).int().argmax(1) + 1, order[:, :4]))
        assert_same(got.kept_tokens, rowseed.kept_tokens(edited, 20, allowed=allowed, **DRAW))


def test_the_raw_log_probability_of_a_request_with_dry_and_xtc(backend):
    params = SamplingParams(seed=1, dry_multiplier=5, xtc_probability=1, xtc_threshold=0.01)
    batch, logits, ids = SamplingBatch(params.split(9), "cpu"), normal(9, 50), torch.tensor([[1, 2, 3, 1, 2]] * 9)
    drawn = batch.sample_with_logprobs(logits, 5, history=History(ids, ids[:, :0]), backend=backend)
    assert_same(
        (drawn.tokens, drawn.logprobs), (batch.step(logits, ids, ids[:, :0], 5), rowseed.logprobs(logits, drawn.tokens))
    )


def test_a_result_without_kept_tokens_has_only_tensors_as_leaves(requests):
    batch, logits, *history = requests
    for width, leaves in (None, 5), (3, 6):
        drawn = batch.sample_with_logprobs(logits, 0, history=History(*history), kept_width=width, mode="filtered")
        assert len(_pytree.tree_leaves(_pytree.tree_map(torch.clone, drawn))) == leaves
    assert drawn.top_tokens.shape == (40, 0) and set((drawn.kept_tokens >= 0).any(1).tolist()) == {False, True}


@pytest.mark.parametrize("number", range(6))
def test_drafts_give_the_tokens_of_one_step_after_another(number, backend):
    cases = Cases(number, max_vocab=100)
    batch = SamplingBatch([*(cases.params() for _ in range(7)), SamplingParams(seed=1, frequency_penalty=9)], "cpu")
    logits, prompts, outputs = cases.normal(8, 1, cases.vocab).expand(-1, 4, -1) * 3, cases.ids(8, 9), cases.ids(8, 2)
    drawn = outputs[:, :0].long()
    for position in range(4):
        token = batch.step(logits[:, position], prompts, torch.cat([outputs, drawn], 1), 11 + position)
        drawn = torch.cat([drawn, token.masked_fill((drawn < 0).any(1), NO_TOKEN)[:, None]], 1)
    verified = batch.verify_draft(logits, drawn[:, :3], 11, history=History(prompts, outputs), backend=backend)
    assert_same((verified.tokens, verified.accepted), (drawn, (drawn[:, :3] >= 0).sum(1)))


def test_end_tokens_are_dead_until_the_output_is_long_enough(target):
    params = SamplingParams(temperature=0, min_tokens=2, end_tokens=[0, 1, 99], logit_bias={1: math.inf})
    logits, prompts = torch.tensor([[5.0, 0, 1, 2]] * 3), torch.tensor([[3, 3, 3]] * 3)
    outputs = torch.tensor([[-1, -1, -1], [-1, 3, -1], [3, 3, -1]])
    assert target.step([params] * 3, logits, prompts, outputs, 9).tolist() == [3, 3, 1]
    history = History, prompts[:1], outputs[:1]
    verified = target.batched("verify_draft", [params], logits[None], outputs[2:, :2], 3, history=history)
    assert verified.tokens.tolist() == [[3, 3, 1]]
    assert SamplingParams.from_json(params.to_json()) == params


def test_min_tokens_without_end_tokens_is_refused():
    with pytest.raises(ValueError, match="min_tokens needs end_tokens"):
        SamplingBatch([SamplingParams(min_tokens=3)], "cpu")


def test_a_table_by_slot_gives_the_tokens_of_histories_by_row(requests, backend):
    batch, logits, prompts, outputs = requests
    index, lengths = torch.arange(40).roll(7), torch.arange(40) % 10  # some rows are still in their prompts
    so_far = torch.cat([prompts, outputs], 1)
    table = torch.empty(40, 9, dtype=torch.int32).index_copy_(0, index, so_far.int())
    prompts, outputs = so_far.masked_fill(torch.arange(9) >= lengths[:, None], -1).split(6, 1)
    got = batch.sample(logits, lengths, index, history=History.by_slot(table, torch.full((40,), 6)), backend=backend)
    assert_same(got, rowseed.sample(penalised(logits, prompts, outputs), batch.seed, lengths, index=index, **DRAW))


def test_an_offset_past_the_table_gives_no_token(target):
    params = [SamplingParams(temperature=0), SamplingParams(temperature=0, presence_penalty=1)] * 4
    history = History.by_slot, torch.zeros(8, 3, dtype=torch.int32), torch.tensor([0] * 6 + [-1] * 2)
    tokens = target.batched("sample", params, torch.zeros(8, 2), [3, 3, 4, 4, -1, 2**40, 3, 3], history=history)
    assert tokens.tolist() == [0, 1, *[NO_TOKEN] * 6]


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (None, "slot 1 has a penalty.*pass history="),
        ((NONE, NONE), "history must be a rowseed.History, got tuple"),
        (History(NONE, NONE), r"history's prompt_tokens must have shape \[2, length\], got \[1, 0\]"),
        (History(NONE.expand(2, 0), [[1], [2]]), "history's output_tokens must be a torch.Tensor"),
        (History(torch.zeros(2, 1), NONE.expand(2, 0)), "dtype of the history's prompt_tokens"),
        (History(NONE.expand(2, 0), NONE.expand(2, 0).to("meta")), "history's output_tokens must be on the device"),
        (History.by_slot(NONE, torch.arange(2)), r"history's tokens must have shape \[2, longest\]"),
        (History.by_slot(NONE.expand(2, 0), torch.arange(3)), r"history's prompt_lengths must have shape \[2\]"),
    ],
)
def test_a_missing_or_wrong_history_is_named(history, message):
    batch = SamplingBatch([SamplingParams(), SamplingParams(presence_penalty=1)], "cpu")
    for call in (
        lambda: batch.sample(normal(2, 9), 0, history=history),
        lambda: batch.sample_with_logprobs(normal(2, 9), 0, history=history),
        lambda: batch.verify_draft(normal(2, 9)[:, None], NONE.expand(2, 0), 0, history=history),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("length", [0, 1, 131_072])
@pytest.mark.parametrize("distinct", [3, 5000])
def test_a_history_of_any_length_on_the_cpu(length, distinct):
    """The longest one with the most ids edits every token. The GPU backends' own tests have theirs."""
    ids = torch.randint(distinct, (2, length), generator=torch.Generator().manual_seed(0))
    params = [SamplingParams(seed=1, **EDITS), SamplingParams(seed=2, dry_multiplier=2, dry_allowed_length=1)]
    keywords = dict(history=(History.by_slot, ids, torch.tensor([length // 2] * 2)), mode="filtered", top_n=50)
    arguments = "sample_with_logprobs", params, normal(2, 5000).bfloat16(), length
    assert_same(*(backend.batched(*arguments, **keywords) for backend in (Target.or_skip("cpu"), REFERENCE)))


def test_threads_assign_slots_at_once(backend):
    kinds = [
        {"typical_p": 0.3},
        {"dry_multiplier": 9, "dry_breakers": [300_000]},
        {"presence_penalty": 9},
        {"top_h": 0.3},
    ]
    params = [SamplingParams(seed=seed, **own) for seed, own in enumerate(kinds)]
    logits, ids = normal(4, 30), torch.arange(24).remainder(7).expand(4, -1)
    expected, interval = SamplingBatch(params, "cpu").step(logits, ids, ids, 3), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(30):
                batch = SamplingBatch([SamplingParams(seed=0)] * 4, "cpu")
                list(pool.map(batch.__setitem__, range(4), params))
                assert_same(batch.step(logits, ids, ids, 3, backend=backend), expected)
    finally:
        sys.setswitchinterval(interval)


def test_no_request_imports_the_compiler():
    script = """
import sys, torch, rowseed
none, ids = torch.zeros(1, 0).long(), torch.tensor([[1, 2, 1]])
for order in None, ["temperature", "no_repeat_ngram"]:
    params = rowseed.SamplingParams(no_repeat_ngram_size=2, temperature=2, samplers=order)
    batch = rowseed.SamplingBatch([params], "cpu")
    batch.step(torch.zeros(1, 9), ids, none, 3)
    batch.verify_draft(torch.zeros(1, 1, 9), none, 3, history=rowseed.History(none, none))
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300) == "False\n"


LATE = SamplingParams(seed=1, top_k=3, presence_penalty=1, samplers=["top_k", "penalties"])


def captured(batch, history, monkeypatch):
    """What a graph holds of a step on a GPU: the arguments of its operator."""
    with monkeypatch.context() as capture:
        capture.setattr(batch._slots, "_on_gpu", True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        call, requests = batch._call(normal(len(batch), 100), 4, None, history, None)
    return lambda backend: rowseed._core.ops.step(call, "tokens", 0, backend, *requests)[0]


@pytest.mark.parametrize("late_edits", [False, True])
def test_a_captured_step_serves_later_requests(late_edits, backend, monkeypatch):
    cases, ids = Cases(1, max_vocab=100), normal(12, 100).topk(3).indices.repeat(1, 3)
    batch = SamplingBatch([LATE if late_edits else SamplingParams(seed=0)] * 12, "cpu", max_logit_bias=700)
    batch[0] = SamplingParams(seed=0, dry_multiplier=1, dry_breakers=[300_000])  # so that the table need not grow
    for slot in range(12):
        batch[slot] = SamplingParams(seed=0)
    replay = captured(batch, History(ids, ids), monkeypatch)
    for slot in range(12):
        batch[slot] = cases.params(late_edits)
    assert_same(replay(backend), batch.step(normal(12, 100), ids, ids, 4))


@pytest.mark.parametrize(
    ("history", "request_", "message"),
    [(History(NONE, NONE), LATE, "before you capture it"), (None, SamplingParams(**EDITS), "captured without history")],
)
def test_a_captured_step_refuses_a_request_that_it_cannot_serve(history, request_, message, monkeypatch):
    batch = SamplingBatch([SamplingParams(seed=7)], "cpu")
    replay = captured(batch, history, monkeypatch)
    with pytest.raises(ValueError, match=message):
        batch[0] = request_
    assert batch[0].seed == batch.seed[0] == 7 and replay("cpu") >= 0
    batch._slots._captured = -1  # as where compiled code was captured, which the batch cannot see
    batch[0] = request_
    assert replay("cpu") == replay("torch") == NO_TOKEN
