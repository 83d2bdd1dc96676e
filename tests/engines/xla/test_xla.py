"""rowseed on a real torch_xla device: the same bits, no host fallback, no sort, and one compilation a shape."""

import gc
import itertools

import pytest
import torch
import torch_xla
from support.cases import Cases
from torch.utils import _pytree
from torch_xla.debug import metrics

import rowseed
from rowseed import _backends
from rowseed._api import known_answers
from rowseed._backends import known_rows
from rowseed._core.settings import FILTER_ORDERS

DEVICE = torch_xla.device()
ROWS, VOCAB = 4, 1025
KNOWN = sorted(known_rows.load()["rows"], key=known_rows.vocab_size)


@pytest.fixture(scope="module")
def checked():
    """The self-check compiles and waits, which no later call may."""
    return rowseed.warm_up(DEVICE)


@pytest.fixture(autouse=True)
def no_host_fallback(checked):
    gc.collect()  # an earlier test's unread results would join this one's first graph
    torch_xla.sync()
    metrics.clear_all()
    yield
    # Reading a result with .item() counts as a fallback, but computes nothing.
    assert set(metrics.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}


def compilations():
    return metrics.counter_value("UncachedCompile") or 0


def syncs():
    return compilations() + (metrics.counter_value("CachedCompile") or 0)


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def check(function, *arguments, **keywords):
    """The call gives the CPU's bits on the device, and leaves the host out of it."""
    expected = function(*arguments, **keywords)
    arguments, keywords = _pytree.tree_map_only(torch.Tensor, lambda t: t.to(DEVICE), (arguments, keywords))
    before = syncs()
    results = _pytree.tree_leaves(function(*arguments, **keywords))
    assert syncs() == before
    torch_xla.sync()
    for got, want in zip(results, _pytree.tree_leaves(expected), strict=True):
        assert got.device == DEVICE
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)


def test_auto_picks_the_xla_backend_and_leaves_the_rest_to_torch(checked):
    assert checked == "xla"
    assert [_backends.resolve(name, DEVICE, "scores") for name in ("auto", "xla")] == ["torch", "torch"]


@pytest.mark.parametrize(("backend", "sorts"), [("auto", False), ("torch", True)])
def test_only_the_reference_sorts_the_vocabulary(backend, sorts):
    drawn = rowseed.sample_with_logprobs(normal(0, ROWS, VOCAB).to(DEVICE), 1, 2, top_n=3, top_p=0.9, backend=backend)
    graph = torch_xla._XLAC._get_xla_tensors_hlo(_pytree.tree_leaves(drawn))
    assert any(" sort(" in line and f"{VOCAB}]" in line for line in graph.splitlines()) == sorts


def test_the_torch_backend_runs_there_too():
    check(rowseed.sample_with_logprobs, normal(0, ROWS, VOCAB), 1, 2, top_n=3, top_k=99, top_p=0.9, backend="torch")


def test_awkward_rows_of_one_shape():
    for number in range(40):
        cases = Cases(number)
        cases.rows, cases.vocab = ROWS + 1, VOCAB  # a shape of its own, since other tests count compilations
        logits = cases.logits().float()
        logits = torch.where(logits.abs() < 2.0**-126, 0, logits).contiguous()  # XLA flushes subnormals
        settings = {"top_k": cases.pick([0, 2, 50, 600]), "top_p": cases.pick([1.0, 0.9, 0.1, 0.0])}
        check(rowseed.sample, logits, number, 0, temperature=cases.pick([0.0, 0.7, 50.0]), **settings)


def test_a_host_fallback_would_be_seen():
    torch.frexp(torch.ones(3, device=DEVICE))
    assert metrics.executed_fallback_ops()
    metrics.clear_all()


@pytest.mark.parametrize("vocab", sorted({known_rows.vocab_size(row) for row in KNOWN}))
def test_known_answers(vocab):
    for row in KNOWN:
        if known_rows.vocab_size(row) == vocab:
            assert not list(known_answers.mismatches(row, "auto", DEVICE)), row


def varied_calls():
    """XLA treats 0, 1 and repeated scalars specially, so these have them all; then lists and tensors."""
    yield 5, 9, {}
    yield 0, 0, {"temperature": 0}
    yield 1, 1, {"temperature": 0.5, "top_k": 1, "top_p": 0.5, "min_p": 0.5}
    for number, order in enumerate(FILTER_ORDERS):
        settings = {"temperature": 0.95, "top_k": 50 + number, "top_p": 0.9, "min_p": 0.02, "filter_order": order}
        yield 2**64 - 1 - number, 2**32 + number, settings
    yield [1, 2, 3, -4], 7, {"top_k": [0, 1, 2, 500]}
    yield torch.arange(ROWS), torch.arange(ROWS), {"top_p": torch.tensor([0.1, 1, -1, 0.9])}


@pytest.mark.parametrize(
    ("function", "dtype", "extra"),
    [
        (rowseed.sample, torch.float32, {}),
        (rowseed.sample, torch.bfloat16, {"allowed": (normal(0, ROWS, 33) * 2**29).int()}),
        (rowseed.sample_with_logprobs, torch.float16, {"mode": "filtered", "top_n": 3}),
    ],
    ids=["sample", "masked", "with_logprobs"],
)
def test_one_compilation_for_a_shape(function, dtype, extra):
    for number, (seed, offset, settings) in enumerate(varied_calls()):
        check(function, (normal(number, ROWS, VOCAB) * 3).to(dtype), seed, offset, **settings, **extra)
        assert compilations() == 1


def test_one_compilation_for_tables_and_any_index():
    for number, temperature in enumerate([1.0, 0.0, torch.rand(6)]):
        index = torch.tensor([5, number - 1, 6, 2])
        check(
            rowseed.sample, normal(number, ROWS, VOCAB), torch.arange(6), number, index=index, temperature=temperature
        )
        assert compilations() == 1


def test_one_compilation_for_derived_seeds():
    for step, sample in itertools.product([0, 1, 2**63], repeat=2):
        check(rowseed.derive_seed, torch.tensor([0, -1, 42]), step, sample)
        assert compilations() == 1


def test_the_other_operations():
    logits, settings = (normal(0, ROWS, VOCAB) * 3).bfloat16(), {"top_k": 40, "top_p": 0.9}
    check(rowseed.kept_mask, logits, **settings)
    check(rowseed.filter_logits, logits, **settings)
    check(lambda x: rowseed.sample(x, 1, 2, out=x.new_zeros(ROWS, dtype=torch.int64)), logits)
    drafts = rowseed.sample(logits, 1, [2, 3, 2, 9]).view(2, 2)[:, :1]
    check(rowseed.verify_draft, logits.view(2, 2, VOCAB), drafts, 1, 2)

    history = (normal(1, ROWS, 300).abs() * 40).long() - 1
    bias = {"bias_tokens": history[:, :5], "bias_values": normal(2, ROWS, 5)}
    check(
        rowseed.apply_penalties, logits, history[:, :50], history, repetition=1.3, frequency=0.1, presence=0.3, **bias
    )


def test_several_positions_a_request():
    logits = normal(0, 2, 2, VOCAB) * 3
    check(rowseed.count_kept, logits, top_k=[40, 0], top_p=0.9)
    check(rowseed.kept_tokens, logits, 50, top_k=40, top_p=[0.9, 0.5])


def test_the_operations_that_it_leaves_to_torch():
    logits = normal(0, ROWS, VOCAB) * 3
    check(rowseed.logprobs_with_entropy, logits, logits.argmax(1), mode="filtered", top_p=0.9)
    check(rowseed.audit_tokens, logits, logits.argmax(1), 1, 2, top_k=40)
    check(rowseed.filters.typical, logits, 0.9)


def test_a_step_with_every_stage():
    params = [
        rowseed.SamplingParams(seed=1, top_k=40, typical_p=0.9, repetition_penalty=1.2),
        rowseed.SamplingParams(seed=2, top_p=0.9, dry_multiplier=0.8, dry_allowed_length=1),
        rowseed.SamplingParams(seed=3, top_n_sigma=2.0, xtc_probability=0.5, xtc_threshold=0.05),
        rowseed.SamplingParams(seed=4, dynatemp_range=0.5, no_repeat_ngram_size=2),
    ]
    batches = {device: rowseed.SamplingBatch(params, device) for device in (torch.device("cpu"), DEVICE)}
    logits = normal(0, ROWS, VOCAB) * 3
    history = logits.topk(3).indices.repeat(1, 3)[:, :8]
    check(lambda x, ids: batches[x.device].step(x, ids[:, :3], ids[:, 3:], 8), logits, history)


def test_a_step_s_other_results_from_an_engine_s_table():
    params = [
        rowseed.SamplingParams(seed=1, top_p=0.9, logit_bias={3: 9}, min_tokens=9, end_tokens=[3]),
        rowseed.SamplingParams(seed=2, temperature=0.7, presence_penalty=1.5, logit_bias={7: 4}),
    ]

    def step(method, logits, table, *drafts, **keywords):
        batch = rowseed.SamplingBatch(params[:1] * 2, logits.device)
        batch[1] = params[1]
        history = rowseed.History.by_slot(table, table.new_full((2,), 3))
        return getattr(batch, method)(logits, *drafts, 6, history=history, **keywords)

    logits = normal(0, 2, 2, VOCAB) * 3
    table = logits[:, 0].topk(8).indices
    check(step, "sample_with_logprobs", logits[:, 0], table, top_n=2)
    check(step, "verify_draft", logits, table, step("sample", logits[:, 0], table)[:, None])
    check(step, "processed_logits", logits[:, 0], table)


def test_gradient():
    def gradient(logits, tokens):
        leaf = logits.detach().requires_grad_()
        return torch.autograd.grad(rowseed.logprobs(leaf, tokens, mode="filtered", top_p=0.9).sum(), leaf)

    logits = normal(0, ROWS, VOCAB)
    check(gradient, logits, logits.argmax(1))
    check(gradient, logits.view(2, 2, VOCAB), logits.topk(2).indices.view(2, 2, 2))
