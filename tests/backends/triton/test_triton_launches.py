"""What the `triton` backend asks of the compiler and of the device: variants, launches and workspace."""

import itertools

import pytest
import torch
from support.cases import Cases
from support.checks import LoneShard
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from recorded import VOCAB, call_everything, recording

import rowseed
from rowseed import History, SamplingBatch, SamplingParams, _backends
from rowseed._core.batch import MODES
from rowseed.distributed import logprobs_sharded, sample_sharded


def variants(launches):
    """A compiled kernel is found again by the first three alone, so its arguments' types must follow from them."""

    def types(values):
        return tuple(getattr(leaf, "dtype", type(leaf)) for leaf in _pytree.tree_leaves(values))

    return {(each.kernel.fn, each.warps, each.constants, types(each.values)) for each in launches}


def varied_calls(rows):
    per_row = torch.arange(rows)
    yield {"seed": 1, "offset": 16, "temperature": 0, "top_k": 1, "n": 1, "mode": "scaled"}
    yield {"seed": 2**64 - 1, "offset": 2**40, "top_k": 64, "top_p": 1, "min_p": 1, "n": 17, "mode": "filtered"}
    yield {"seed": per_row, "offset": per_row.int(), "top_p": per_row.half(), "top_k": per_row.to(torch.uint8)}
    yield {"temperature": [0.7] * rows, "filter_order": "joint", "top_k": 5, "n": 16}
    yield {"seed": torch.arange(300)[1::2], "index": per_row.short(), "filter_order": torch.tensor(1)}
    yield {"allowed": torch.zeros(rows, 32, dtype=torch.int32)}


def test_no_batch_size_vocabulary_or_setting_compiles_again():
    backend, launches = recording()
    call_everything(backend, torch.zeros(1, VOCAB, dtype=torch.bfloat16))
    at_first = variants(launches)
    for rows in 1, 2, 16, 17, 257:
        for keywords in varied_calls(rows):
            call_everything(backend, torch.zeros(rows, 1024, dtype=torch.bfloat16), **keywords)
    assert variants(launches) == at_first
    call_everything(backend, torch.zeros(1, VOCAB))
    assert variants(launches) > at_first


def test_unaligned_rows_of_every_dtype_share_their_kernels():
    backend, launches = recording()
    call_everything(backend, torch.zeros(1, 1001))
    at_first = variants(launches)
    call_everything(backend, torch.zeros(2, 50_257, dtype=torch.float16))
    call_everything(backend, torch.zeros(65, 2, dtype=torch.bfloat16).T)
    assert variants(launches) == at_first


@pytest.mark.parametrize("vocab", [32_000, 50_257, VOCAB, 262_144])
@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_k": 9999}], ids=str)
def test_a_token_takes_two_launches_and_an_eighth_of_the_logits_at_most(vocab, settings):
    (backend, launches), logits = recording(), torch.zeros(1, vocab, dtype=torch.bfloat16)
    rowseed.sample(logits, 0, 0, backend=backend, **settings)
    assert len(launches) == 2 and 0 < 8 * launches[0].values[0].workspace_stride <= logits.nbytes / 8
    rowseed.sample_with_logprobs(logits, 0, 0, backend=backend, **settings)
    assert len(launches) == 2 + 3


class TorchLaunches(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches, self.allocated = launches, []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        if "empty" in operator.name():
            self.allocated.append(result.nbytes)
        elif not operator.is_view:
            self.launches.append(operator)
        return result


PLAIN = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
REQUESTS = {
    "plain": PLAIN,
    "penalties": {**PLAIN, "logit_bias": {5: 1}, "repetition_penalty": 1.1, "frequency_penalty": 0.3},
    "repeats": {"temperature": 0.8, "min_p": 0.05, "dry_multiplier": 0.8, "dry_breakers": [1], "xtc_probability": 0.5},
}


def as_captured(batch, monkeypatch):
    monkeypatch.setattr(batch._slots, "_on_gpu", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


@pytest.mark.parametrize("captured", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize("name", REQUESTS)
def test_a_step_takes_two_launches_and_an_eighth_of_the_logits_at_most(name, captured, monkeypatch):
    """Log-probabilities or drafts add one."""
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)  # so that the mode sees inside the operator
    (backend, launches), logits = recording(), torch.zeros(2, VOCAB, dtype=torch.bfloat16)
    batch = SamplingBatch([SamplingParams(**REQUESTS[name])] * 2, "cpu")
    if captured:
        as_captured(batch, monkeypatch)
    ids, offset = torch.zeros(2, 131_072, dtype=torch.int32), torch.tensor([1024, 1])
    for history in History(ids[:, :512], ids[:, :512]), History.by_slot(ids, offset):
        for method, arguments, keywords, last in [
            (batch.sample, [logits], {}, []),
            *((batch.sample_with_logprobs, [logits], {"mode": mode, "top_n": 5}, ["score"]) for mode in MODES),
            (batch.verify_draft, [logits[:, None], ids[:, :0]], {}, ["accept_drafts"]),
        ]:
            launches.clear()
            with TorchLaunches(launches) as torch_calls:
                method(*arguments, offset, history=history, backend=backend, **keywords)
            assert [getattr(each, "kernel", each).__name__ for each in launches] == ["scan", "step", *last]
            assert 0 < max(torch_calls.allocated) <= logits.nbytes / 8 and sum(sorted(torch_calls.allocated)[:-1]) < 200


@pytest.mark.parametrize(("dtype", "vocab"), [(torch.bfloat16, 64), (torch.float16, 68), (torch.float32, 65)])
def test_no_step_compiles_after_warm_up(dtype, vocab, monkeypatch):
    backend, launches = recording()
    monkeypatch.setitem(_backends.LOADERS, "triton", _backends.LOADERS[backend])
    monkeypatch.setitem(_backends.PREFERRED, "cpu", ("triton",))
    for check in "verify", "verify_operation":  # no kernel runs, and a check's own launches must not count
        monkeypatch.setattr(_backends.self_check, check, lambda *arguments, **keywords: None)
    monkeypatch.setattr(_backends, "_spot_checked", set())
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # the tokens serve as indices
    monkeypatch.setattr(_backends, "_load", lambda name, device: _backends.LOADERS[name](device))
    for name in "_chosen", "_passed":
        monkeypatch.setattr(_backends, name, {})
    assert rowseed.warm_up("cpu", dtype=dtype, vocab_size=vocab) == "triton"
    warmed = variants(launches)
    launches.clear()

    logits, ids = torch.zeros(3, vocab, dtype=dtype), torch.zeros(3, 2, dtype=torch.int32)
    for number in range(16):
        batch = SamplingBatch([Cases(number, vocab).params()] * 3, "cpu")
        if number % 4 == 0:
            as_captured(batch, monkeypatch)
        keywords = {"offset": 1, "history": History.by_slot(ids, ids[:, 0]) if number % 2 else History(ids, ids)}
        batch.sample_with_logprobs(logits, mode=MODES[number % 3], top_n=3, kept_width=4, **keywords)
        batch.verify_draft(logits[:, None].repeat(1, 3, 1), ids, **keywords)
        batch.processed_logits(logits, **keywords)
    assert {"step", "narrow", "penalise_repeats"} <= {each.kernel.__name__ for each in launches}
    assert variants(launches) <= warmed


@pytest.mark.parametrize("max_top_k", [None, 50])
@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_sharded_call_makes_three_launches_between_collectives(max_top_k, mode, monkeypatch):
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)  # so that the mode sees inside the operator
    (backend, launches), ones = recording(), torch.ones(2, dtype=torch.int64)
    logits, shard = torch.zeros(2, 1024), LoneShard(0, 1024)
    shard._gather, shard._reduce = (
        (lambda own: launches.append(None) or own[None]),
        (lambda own, largest=False: launches.append(None) or own),
    )
    settings = {name: ones for name in ("temperature", "top_k", "top_p", "min_p", "filter_order")}
    settings.update(max_top_k=max_top_k, backend=backend)
    with TorchLaunches(launches):
        if mode:
            logprobs_sharded(logits, shard, ones, mode=mode, **settings)
        else:
            sample_sharded(logits, shard, ones, ones, **settings)
    runs = [len(list(run)) for is_launch, run in itertools.groupby(launches, bool) if is_launch]
    runs[1] -= 1  # which compares the ranks' checksums
    assert len(runs) >= 3 and max(runs) <= 3
