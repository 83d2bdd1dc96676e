"""`rowseed.jax` gives the known answers, and the bits of the `torch` backend."""

import itertools
import json
import re
import sys

import jax
import pytest
import torch
from jax_support import ROWS, VOCAB, ShapedCases, all_allowed, assert_as_in_torch, in_jax, to_jax, to_torch
from support.cases import DTYPES
from support.rows import normal, peaked
from support.targets import REFERENCE, assert_same

import rowseed.jax
from rowseed._backends import known_rows
from rowseed._backends.reference import stream
from rowseed._cli import check as check_command
from rowseed._cli import main
from rowseed._core import constants
from rowseed._core.batch import MAX_VOCAB
from rowseed.bench.gpu import worker
from rowseed.jax import _known_answers
from rowseed.jax._cut import CANDIDATES
from rowseed.jax._draw import TRIES

TOP_N = CANDIDATES + 6


@pytest.mark.parametrize("longest", [False, pytest.param(True, marks=pytest.mark.whole)])
def test_known_answers(longest):
    for row in known_rows.load()["rows"]:
        if (known_rows.vocab_size(row) == MAX_VOCAB) == longest:
            assert not list(_known_answers.mismatches(row, jax.devices()[0])), row


@pytest.fixture
def one_wrong_row(monkeypatch):
    """Here, and not with the command's own tests, since it shares the known answers' compilations."""
    row = next(row for row in known_rows.load()["rows"] if row["kept"] > 1)
    wrong = {**row, "seed": row["seed"] + 1, "kept": 1, "logprobs": {**row["logprobs"], "raw": ["-0x1p0"] * 3}}
    monkeypatch.setattr(known_rows, "load", lambda: {"rows": [row, wrong]})
    monkeypatch.setattr(check_command, "_torch_targets", list)


def test_check_reports_each_wrong_answer(one_wrong_row, capsys):
    assert main(["check"]) == 1
    assert re.search(r"^jax on cpu +FAILED, 3 faults\n +row 2: tokens are", capsys.readouterr().out, re.MULTILINE)


def test_check_says_why_jax_cannot_run(one_wrong_row, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rowseed.jax._known_answers", None)
    assert main(["check"]) == 0
    assert re.search("^jax +cannot run: ", capsys.readouterr().out, re.MULTILINE)


def test_the_gpu_report_counts_a_wrong_answer(one_wrong_row, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    worker.main(["answers-jax", "--rehearsal"])
    figures = json.loads((tmp_path / "answers-jax.json").read_text())["tables"][0]["rows"][0]["figures"]
    assert (figures["right"]["value"], figures["faults"]["value"]) == (1, 1)


def check_sample(cases):
    *arguments, settings = cases.call()
    assert_as_in_torch("sample", *arguments, **settings)


def check_filtered_draw(cases, modes=("filtered",)):
    *arguments, settings = cases.call()
    top_n = min(TOP_N, cases.vocab)
    assert_as_in_torch("sample_with_logprobs", *arguments, mode=cases.pick(modes), top_n=top_n, **settings)


def check_unfiltered_draw(cases):
    check_filtered_draw(cases, ("raw", "scaled"))


def check_filtered_gradient(cases, modes=("filtered",), positions=()):
    logits, _, _, settings = cases.call(*positions)
    best = logits.float().nan_to_num(-1e9).argmax(-1, keepdim=True)  # a random id is seldom kept
    tokens = torch.cat([best, cases.ids(*logits.shape[:-1], 1).long()], -1)  # two terms have one sum in any order
    upstream, mode, leaf = cases.normal(*tokens.shape), cases.pick(modes), logits.detach().requires_grad_()
    expected = REFERENCE.logprobs(leaf, tokens, mode=mode, **settings)
    values, backward = jax.vjp(lambda x: in_jax("logprobs", x, tokens, mode=mode, **settings), to_jax(logits))
    got = [to_torch(array) for array in (values, *backward(to_jax(upstream)))]
    assert_same(got, [expected.detach(), *torch.autograd.grad(expected, leaf, upstream)])


def check_unfiltered_gradient(cases):
    check_filtered_gradient(cases, ("raw", "scaled"), (2,))


CHECKS = check_sample, check_filtered_draw, check_unfiltered_draw, check_filtered_gradient, check_unfiltered_gradient
SHAPES = [
    (check_sample, VOCAB, torch.float32),
    (check_filtered_draw, VOCAB, torch.float32),
    (check_unfiltered_gradient, 100, torch.float32),
    pytest.param(check_unfiltered_draw, 33, torch.bfloat16, marks=pytest.mark.whole),
    pytest.param(check_unfiltered_gradient, 31, torch.float16, marks=pytest.mark.whole),
    pytest.param(check_filtered_gradient, 2049, torch.bfloat16, marks=pytest.mark.whole),
    *(
        pytest.param(check, vocab, dtype, marks=pytest.mark.whole)
        for (vocab, check), dtype in zip(itertools.product([1, 64, 50257], CHECKS), itertools.cycle(DTYPES))
    ),
]


@pytest.mark.parametrize(("check", "vocab", "dtype"), SHAPES, ids=lambda value: getattr(value, "__name__", str(value)))
def test_random_calls_with_one_compilation_for_every_form_of_the_settings(check, vocab, dtype, pytestconfig, caplog):
    for number in range(200 if pytestconfig.option.whole and vocab <= VOCAB else 40):
        try:
            with jax.log_compiles():
                check(ShapedCases(number, vocab, dtype))
        except AssertionError as error:
            raise AssertionError(f"case {number}: {error}") from error
    compiled = re.findall(r"Compiling jit\((?:sample|logprobs)", caplog.text)
    assert len(compiled) == (2 if "gradient" in check.__name__ else 1)


def assert_same_draws(logits, seed, offset, **settings):
    settings["allowed"] = all_allowed(logits)
    assert_as_in_torch("sample", logits, seed, offset, **settings)
    assert_as_in_torch("sample_with_logprobs", logits, seed, offset, mode="filtered", top_n=TOP_N, **settings)


def noise_of(seeds):
    return stream.noise(seeds[:, None], torch.zeros(ROWS, 1, dtype=torch.int64), 0, VOCAB)


def test_rows_whose_race_takes_every_turn():
    """Each block has one live token, whose logit all but cancels its noise. So each bound stays above each score."""
    seeds = torch.arange(ROWS)
    logits = normal(ROWS, VOCAB) * 1e-3 - noise_of(seeds) / constants.UNITS_PER_NAT
    assert_same_draws(logits.masked_fill(torch.arange(VOCAB) % 32 != 5, -torch.inf), seeds, 0)


def test_rows_whose_top_p_refuses_every_winner():
    """The logits are nearly equal, and fall as the noise rises. So each winner is the last token still in the race."""
    seeds = torch.arange(ROWS)
    logits = noise_of(seeds).argsort().argsort() * -1e-9
    top_p = [1 - refusals / VOCAB for refusals in (1, TRIES - 1, TRIES, TRIES + 1, VOCAB // 2, VOCAB - 9)]
    assert_same_draws(logits, seeds, 0, top_p=top_p)


@pytest.mark.parametrize("order", ["top_k_first", "min_p_first", "joint"])
def test_cuts_among_ties_on_both_sides_of_the_candidates(order):
    top_k = [CANDIDATES - 1, CANDIDATES, CANDIDATES + 1, 1000, VOCAB - 1, 0]
    for logits in normal(ROWS, VOCAB).round(), torch.zeros(ROWS, VOCAB), peaked(ROWS, VOCAB).round():
        for top_p, min_p in (1.0, 0.0), (0.97, 0.0), (0.6, 0.02):
            assert_same_draws(logits, range(ROWS), 3, top_k=top_k, top_p=top_p, min_p=min_p, filter_order=order)


def test_subnormal_logits_keep_their_order_and_subnormal_settings_their_sign():
    logits = torch.randint(-99, 99, (ROWS, VOCAB), generator=torch.Generator().manual_seed(0)) * 1e-42
    tiny = torch.eye(ROWS) * -1e-40
    settings = {"temperature": tiny[0] + (torch.arange(ROWS) > 0), "top_p": tiny[1], "min_p": tiny[2]}
    assert_same_draws(logits, 1, 2, top_k=[1, 2, 50, 64, 100, 0], top_p=0.5)
    assert_same_draws(logits, 1, 2, **settings)


@pytest.mark.whole
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (ROWS, torch.bfloat16)])
def test_inside_a_larger_graph_with_constant_settings(rows, dtype):
    """There XLA can fold the settings, drop the logits' rounding, and fuse the gradient's product with its sum."""
    settings = {"mode": "filtered", "temperature": 0.7, "top_k": 200, "top_p": 0.9}

    @jax.jit
    def step(hidden, seed):
        logits = (hidden * 3).astype(str(dtype).removeprefix("torch."))
        drawn = rowseed.jax.sample_with_logprobs(logits, seed, 5, **settings)
        grad = jax.grad(lambda x: (rowseed.jax.logprobs(x, drawn.tokens, **settings) * 0.3).sum())(logits)
        return drawn.tokens, drawn.logprobs, grad

    for seed in range(40):
        hidden = normal(rows, 1000, seed=seed)
        leaf = (hidden * 3).to(dtype).requires_grad_()
        drawn = REFERENCE.sample_with_logprobs(leaf, seed, 5, **settings)
        [grad] = torch.autograd.grad((REFERENCE.logprobs(leaf, drawn.tokens, **settings) * 0.3).sum(), leaf)
        assert_same(list(map(to_torch, step(hidden.numpy(), seed))), [drawn.tokens, drawn.logprobs, grad])
