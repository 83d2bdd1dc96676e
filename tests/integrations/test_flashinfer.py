"""FlashInfer's names, beside rowseed's own calls and plain torch."""

import re
from pathlib import Path

import pytest
import torch
from scipy import stats
from support.rows import normal

import rowseed
from rowseed.integrations import flashinfer as sampling
from rowseed.integrations.flashinfer import _draws

LOGITS = normal(6, 50) * 2
PROBS = LOGITS.softmax(1)
NOISE = {"seed": torch.arange(6) + 40, "offset": torch.arange(6) * 3}
K, P = torch.tensor([1, 5, 0, 9, 50, 3], dtype=torch.int32), torch.linspace(0.3, 1, 6)
JOINT = {"filter_apply_order": "joint"}
DRAWS = [
    ("sampling_from_logits", [LOGITS], {}, {}),
    ("sampling_from_logits", [LOGITS], {"temperature": P}, {"temperature": P}),
    ("sampling_from_probs", [PROBS], {}, {}),
    ("top_k_sampling_from_probs", [PROBS, K], {}, {"top_k": K}),
    ("top_p_sampling_from_probs", [PROBS, P], {}, {"top_p": P}),
    ("min_p_sampling_from_probs", [PROBS, 0.4], {}, {"min_p": 0.4}),
    ("top_k_top_p_sampling_from_probs", [PROBS, 4, 0.6], {}, {"top_k": 4, "top_p": 0.6}),
    ("top_k_top_p_sampling_from_probs", [PROBS, 4, 0.6], JOINT, {"top_k": 4, "top_p": 0.6, "filter_order": "joint"}),
    ("top_k_top_p_sampling_from_logits", [LOGITS, K, P], {}, {"top_k": K, "top_p": P}),
    ("top_k_top_p_sampling_from_logits", [LOGITS, 4, P], JOINT, {"top_k": 4, "top_p": P, "filter_order": "joint"}),
]


def fits(tokens, probabilities):
    expected = probabilities.double() / probabilities.double().sum() * len(tokens)
    return stats.chisquare(tokens.bincount(minlength=len(expected)), expected).pvalue > 1e-3


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("name", "arguments", "keywords", "settings"), DRAWS)
def test_a_seed_for_each_row_gives_rowseed_s_tokens(name, arguments, keywords, settings, batch_invariant):
    for step in range(8):
        noise = {**NOISE, "offset": NOISE["offset"] + step}
        tokens = getattr(sampling, name)(*arguments, **keywords, **noise, batch_invariant=batch_invariant)
        assert tokens.dtype == torch.int32
        assert tokens.tolist() == rowseed.sample(LOGITS, **noise, **settings, backend="torch").tolist()


@pytest.mark.parametrize("seed", [5, torch.tensor([5]), torch.tensor([5], dtype=torch.uint64), None], ids=str)
def test_one_seed_or_a_generator_gives_each_row_noise_of_its_own(seed):
    def draw(step):
        noise = {"generator": torch.Generator().manual_seed(step)} if seed is None else {"seed": seed, "offset": step}
        return sampling.sampling_from_probs(row.expand(20_000, -1), **noise)

    row = torch.tensor([0.5, 0.3, 0.2])
    first, pairs = draw(0), torch.outer(row, row).flatten()
    assert (
        torch.equal(first, draw(0)) and fits(first[::2] * 3 + first[1::2], pairs) and fits(first * 3 + draw(1), pairs)
    )


def test_a_generator_moves_on():
    for generator in torch.Generator().manual_seed(0), None:
        first, second = (sampling.sampling_from_logits(torch.zeros(40, 99), generator=generator) for _ in range(2))
        assert not torch.equal(first, second)
    seeded = sampling.sampling_from_logits(LOGITS, generator=torch.Generator(), **NOISE)  # a seed comes first
    assert seeded.tolist() == rowseed.sample(LOGITS, **NOISE).tolist()
    pairs = [sampling.get_seed_and_offset(4, torch.Generator().manual_seed(seed)) for seed in (0, 0, 1)]
    assert pairs[0] == pairs[1] != pairs[2] and {*map(type, pairs[0])} == {int}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_choose_the_row_and_its_filters_but_not_its_seed(dtype, monkeypatch):
    monkeypatch.setattr(_draws, "_GATHERED_AT_ONCE", 200)
    indices = torch.tensor([5, 5, 0, 6, 3, -1], dtype=dtype)
    there, rows = torch.tensor([True, True, True, False, True, False]), indices.clamp(0, 5)
    tokens, valid = sampling.top_k_sampling_from_probs(PROBS, K, indices, **NOISE, return_valid=True)
    assert tokens.dtype == dtype and torch.equal(valid, there)
    assert tokens.tolist() == rowseed.sample(LOGITS[rows], **NOISE, top_k=K[rows]).where(there, 0).tolist()
    assert sampling.sampling_from_probs(PROBS, indices[:0]).shape == (0,)


def test_filters_tell_apart_probabilities_whose_logarithms_tie():
    probs = torch.tensor([1e-5, 1.0000003e-5]).expand(64, 2)
    assert probs[0, 0] < probs[0, 1] and probs.log()[0, 0] == probs.log()[0, 1]
    assert sampling.top_k_sampling_from_probs(probs, 1, seed=0, offset=0).all()
    assert sampling.top_p_renorm_probs(probs, 0.1)[0].tolist() == [0, 1]


def test_a_row_with_nothing_to_draw():
    probs = torch.tensor([[0.0, 0], [0, 1], [torch.nan, torch.nan]])
    for invariant, none in (False, 0), (True, -1):
        noise = {"seed": torch.arange(3), "offset": 0, "batch_invariant": invariant}
        tokens, valid = sampling.sampling_from_probs(probs, return_valid=True, **noise)
        assert (tokens.tolist(), valid.tolist()) == ([none, 1, none], [False, True, False])


def test_a_draw_s_log_probabilities_are_those_of_log_probs_and_log_softmax():
    out, kept_out = torch.empty(6, dtype=torch.int32), torch.empty(6)
    results = {"out": out, "return_logprob": True, "kept_logprob_out": kept_out}
    tokens, whole, kept = sampling.top_k_top_p_sampling_from_logits(LOGITS, K, 0.8, temperature=P, **NOISE, **results)
    assert tokens is out and kept is kept_out
    assert torch.equal(kept, sampling.log_probs(LOGITS, tokens, P, top_k=K, top_p=0.8)) and (kept > whole).all()
    scores, lse = sampling.log_probs(LOGITS, tokens, P, return_lse=True)
    everything = sampling.log_softmax(LOGITS, P, batch_invariant=True)
    assert torch.equal(whole, scores) and torch.equal(whole, everything[torch.arange(6), tokens])
    torch.testing.assert_close(lse, (LOGITS / P[:, None]).logsumexp(1))
    assert sampling.log_probs(LOGITS.view(2, 3, 50), torch.tensor([-1, 50]).expand(2, 3, 2)).isnan().all()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_softmax_and_its_logarithm(batch_invariant):
    logits, wanted = LOGITS.bfloat16().view(2, 3, 50), LOGITS.bfloat16().float().div(P[:, None]).view(2, 3, 50)
    probs = sampling.softmax(logits, P, batch_invariant=batch_invariant)
    torch.testing.assert_close(probs, wanted.softmax(2).to(torch.bfloat16 if batch_invariant else torch.float32))
    torch.testing.assert_close(sampling.log_softmax(logits, P, batch_invariant=batch_invariant), wanted.log_softmax(2))


def test_filtered_rows():
    ranks = PROBS.argsort(1, descending=True).argsort(1)
    in_top_k = ranks < K.where(K > 0, 50)[:, None]
    in_top_p = (PROBS[:, None] * (ranks[:, None] < ranks[..., None])).sum(2) < 0.7
    assert torch.equal(sampling.top_k_mask_logits(LOGITS, K), LOGITS.where(in_top_k, -torch.inf))
    for renormalised, kept in (
        (sampling.top_k_renorm_probs(PROBS, K), in_top_k),
        (sampling.top_p_renorm_probs(PROBS, 0.7), in_top_p),
    ):
        torch.testing.assert_close(renormalised, PROBS * kept / (PROBS * kept).sum(1, keepdim=True))
    assert sampling.top_k_renorm_probs(PROBS.half(), 3).dtype == torch.float16
    assert sampling.top_p_renorm_probs(PROBS.half(), 0.5).dtype == torch.float32


def test_a_chain_of_drafts_follows_the_target_even_if_they_share_its_seed():
    rows, noise = 30_000, {"seed": 3, "offset": 0}
    draft, target = (
        torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6]]),
        torch.tensor([[2.0, 3, 5], [5, 1, 4], [1, 8, 1]]) / 10,
    )
    ids = torch.stack([sampling.sampling_from_probs(draft[n].expand(rows, -1), seed=3, offset=n) for n in range(2)], 1)
    totals = torch.ones(rows, dtype=torch.int32), torch.ones(rows, dtype=torch.int32)
    tokens, passed, kept = sampling.chain_speculative_sampling(
        draft.expand(rows, -1, -1), ids, target.expand(rows, -1, -1), *totals, **noise
    )
    assert tokens.dtype == torch.int32 and passed is totals[0] and torch.equal(kept, (tokens >= 0).sum(1).int())
    assert all(fits(column[column >= 0], target[n]) for n, column in enumerate(tokens.T))
    assert fits(kept - 1, torch.tensor([0.4, 0.6 * 0.3, 0.6 * 0.7]))  # a draft passes with the rows' overlap
    assert fits(passed - 1, torch.tensor([0.4 * 0.3, 0.4 * 0.7 + 0.6 * 0.3, 0.6 * 0.7]))

    for drafts in 0, 2:  # none, and padding
        padding = torch.full((rows, drafts), -1)
        arguments = draft[:drafts].expand(rows, -1, -1), padding, target[: drafts + 1].expand(rows, -1, -1)
        tokens, _, kept = sampling.chain_speculative_sampling(*arguments, **noise)
        assert fits(tokens[:, 0], target[0]) and not kept.any()


def test_softcap_sampling():
    temperature, capped = torch.tensor([0.0, 2.0]), (LOGITS / 3).tanh() * 3
    best, tokens, entropy, probs = sampling.softcap_sampling_from_logits(LOGITS, temperature, torch.tensor([4, 0]), 3)
    assert torch.equal(best, LOGITS.argmax(1)) and torch.equal(tokens[:3], best[:3]) and not entropy[:3].any()
    assert torch.equal(tokens[3:].int(), sampling.sampling_from_logits(capped, temperature=2, seed=4, offset=0)[3:])
    torch.testing.assert_close(probs[3:], (capped[3:] / 2).softmax(1).bfloat16())
    torch.testing.assert_close(entropy[3:], torch.distributions.Categorical(logits=capped[3:] / 2).entropy())
    out = [torch.zeros_like(result) for result in (best, tokens, entropy, probs)]
    assert sampling.softcap_sampling_from_logits(LOGITS, temperature, 4, 3, out=out)[1] is out[1]
    assert torch.equal(out[1], tokens)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed and offset must be given together"),
        ({"seed": 1, "offset": 0, "batch_invariant": True}, "for each of the 6 rows"),
        ({"seed": torch.arange(2), "offset": 0}, "seed must be a number, or a tensor of 6"),
        ({"top_p": P[:1]}, "top_p must be a number, or a tensor of 6"),
        ({"filter_apply_order": "min_p_first"}, "filter_apply_order"),
        ({"probs": PROBS[0]}, "probs must have shape"),
        ({"probs": PROBS * torch.nan, "check_nan": True}, "probs has a NaN"),
        ({"indices": P}, "indices"),
        ({"out": torch.empty(6, dtype=torch.int64)}, "dtype of out"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sampling.top_k_top_p_sampling_from_probs(**{"probs": PROBS, "top_k": 5, "top_p": 0.9, **change})


def test_the_manual_s_example():
    page = (Path(__file__).parents[2] / "docs/flashinfer.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert (names["tokens"].dtype, names["tokens"].shape) == (torch.int32, (4,))
