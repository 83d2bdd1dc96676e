"""The CUDA kernel's PTX in the simulator, for each cluster size and under each schedule."""

import functools
from typing import NamedTuple

import pytest
import simulator
import torch
from support import checks as against
from support.cases import DTYPES, Cases
from support.cuda_routes import CLUSTERS, ROUTES, STEP_ROUTES, barriers, compare, simulated
from support.rows import normal, peaked
from support.targets import REFERENCE, Target, assert_same

from rowseed._backends import known_rows
from rowseed._backends.reference import stream

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's backend is not simulated")
CPU = torch.device("cpu")
for_each_cluster = pytest.mark.parametrize("cluster", CLUSTERS)


def right_drafts(logits, seed, **settings):
    draws = [REFERENCE.sample(logits[:, t], seed, t, **settings) for t in range(logits.shape[1] - 1)]
    return torch.stack(draws, 1)


@for_each_cluster
def test_known_answers(cluster, pytestconfig):
    """The cluster sizes share out the rows."""
    rows = known_rows.load()["rows"]
    against.check_known_rows(
        simulated(cluster), rows if pytestconfig.option.whole else rows[CLUSTERS.index(cluster) :: 4]
    )


@pytest.mark.parametrize(
    ("cluster", "schedule"),
    [
        pytest.param(cluster, schedule, marks=() if row == column else pytest.mark.whole)
        for row, cluster in enumerate(CLUSTERS)
        for column, schedule in enumerate(simulator.SCHEDULES)
    ],
)
def test_random_calls(cluster, schedule):
    target = simulated(cluster)
    checks = [against.check_sample] * 2 + [against.check_sample_with_logprobs, against.check_kept_set]
    first = 1000 * cluster + 100 * simulator.SCHEDULES.index(schedule)
    for number, check in enumerate([*checks, against.check_verify_draft] * 2, first):
        with simulator.options(schedule=schedule):
            check(target, Cases(number))


class Example(NamedTuple):
    routes: str  # that it has to take
    operation: str
    arguments: tuple
    settings: dict


@functools.cache
def examples():
    def example(routes, logits, operation="sample", seeds=(1,), **settings):
        arguments = [logits.expand(len(seeds), -1)] + ([] if operation == "count_kept" else [list(seeds), 0])
        return Example(routes, operation, tuple(arguments), settings)

    spiky, flat, ties = peaked(1, 9000), normal(1, 9000), torch.zeros(1, 9000)
    allowed = normal(1, 282).view(torch.int32)
    positions = normal(1, 11, 100)
    # Of eight equal tokens, the fifth has 2^42 before it, which is the threshold to the bit.
    on_the_threshold = {"top_p": 0.5 + 2**-20, "seeds": range(8)}
    one_likely = torch.where(torch.arange(8000) == 0, 0, -13.0)[None]
    seeds = torch.arange(100_000)[:, None]
    unlucky = stream.noise(seeds, 0 * seeds, 0, 1)[:, 0].topk(2, largest=False).indices.tolist()  # for token 0
    return [
        example("WideRead Greedy", spiky.bfloat16(), temperature=0),
        example("MaskedRead Race", flat.half(), allowed=allowed, min_p=0.01),
        example("GeneralRead", flat[:, ::2]),
        example("FromCandidates FromParts", spiky, top_k=50, top_p=0.9, min_p=1e-3),
        example("FromCandidates LongSort Sweep", flat.half(), top_k=1024, top_p=0.9, filter_order="joint"),
        example("HandedOver RefinedBound", ties, top_k=5),
        example("TooManyCandidates", flat.sort().values, top_k=200),
        example("SelectByCount RefinedSelect", ties, "count_kept", top_k=3000),
        example("SelectByWeight", flat.half(), top_p=0.01),
        example("PassedOnRank Retried", flat, top_k=1500, seeds=range(3)),
        example("PassedOnMaxima", spiky, top_p=0.95),
        example("PassedOnTotal", flat, top_p=0.9, seeds=range(3)),
        example("InsideMargin", ties[:, :8], **on_the_threshold),
        example("OutOfTries", ties, top_p=1 / 64, seeds=[29]),
        example("LaterPage", flat, "sample_with_logprobs", top_n=4500, top_k=10),
        Example("LaterWave", "verify_draft", (positions, right_drafts(positions, 1), 1, 0), {}),
        # The rest take these routes only where one CTA has the whole row.
        example("alone TotalFromValues CutFromValues", flat.bfloat16(), "sample_with_logprobs", top_p=0.9),
        example("alone TokenBounds", torch.zeros(1, 20_000), seeds=range(4)),
        example("alone ScoredInPlace", ties[:, :4000]),
        example("alone SecondRound", one_likely, seeds=unlucky),
    ]


def test_the_examples_name_every_route():
    assert {route for example in examples() for route in example.routes.split()} == {*ROUTES, "alone"} - {*STEP_ROUTES}


@for_each_cluster
def test_each_route_gives_the_reference_result_in_one_launch(cluster):
    target = simulated(cluster)
    for routes, operation, arguments, settings in examples():
        target.backend.routes.clear()
        with simulator.watch() as launches:
            compare(target, operation, *arguments, **settings)
        assert len(launches) == 1
        if cluster == 1 or "alone" not in routes:
            assert target.backend.routes >= set(routes.split()) - {"alone"}


@pytest.mark.parametrize(
    ("cluster", "dtype"), [*((1, dtype) for dtype in DTYPES), *zip((8, 4, 2), DTYPES, strict=True)]
)
def test_the_short_route_hands_over_what_it_cannot_finish(cluster, dtype):
    """Ties, a mask that leaves only ties, likely tokens that share their parts, and rows that it does finish."""
    target, vocab = simulated(cluster), 20_011
    ids = torch.arange(vocab)
    rows = [torch.zeros(vocab), (ids % 3).float(), normal(vocab).round(), ids / 64, peaked(1, vocab)[0]]
    logits = torch.stack(rows).to(dtype)
    masks = None, torch.full((5, (vocab + 31) // 32), 0x55555555, dtype=torch.int32)
    for rows in logits, torch.nn.functional.pad(logits, (0, 5))[:, :vocab]:  # read by tokens, and 16 bytes at a time
        for allowed, top_k in zip(masks, (64, 50), strict=True):
            settings = {"top_k": top_k, "top_p": 0.9, "allowed": allowed}
            compare(target, "sample", rows, range(5), top_k, **settings)
            compare(target, "count_kept", rows, **settings)
    assert {"FromParts", "HandedOver"} <= target.backend.routes


@pytest.mark.parametrize("barrier", barriers(in_steps=False))
def test_a_removed_barrier_is_caught(barrier):
    with simulator.options(removed_barrier=barrier), pytest.raises(RuntimeError, match="simulated KernelFault"):
        for target in map(simulated, (2, 1)):
            for _, operation, arguments, settings in examples():
                getattr(target, operation)(*arguments, **settings)
            target.count_kept(torch.zeros(1, 1).expand(1, 270_000))  # long enough for a second tile


@for_each_cluster
def test_a_draft_can_fail_at_each_position(cluster):
    logits = normal(1, 10, 40).expand(10, -1, -1)
    drafts = torch.where(torch.eye(10, 9, dtype=torch.bool), 40, right_drafts(logits, 7))
    verified = simulated(cluster).verify_draft(logits, drafts, 7, 0)
    assert verified.accepted.tolist() == list(range(10))
    assert_same(verified, REFERENCE.verify_draft(logits, drafts, 7, 0))


@pytest.mark.parametrize(("cluster", "positions", "vocab"), [(1, 1, 320_001), (2, 2, 320_001), (8, 1, 2**22)])
def test_summaries_too_large_for_shared_memory(cluster, positions, vocab):
    target, logits = simulated(cluster), (3 * normal(2, positions, vocab)).bfloat16()
    team = cluster // positions
    backend = target.backend.real
    assert (
        0
        < team * backend.extension.workspace_bytes(vocab, team, 0, backend.gpu.shared_bytes)
        <= vocab * logits.itemsize / 8
    )
    arguments = logits, logits[:, :-1].argmax(-1), 3, 0
    settings = {"temperature": [0.01, 1], "top_k": [0, 50]}
    on_cpu = Target("cpu", CPU, simulated=False)  # the reference takes seconds at this size
    assert_same(*(backend.verify_draft(*arguments, **settings) for backend in (target, on_cpu)))


def test_more_requests_than_a_grid_holds():
    rows = 2**22 + 3
    with simulator.watch() as launches, simulator.Graph().capture():  # which records the launches, and runs none
        Target.or_skip("cuda").sample(torch.zeros(1, 5).expand(rows, -1), 1, 0)
    assert [launch.grid[0] for launch in launches] == [2**22, 3]


@pytest.mark.parametrize("strides", [(2**31 + 8, 1), (1, 2**31 // 60)])
def test_logits_past_element_two_to_the_31(strides):
    logits = torch.empty_strided((2, 64), strides, dtype=torch.bfloat16)  # only the pages in use take memory
    compare(simulated(), "sample_with_logprobs", logits.copy_(normal(2, 64)), 5, 0, top_n=64)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {}, {"min_p": 0.05}, {"top_k": 50, "top_p": 0.9}, {"top_k": 1000}], ids=str
)
def test_a_peaked_row_is_read_little_more_than_once(settings):
    logits = peaked(2, 128_256).bfloat16()
    with simulator.watch() as launches:
        compare(simulated(1), "sample", logits, [1, 2], 0, **settings)
    assert logits.nbytes <= launches[0].loaded_bytes(logits) <= 1.05 * logits.nbytes
