"""No bound or margin drops a token that counts: over whole domains, and on rows built to sit on a boundary."""

import math
import subprocess

import native
import pytest
import torch
from support import rows
from support.cases import DTYPES
from support.targets import REFERENCE, assert_same

from rowseed import SamplingParams
from rowseed._backends.reference import stream


def compare(target, operation, *arguments, **settings):
    got, expected = (getattr(backend, operation)(*arguments, **settings) for backend in (target, REFERENCE))
    assert_same(got, expected)
    return got


def test_the_bounds_hold_for_every_word_gap_and_float(pytestconfig):
    stride = 1 if pytestconfig.option.whole else 13
    command = [native.program("bounds", "-O3", "-march=native"), str(stride)]
    report = subprocess.check_output(command, text=True).splitlines()
    assert f"noise bounds: {2**32 // stride} 0" in report
    assert [line for line in report if not line.endswith(" 0")] == []


@pytest.mark.parametrize(("temperature", "base"), [(1.0, 0), (0.95, 12), (1e-3, 0.01), (2.0**24, 0), (1.0, -100)])
def test_a_race_in_which_every_token_all_but_ties(tuned, temperature, base):
    """Each logit cancels its token's noise, so roundings decide the race, and then ids."""
    seeds, vocab = torch.arange(2 if tuned.simulated else 24), 3000
    noise = stream.noise(seeds[:, None], torch.zeros_like(seeds)[:, None], 0, vocab)
    scale = stream.scale(torch.tensor(temperature)).double()
    logits = (base + (noise.amin(1, keepdim=True) - noise) / scale).float()
    scores = stream.height(logits, scale.float()) + noise
    assert (scores.amax(1) - scores.amin(1)).max() < 600
    compare(tuned, "sample", logits, seeds, 0, temperature=temperature)


def unlikely_winners(logits, count, least_rank):
    drawn = REFERENCE.sample_with_logprobs(logits.expand(60, -1), range(60), 0)
    seeds = (drawn.ranks > least_rank).nonzero()[:count, 0].tolist()
    assert seeds
    return [(seed, drawn.tokens[seed], drawn.ranks[seed].item()) for seed in seeds]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", [{}, {"top_k": 100, "filter_order": "joint"}], ids=str)
def test_top_p_on_either_side_of_the_winner(tuned, dtype, order):
    """Estimated sums must not decide what only the exact ones can."""
    logits = rows.peaked(1, 3000).to(dtype)
    shares = logits[0].double().softmax(0).sort(descending=True).values
    for seed, token, rank in unlikely_winners(logits, 1 if tuned.simulated else 3, 3):
        top_p = (math.floor(shares[: rank - 1].sum() * 2**20) + torch.arange(-1, 5)) / 2**20
        tokens = compare(tuned, "sample", logits.expand(6, -1), seed, 0, top_p=top_p, **order)
        assert tokens[0] != token and (tokens[-1] == token or rank > order.get("top_k", rank))


def test_top_p_whose_threshold_is_a_token_s_sum_to_the_bit(tuned):
    top_p = [0.5, 0.5 + 2**-20, 0.5 + 2**-19]
    assert tuned.count_kept(torch.zeros(3, 8), top_p=top_p).tolist() == [4, 4, 5]
    seeds = 6 if tuned.simulated else 200
    compare(tuned, "sample", torch.zeros(2 * seeds, 8), [*range(seeds)] * 2, 0, top_p=sorted(top_p[1:] * seeds))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_top_k_on_either_side_of_the_winner(tuned, dtype):
    logits = rows.normal(1, 5000).to(dtype)
    for seed, token, rank in unlikely_winners(logits, 1 if tuned.simulated else 5, 1100):
        tokens = compare(tuned, "sample", logits.expand(2, -1), seed, 0, top_k=[rank - 1, rank])
        assert (tokens == token).tolist() == [False, True]


@pytest.mark.parametrize("min_p", [1.0, 0.3, 1e-4, 1e-11])
def test_min_p_among_neighbouring_floats(tuned, min_p):
    edge = torch.tensor(3 + 0.7 * math.log(min_p)).view(torch.int32)
    steps = torch.arange(-400, 400, dtype=torch.int32) * (1 if min_p > 1e-6 else 1000)
    logits = torch.cat([(edge + steps).view(torch.float32).clamp(max=3), torch.tensor([3.0])])[None]
    assert 1 < compare(tuned, "count_kept", logits, temperature=0.7, min_p=min_p) < 800


@pytest.mark.parametrize("top_k", [1, 2, 31, 32, 33, 127, 128, 129, 200, 201, 512, 513, 1024, 1025])
def test_top_k_whose_tokens_crowd_into_few_blocks_or_tie_across_many(tuned, top_k):
    ids = torch.arange(4100.0)
    logits = torch.stack([ids, (ids % 32 == 31).float(), ids // 32 % 3])
    compare(tuned, "count_kept" if tuned.name == "cuda" else "kept_mask", logits, top_k=top_k, top_p=0.999)


@pytest.mark.parametrize("name", ["epsilon_cutoff", "eta_cutoff", "xtc_threshold"])
def test_an_edge_that_the_total_weight_sets_on_either_side_of_the_winner(tuned, name):
    """Each row moves the edge a little further over the winner: first by more than a bound's slack, then by less."""
    logits, none = rows.peaked(1, 3000), torch.zeros(9, 0, dtype=torch.int64)
    shares = logits[0].double().softmax(0)
    entropy = -(shares * shares.log()).sum()
    for seed, token, rank in unlikely_winners(logits, 1 if tuned.simulated else 4, 3):
        edge = shares.sort(descending=True).values[rank] if name == "xtc_threshold" else shares[token]
        if name == "eta_cutoff":
            edge = max(edge, (edge * entropy.exp()) ** 2)
        edges = (edge * (1 + torch.tensor([-0.1, -0.02, -3e-3, -2e-5, 0, 2e-5, 3e-3, 0.02, 0.1]))).clamp(max=1).tolist()
        params = [SamplingParams(seed=seed, xtc_probability=float(name[0] == "x"), **{name: each}) for each in edges]
        tokens = compare(tuned, "step", params, logits.expand(9, -1), none, none, 0)
        assert (tokens[0] == token) != (tokens[-1] == token)


@pytest.fixture
def unsimulated(tuned):
    if tuned.simulated:
        pytest.skip("only the CPU's kernels put bounds on this sampler")
    return tuned


def tokens_of(target, logits, *settings):
    """One step of one row, under each of the settings."""
    params, none = [SamplingParams(**each) for each in settings], torch.zeros(len(settings), 0, dtype=torch.int64)
    return compare(target, "step", params, logits.expand(len(settings), -1), none, none, 0)


def test_typical_on_either_side_of_the_winner(unsimulated):
    """The winners are on both sides of the mean. Each row's mass reaches a little further towards its winner."""
    logits = rows.normal(1, 3000) * 2
    shares = logits[0].double().softmax(0)
    rises = logits[0] - (shares * logits[0]).sum()
    drawn = REFERENCE.sample(logits.expand(60, -1), range(60), 0)
    for side in -1, 1:
        for seed in (side * rises[drawn] > 1.2).nonzero()[:8, 0].tolist():
            nearer = shares[rises.abs() < rises[drawn[seed]].abs()].sum()
            masses = (nearer + torch.tensor([-0.02, -6e-3, -2e-3, -2e-5, 2e-5, 6e-3, 0.03, 0.1])).clamp(max=0.99999)
            tokens = tokens_of(unsimulated, logits, *({"seed": seed, "typical_p": mass} for mass in masses.tolist()))
            assert (tokens == drawn[seed]).tolist() == [False] * 4 + [True] * 4


@pytest.mark.parametrize("filters", [{}, {"top_k": 200, "min_p": 0.02}], ids=str)
def test_a_dynamic_temperature_on_either_side_of_a_change_of_winner(unsimulated, filters):
    """Each turn closes in on a temperature at which another token wins, or at which min-p lets one in."""
    logits = rows.normal(1, 1000) * 2
    changes = 0
    for seed in range(6):
        low, high = 0.55, 4.0
        for _ in range(4):
            middles = torch.linspace(low, high, 8).tolist()
            settings = ({"seed": seed, "temperature": each, "dynatemp_range": 0.5, **filters} for each in middles)
            tokens = tokens_of(unsimulated, logits, *settings)
            first = tokens.diff().ne(0).int().argmax()
            low, high = middles[first : first + 2]
        changes += tokens[0] != tokens[-1]
    assert changes >= 3


def test_a_dynamic_temperature_at_which_rounding_picks_the_winner(unsimulated):
    """The heights are so large that they round by more than the two scores differ, anew at each temperature."""
    seeds = torch.arange(200)
    noise = stream.noise(seeds[:, None], torch.zeros_like(seeds)[:, None], 0, 2)
    logits = (2000 - (noise - noise.amax(1, keepdim=True)) / stream.scale(torch.tensor(1.0)).double()).float()
    params, none = [SamplingParams(seed=seed, dynatemp_range=2e-5) for seed in seeds.tolist()], noise[:, :0]
    compare(unsimulated, "step", params, logits, none, none, 0)
