"""`logprobs_with_entropy`, and the forms of the kept set that a trainer uses."""

import math

import pytest
import torch
from support.rows import log, normal, peaked, real
from support.targets import assert_same

import rowseed
from rowseed._core.batch import MODES

SETTINGS = {"temperature": 0.8, "top_k": 200, "top_p": 0.95}


def in_float64(logits, tokens, mode):
    scaled = logits.double() / (1 if mode == "raw" else torch.tensor(0.8).item())
    dropped = rowseed.filter_logits(logits, **SETTINGS).isinf() & (mode == "filtered")
    logprobs = scaled.masked_fill(dropped, -math.inf).log_softmax(-1)
    return logprobs.gather(-1, tokens[..., None])[..., 0], -(logprobs.exp() * logprobs.masked_fill(dropped, 0)).sum(-1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["real", "flat"])
def test_the_entropy_and_both_gradients_are_float64_s(mode, kind):
    logits = (real() if kind == "real" else normal(3, 151_936)).clone().requires_grad_()
    tokens = rowseed.sample(logits, 1, 0, **SETTINGS)
    ours, wanted = (
        rowseed.logprobs_with_entropy(logits, tokens, mode=mode, **SETTINGS),
        in_float64(logits, tokens, mode),
    )
    assert (ours.entropy - wanted[1]).abs().max() < 1e-5
    for a, b in (1, 0), (0, 1), (0.3, -2):
        got, exact = (
            torch.autograd.grad((a * scores + b * entropy).sum(), logits, retain_graph=True)
            for scores, entropy in ((ours.logprobs, ours.entropy), wanted)
        )
        torch.testing.assert_close(got, exact, rtol=1e-3, atol=2e-6)


def test_a_row_with_no_token_has_nan_unless_it_is_padding_and_spoils_no_gradient():
    logits = torch.cat([log(0.5, 0.5), log(0.5, 0.5), torch.full((2, 2), math.nan), log(1.0, 0.0)]).requires_grad_()
    result = rowseed.logprobs_with_entropy(logits, torch.tensor([0, -100, 0, -100, 0]))
    torch.testing.assert_close(result.entropy, torch.tensor([math.log(2)] * 2 + [math.nan, 0, 0]), equal_nan=True)
    result.entropy.square().sum().backward()
    assert logits.grad.abs().max() < 1e-6


@pytest.mark.parametrize(
    "way",
    [
        torch.func.grad,
        lambda f: lambda x: torch.autograd.functional.vjp(torch.compile(f, backend="aot_eager", fullgraph=True), x)[1],
    ],
)
def test_the_entropy_s_gradient_under_transforms(way):
    def entropy(logits):
        return rowseed.logprobs_with_entropy(logits, torch.tensor([1, 2])).entropy.sum()

    assert_same(way(entropy)(normal(2, 9)), torch.autograd.functional.jacobian(entropy, normal(2, 9)))


def through_a_head(logits, tokens, **keywords):
    return rowseed.linear_logprobs(logits, torch.eye(9), tokens, **keywords)


@pytest.mark.parametrize("function", [rowseed.logprobs, rowseed.logprobs_with_entropy, through_a_head])
def test_a_setting_with_no_mode_is_refused(function):
    arguments = normal(2, 9), torch.tensor([1, 2])
    for call in function, torch.compile(function, backend="eager"):
        with pytest.raises(ValueError, match="temperature, top_k needs a mode"):
            call(*arguments, temperature=0.5, top_k=torch.tensor(3))
    assert_same(function(*arguments, temperature=0.5, mode="raw"), function(*arguments, temperature=1))


def test_kept_tokens_lists_a_set_best_first_or_not_at_all():
    logits = torch.tensor([[1.0, 3, 2, 3]] * 4 + [[math.nan] * 4])
    listed = rowseed.kept_tokens(logits, 3, top_k=[1, 3, 4, 2, 2])
    assert listed.dtype == torch.int32
    assert listed.tolist() == [[1, -1, -1], [1, 3, 2], [-1] * 3, [1, 3, -1], [-1] * 3]
    assert rowseed.kept_tokens(logits[:1], 6).tolist() == [[1, 3, 2, 0, -1, -1]]
    assert rowseed.kept_tokens(logits[:1], 4).tolist() == [[1, 3, 2, 0]]
    with pytest.raises(ValueError, match="width must be between 1 and"):
        rowseed.kept_tokens(logits, 0)


@pytest.mark.parametrize("name", ["count_kept", "kept_mask", "filter_logits", "kept_tokens"])
def test_positions_are_rows_that_share_their_request_s_settings(name):
    logits, allowed = peaked(8, 100).view(2, 4, 100)[:, 1:], normal(2, 3, 100) > 0

    def call(logits, allowed):
        return getattr(rowseed, name)(logits, *[20] * (name == "kept_tokens"), top_k=[3, 15], allowed=allowed)

    assert_same(call(logits, allowed), torch.stack([call(logits[:, t], allowed[:, t]) for t in range(3)], 1))
    assert rowseed.kept_mask(logits[:0]).shape == (0, 3, 4) and rowseed.kept_tokens(logits[:, :0], 5).shape == (2, 0, 5)


@pytest.mark.parametrize("vocab", [1, 31, 32, 1001])
def test_a_boolean_mask_is_a_mask(vocab):
    logits, allowed = normal(4, vocab), normal(vocab, 4, seed=1).T > 0
    assert_same(rowseed.filter_logits(logits, allowed=allowed), logits.masked_fill(~allowed, -math.inf))
    with pytest.raises(ValueError, match=rf"allowed must have shape \[4, {vocab}\]"):
        rowseed.sample(logits, 0, 0, allowed=torch.ones(4, vocab + 1, dtype=torch.bool))
