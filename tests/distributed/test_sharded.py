"""Sharded calls over gloo give every rank the bits that the `torch` backend gives on whole rows."""

import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.cases import DTYPES, Cases
from support.targets import NAMES, REFERENCE, Target, assert_same
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import rowseed
from rowseed._backends import known_rows
from rowseed._backends.reference.order import NO_KEY
from rowseed._backends.shard_protocol import choose_for_shard
from rowseed._core.batch import MODES, Batch
from rowseed._core.settings import DEFAULTS, FILTER_ORDERS
from rowseed.distributed import VocabShard, logprobs_sharded, sample_sharded

CPU = Target("cpu", torch.device("cpu"), False)


@pytest.fixture(params=[name for name in NAMES if name != "cuda"])
def backend(request):
    return Target.or_skip(request.param)


def even_slices(vocab, size):
    return list(itertools.pairwise(vocab * rank // size for rank in range(size + 1)))


def awkward_slices(cases, size):
    """Uneven, off block boundaries, in any order of ranks, some empty and some with padding."""
    end = cases.vocab + cases.pick([0, 0, 1, 45])
    edges = [cases.pick([0, 1, 32, cases.vocab, *[cases.random.randint(0, end)] * 8]) for _ in range(size - 1)]
    slices = list(itertools.pairwise(sorted([0, end, *(min(edge, end) for edge in edges)])))
    cases.random.shuffle(slices)
    return slices


def own_part(group, logits, slices):
    """This rank's shard and columns. The padding would win if it were read."""
    start, stop = slices[dist.get_rank(group)]
    vocab = logits.shape[-1]
    padded = torch.nn.functional.pad(logits, (0, stop - vocab), value=math.inf) if stop > vocab else logits
    return VocabShard(start, stop, vocab, group), padded[..., start:stop]


def draw(group, backend, logits, slices, seed, offset, settings):
    shard, local = own_part(group, logits, slices)
    local, seed, offset, settings = _pytree.tree_map(Target.or_skip(backend).put, (local, seed, offset, settings))
    return sample_sharded(local, shard, seed, offset, backend=backend, **settings).cpu()


def score(group, backend, logits, slices, tokens, upstream, settings):
    shard, local = own_part(group, logits, slices)
    local, tokens, upstream, settings = _pytree.tree_map(
        Target.or_skip(backend).put, (local, tokens, upstream, settings)
    )
    leaf = local.detach().requires_grad_()
    values = logprobs_sharded(leaf, shard, tokens, backend=backend, **settings)
    return values.detach().cpu(), torch.autograd.grad(values, leaf, upstream)[0].cpu()


def check_draw(ranks, backend, logits, slices, seed, offset, settings, expected=None):
    if expected is None:
        whole = {name: value for name, value in settings.items() if name != "max_top_k"}
        expected = REFERENCE.sample(logits, seed, offset, **whole)
    for tokens in ranks.run(len(slices), draw, backend.name, logits, slices, seed, offset, settings):
        assert_same(tokens, expected)


def check_score(ranks, backend, logits, slices, tokens, upstream, settings):
    leaf = logits.detach().requires_grad_()
    values = REFERENCE.logprobs(leaf, tokens, **{k: v for k, v in settings.items() if k != "max_top_k"})
    grad = torch.nn.functional.pad(torch.autograd.grad(values, leaf, upstream)[0], (0, 100))
    results = ranks.run(len(slices), score, backend.name, logits, slices, tokens, upstream, settings)
    for (start, stop), result in zip(slices, results, strict=True):
        assert_same(result, (values.detach(), grad[..., start:stop]))


def bound_top_k(cases, settings):
    """Sometimes gives every row a top-k that `max_top_k` bounds."""
    if cases.chance(0.25):
        bound = cases.pick([1, 7, 128, 129])
        tables = (len(v) for k, v in settings.items() if k not in ("allowed", "index") and hasattr(v, "__len__"))
        if "index" not in settings:
            settings.update(top_k=cases.integers(1, bound + 1, next(tables, cases.rows)), max_top_k=bound)


def random_cases(backend, count):
    for number in range(count // 12 if backend.simulated else count):
        cases = Cases(number + 1000 * len(backend.name), 2049 if backend.simulated or number % 8 else 70001)
        yield number, cases, awkward_slices(cases, cases.pick([1, 2, 2, 2, 3, 3, 3]))


def test_random_draws(ranks, backend):
    for number, cases, slices in random_cases(backend, 120):
        logits, seed, offset, settings = cases.call()
        bound_top_k(cases, settings)
        try:
            check_draw(ranks, backend, logits, slices, seed, offset, settings)
        except AssertionError as error:
            raise AssertionError(f"case {number}, slices {slices}: {error}") from error


def test_random_logprobs_and_gradients(ranks, backend):
    for number, cases, slices in random_cases(backend, 84):
        logits, _, _, settings = cases.call(*cases.pick([(), (), (2,)]))
        bound_top_k(cases, settings)
        tokens = cases.ids(*logits.shape[:-1], *cases.pick([(), (4,)]))
        if tokens.dim() < logits.dim():
            tokens = logits.float().nan_to_num(-1e9).argmax(-1)  # a random id is seldom kept
        upstream = cases.normal(*tokens.shape)
        if backend.device.type != "cpu":
            upstream *= torch.arange(tokens.shape[-1]) == 0  # devices add floats in different orders
        settings["mode"] = cases.pick([*MODES, "filtered", "filtered"])
        try:
            check_score(ranks, backend, logits, slices, tokens, upstream, settings)
        except AssertionError as error:
            raise AssertionError(f"case {number}, slices {slices}: {error}") from error


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("max_top_k", [None, 100])
def test_a_cut_among_ties_that_span_the_ranks(ranks, backend, dtype, max_top_k):
    """Scoring every token shows the whole kept set. The filters stop on the same few levels, of both signs."""
    grid = list(itertools.product([3, 30, 45, 80], [0.2, 0.6, 0.97, 1.0], [0.0, 0.3], range(3)))
    grid = grid[:: 17 if backend.simulated else 1]
    names = "top_k", "top_p", "min_p", "filter_order"
    settings = dict(zip(names, map(torch.tensor, zip(*grid, strict=True)), strict=True), max_top_k=max_top_k)
    logits = (Cases(0).integers(-2, 2, len(grid), 90) * 0.51).to(dtype)
    slices, tokens = [(61, 90), (0, 29), (29, 61)], torch.arange(90).expand(len(grid), -1)
    upstream = (tokens == 40).float()
    check_score(ranks, backend, logits, slices, tokens, upstream, dict(settings, mode="filtered"))
    check_draw(ranks, backend, logits, slices, 7, torch.arange(len(grid)), settings)


def test_ties_go_by_id_in_a_long_slice(ranks, backend):
    """A kernel may list its blocks in another order than that of their ids."""
    ties = torch.arange(300) * 131
    logits = torch.full((1, 40_000), -5.0, dtype=torch.bfloat16).index_fill(1, ties, 0)
    settings = {"top_k": 200, "mode": "filtered"}
    check_score(ranks, backend, logits, [(0, 40_000)], ties[None], (ties[None] == 0).float(), settings)


@pytest.mark.parametrize("values", [4096, 4097])
def test_a_slice_with_as_many_values_as_a_census_holds_and_one_more(ranks, backend, values):
    """The first slice has them, with dead tokens and a run of equal ones in whole tiles, and the second has few."""
    if "cpu" not in backend.name:
        pytest.skip("only the CPU's kernels take a census")
    codes = torch.arange(values - 2) // 2 + 0x3880 - torch.arange(values - 2) % 2 * 0x8000
    own = torch.cat([codes.short().view(torch.bfloat16), torch.tensor([0, -0.0, math.nan, -math.inf]).bfloat16()])
    own = torch.cat([own, own[-50:].repeat(60)])
    row = torch.cat([own[torch.randperm(len(own), generator=Cases(0).generator)], own[-50:].repeat(20)])
    grid = list(itertools.product([0, 200, 5000], [0.3, 0.999, 1.0], range(3)))
    names = "top_k", "top_p", "filter_order"
    settings = dict(zip(names, map(torch.tensor, zip(*grid, strict=True)), strict=True), min_p=1e-3, mode="filtered")
    logits, tokens = row.repeat(len(grid), 1), torch.arange(len(row)).expand(len(grid), -1)
    check_score(ranks, backend, logits, [(0, len(own)), (len(own), len(row))], tokens, (tokens == 9).float(), settings)


def test_greedy_rows_with_no_filter(ranks, backend):
    """One collective has to rank slices that are greedy on their own against slices that are not."""
    rows = [
        [1, 2, 2, 1],
        [3e20, 1, 4e20, 0],
        [0, 1e20, 5, math.inf],
        [-3e20, -2e20, -1e20, -1e20],
        [-1e20, -1e20, 0, 0],
    ]
    logits = torch.tensor([*rows, [0, -0.0, -0.0, 0], [-2, -3, -1, -1]]).repeat(2, 1)
    temperature = torch.tensor([0.0, 1.0]).repeat_interleave(len(logits) // 2)
    check_draw(ranks, backend, logits, [(2, 4), (0, 2)], 1, torch.arange(len(logits)), {"temperature": temperature})


def test_known_answers(ranks):
    for row in known_rows.load()["rows"]:
        vocab, draws = known_rows.vocab_size(row), len(row["tokens"])
        if vocab <= 50257:
            logits = known_rows.row_logits(row).expand(draws, -1)
            offsets = [(row["offset"] + step) % 2**64 for step in range(draws)]
            settings = known_rows.row_settings(row, draws, logits.device)
            expected = torch.tensor(row["tokens"])
            check_draw(ranks, CPU, logits, even_slices(vocab, 3), row["seed"], offsets, settings, expected)


@pytest.mark.parametrize("max_top_k", [5, 500])
def test_a_broken_promise_costs_only_that_row(ranks, max_top_k):
    logits = Cases(0).normal(6, 1000)
    logits[5, 700] = math.inf
    settings = {"top_k": [1, max_top_k, max_top_k + 1, 0, 0, 0], "temperature": [1, 1, 1, 1, 0, 1]}
    broken = torch.tensor([False, False, True, True, False, False])
    expected = rowseed.sample(logits, 3, range(6), **settings).masked_fill(broken, rowseed.NO_TOKEN)
    settings["max_top_k"] = max_top_k
    slices = even_slices(1000, 2)
    check_draw(ranks, CPU, logits, slices, 3, list(range(6)), settings, expected)
    for mode in MODES:
        arguments = CPU.name, logits, slices, logits.argmax(1), torch.ones(6), dict(settings, mode=mode)
        for values, grad in ranks.run(2, score, *arguments):
            assert torch.equal(values.isnan(), broken)
            assert not grad[broken].any()


def disagreeing(group, backend, route, name):
    """The last rank has another value for one argument, in the odd rows."""
    rows, differs = 8, torch.arange(8) % 2 * (dist.get_rank(group) == dist.get_world_size(group) - 1)
    logits = Cases(0).normal(rows, 90)
    shard, local = own_part(group, logits, even_slices(90, dist.get_world_size(group)))
    given = {
        "seed": torch.arange(rows),
        "offset": torch.arange(rows),
        "temperature": 1 + torch.arange(rows) / 8,
        **route,
    }
    given |= {"allowed": torch.full((rows, 3), -2, dtype=torch.int32), "index": torch.arange(rows), "mode": "filtered"}
    given |= {"tokens": logits[:, 1:32].argmax(1) + 1, "backend": backend}

    def results(sample, logprobs, *first):
        drawn = sample(*first, **{key: it for key, it in given.items() if key not in ("tokens", "mode")})
        return drawn, logprobs(*first, **{key: it for key, it in given.items() if key not in ("seed", "offset")})

    tokens, scores = results(rowseed.sample, rowseed.logprobs, logits)
    given[name] = given[name] - (differs[:, None].int() if name == "allowed" else differs)
    odd = torch.arange(rows) % 2 == 1
    tokens[odd & (name != "tokens")], scores[odd & (name not in ("seed", "offset"))] = rowseed.NO_TOKEN, math.nan
    assert_same(results(sample_sharded, logprobs_sharded, local, shard), (tokens, scores))


@pytest.mark.parametrize("name", ["seed", "offset", "temperature", "allowed", "index", "tokens"])
@pytest.mark.parametrize("route", [{}, {"top_k": 5}, {"top_p": 0.9}], ids=str)
def test_a_row_on_which_the_ranks_disagree_has_no_token(ranks, route, name):
    ranks.run(3, disagreeing, "cpu", route, name)
    ranks.run(2, disagreeing, "torch", route, name)


@pytest.mark.parametrize("for_largest", [False, True])
def test_every_backend_seals_and_unseals_as_the_reference_does(backend, for_largest):
    rows, width = 4, 2 if for_largest else 256
    numbers = torch.randint(-(2**63), 2**63 - 1, (2 * rows, 300), generator=torch.Generator().manual_seed(0))
    settings = DEFAULTS | {"seed": numbers[:5, 0], "offset": numbers[:rows, 1].int(), "top_p": 0.9, "top_k": -1}
    settings["temperature"] = torch.linspace(-1, 1, 5).half()
    lists = numbers.view(rows, 2, 300)
    batch = Batch(torch.zeros(rows, 2, 64), settings, lists.int(), torch.tensor([4, -1, 0, 5]), 5, scored=lists.short())

    def results(target):
        local, own = choose_for_shard(target.name, _pytree.tree_map(target.put, batch)), target.put(numbers[:, :width])
        local.seal(own.contiguous(), 7, for_largest, message := own.new_empty(2 * rows, width + 1))
        messages = message.repeat(1 if for_largest else 3, 1, 1)
        messages[-1, 1, -1] += 1
        local.unseal(messages, for_largest, entries := own.new_empty(len(messages), *own.shape))
        return message.cpu(), entries.cpu()

    expected = results(REFERENCE)
    assert (expected[1] == NO_KEY).all(2).all(0).tolist() == [row == 1 for row in range(2 * rows)]
    assert_same(results(backend), expected)


def with_own_scalars(group):
    logits, rank = Cases(0).normal(4, 90), dist.get_rank(group)
    shard, local = own_part(group, logits, even_slices(90, 2))
    for seed, settings in (rowseed.SamplingParams().seed, {}), (1, {"top_p": 0.9 - rank / 10}):
        assert sample_sharded(local, shard, seed, 0, **settings).tolist() == [rowseed.NO_TOKEN] * 4
    assert logprobs_sharded(local, shard, torch.arange(4), mode=MODES[rank], temperature=0.5).isnan().all()
    drawn = sample_sharded(local, shard, [2**64 - 1] * 4 if rank else -1, 0, temperature=[0.7] * 4 if rank else 0.7)
    assert_same(drawn, rowseed.sample(logits, -1, 0, temperature=0.7))
    with pytest.raises(ValueError, match="temperature needs a mode"):
        logprobs_sharded(local, shard, drawn, temperature=0.5)


def test_scalars_are_compared_by_their_values(ranks):
    ranks.run(2, with_own_scalars)


class Traffic(TorchDispatchMode):
    """Lists the collectives, and refuses any read of a tensor's value by the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags) or (
            operator is torch.ops.aten.index.Tensor and arguments[1][0].dtype != torch.bool
        ), operator
        if operator.namespace == "c10d":
            (sent,) = arguments[1 if "gather" in operator.name() else 0]
            self.calls.append((operator.name(), sent.nbytes))
        return operator(*arguments, **(keywords or {}))


def traffic(group, settings):
    shard, local = own_part(group, Cases(0).normal(2, 128256).bfloat16(), even_slices(128256, 2))
    with Traffic() as seen, mock.patch("torch._C._len_torch_dispatch_stack", lambda: 0):  # to see inside the operator
        sample_sharded(local, shard, 1, 2, **settings)
    return seen.calls


EVERY_TENSOR = {name: torch.ones(2, dtype=torch.int64) for name in ("top_k", "top_p", "min_p", "filter_order")}


@pytest.mark.parametrize(
    ("settings", "collectives"),
    [
        ({"temperature": torch.ones(2)}, 1),
        ({"temperature": 0, "top_p": 0.5, "top_k": 1000}, 1),
        *(({"top_k": 50, "top_p": 0.9, "min_p": 0.1, "filter_order": o}, 1 + (o == "joint")) for o in FILTER_ORDERS),
        ({"top_k": 128}, 1),
        ({"min_p": 0.1}, 2),
        ({**EVERY_TENSOR, "max_top_k": 128}, 2),
        ({"top_k": 129}, 6),
        ({"top_p": 0.9}, 6),
        (EVERY_TENSOR, 9),
    ],
)
def test_collectives_and_bytes(ranks, settings, collectives):
    first, second = ranks.run(2, traffic, settings)
    assert first == second
    assert len(first) == collectives
    assert {name for name, _ in first} <= {"c10d::allgather_", "c10d::allreduce_"}
    assert sum(size for _, size in first) < 0.02 * (2 * 128256 // 2 * 2)


def refusal(group, bounds):
    try:
        VocabShard(*bounds[dist.get_rank(group)], group)
    except (TypeError, ValueError) as error:
        return str(error)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ([(0, 4, 10), (5, 10, 10)], "no rank holds token 4"),
        ([(1, 4, 10), (4, 10, 10)], "no rank holds token 0"),
        ([(0, 4, 10), (4, 9, 10), (10, 12, 10)], "no rank holds token 9"),
        ([(0, 6, 10), (5, 10, 10)], "two ranks hold token 5"),
        ([(0, 10, 10), (0, 10, 10)], "two ranks hold token 0"),
        ([(0, 0, 10), (0, 0, 10)], "no rank holds token 0"),
        ([(0, 5, 10), (5, 11, 11)], "one vocab_size, got [10, 11]"),
        ([(0, 5, 10), (10, 5, 10)], "on rank 1, a slice needs 0 <= start <= stop"),
        ([(0, 5.0, 10), (5, 10, 10)], "on rank 0, stop must be an integer"),
        ([(0, 0, 0), (0, 0, 0)], "vocab_size must be between 1 and"),
    ],
)
def test_slices_that_do_not_tile_raise_on_every_rank(ranks, bounds, message):
    for text in ranks.run(len(bounds), refusal, bounds):
        assert message in text


def misuse(group):
    shard, logits = VocabShard(0, 40, 40, group), torch.zeros(2, 40)
    for message, arguments, settings in [
        ("must have 40 columns", (logits[:, :39], shard), {}),
        ("shard must be a VocabShard", (logits, (0, 40)), {}),
        ("dtype of local_logits", (logits.double(), shard), {}),
        (r"allowed must have shape \[2, 2\]", (logits, shard), {"allowed": torch.ones(2, 1, dtype=torch.int32)}),
        ("max_top_k must be at least 1", (logits, shard), {"max_top_k": 0}),
        ("top_k must be between 1 and 5, got 6", (logits, shard), {"max_top_k": 5, "top_k": 6}),
        ("temperature must be at least 0", (logits, shard), {"temperature": -1}),
        ("backend must be one of", (logits, shard), {"backend": "gloo"}),
    ]:
        scored = functools.partial(logprobs_sharded, mode="filtered")
        for call, rest in (sample_sharded, (0, 0)), (scored, (torch.zeros(2, dtype=torch.int64),)):
            with pytest.raises((TypeError, ValueError), match=message):
                call(*arguments, *rest, **settings)
    no_rows = logits[:0].requires_grad_()
    tokens = sample_sharded(no_rows, shard, 0, 0, top_p=0.5)
    logprobs_sharded(no_rows, shard, tokens).sum().backward()
    return tokens.shape, no_rows.grad.shape


def test_bad_arguments_are_named_and_an_empty_batch_works(ranks):
    assert ranks.run(1, misuse) == [((0,), (0, 40))]
