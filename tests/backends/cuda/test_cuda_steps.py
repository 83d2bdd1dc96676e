"""The CUDA kernel's whole step in the simulator: its routes, its launches, and histories of any size."""

import functools
import math
from typing import NamedTuple

import pytest
import simulator
import torch
from support import checks as against
from support.cases import DTYPES, Cases
from support.cuda_routes import CLUSTERS, STEP_ROUTES, barriers, simulated
from support.rows import normal, peaked
from support.targets import REFERENCE, Target, assert_same

from rowseed import History, SamplingBatch, SamplingParams
from rowseed._core.requests import Need

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's backend is not simulated")
ON_CPU = Target("cpu", torch.device("cpu"), simulated=False)  # where the reference would take seconds
# It leaves the table of edits room for a few hundred entries, and for the bits of 8,000 tokens.
CRAMPED = 55 << 10
PLAIN = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
A = {**PLAIN, "logit_bias": {3: 2.5, 70: -math.inf}, "repetition_penalty": 1.1, "frequency_penalty": 0.3}
B = {"temperature": 0.8, "min_p": 0.05, "dry_multiplier": 0.8, "dry_breakers": [1, 2], "xtc_probability": 0.5}


def likely_ids(logits, length, among=200):
    """Only an edit of a likely token shows."""
    best = logits[0].float().topk(among).indices
    return best[torch.randint(among, (len(logits), length), generator=torch.Generator().manual_seed(length))]


def scored(target, params, logits, history, mode="scaled", top_n=20, offset=5):
    keywords = {"history": history, "mode": mode, "top_n": top_n}
    return target.batched("sample_with_logprobs", params, logits, offset, **keywords)


@pytest.mark.parametrize(
    ("cluster", "schedule"),
    [
        pytest.param(cluster, schedule, marks=() if row == column else pytest.mark.whole)
        for row, cluster in enumerate(CLUSTERS)
        for column, schedule in enumerate(simulator.SCHEDULES)
    ],
)
def test_random_steps(cluster, schedule):
    checks = [against.check_step, against.check_step_with_drafts] + [against.check_step_with_logprobs] * 2
    first = 1000 * cluster + 100 * simulator.SCHEDULES.index(schedule)
    for number, check in enumerate(checks * 2, first):
        with simulator.options(schedule=schedule):
            check(simulated(cluster, CRAMPED if number - first >= len(checks) else None), Cases(number, 9000))


class Example(NamedTuple):
    routes: str  # that it has to take
    params: SamplingParams
    logits: torch.Tensor
    history: tuple
    mode: str

    def run(self, target):
        return scored(target, [self.params], self.logits, self.history, self.mode)


@functools.cache
def examples():
    spiky, flat, wide = peaked(1, 4000).bfloat16(), normal(1, 4200), peaked(1, 14_000).half()
    few, many = likely_ids(spiky, 90, among=20), torch.arange(128 * 33).view(-1, 128)[::8].reshape(1, -1)  # of one CTA
    padded = torch.nn.functional.pad(few, (30, 600), value=-1)

    def example(routes, logits=spiky, ids=few, mode="filtered", **settings):
        return Example(routes, SamplingParams(seed=4, **settings), logits, (History, ids, ids.int()), mode)

    return [
        example("EditsAsBits", repetition_penalty=1.5),
        example("EditsAsEntries Restored", mode="raw", **A),
        example("EditsAsEntries Window", ids=padded, **A, penalty_last_n=100, dry_multiplier=2, dry_allowed_length=1),
        example(
            "EditsAsPages", flat, logit_bias=dict.fromkeys(many[0].tolist(), 9), min_tokens=91, end_tokens=range(40, 99)
        ),
        example("EditsAsEntries", min_tokens=91, end_tokens=[0, int(spiky.argmax())], temperature=0),
        example("Window", ids=padded, min_tokens=90, end_tokens=[int(spiky.argmax())], temperature=0),
        example("EditsAsPages LaterEdits", flat, many, "raw", **A, no_repeat_ngram_size=2),
        example("EditsAsPages LaterEdits", flat, many, frequency_penalty=1, top_p=0.5, mode="scaled"),
        example("CutStage NarrowingStage Capped", **{**B, "xtc_probability": 1, "xtc_threshold": 0.01, "min_p": 1e-3}),
        example("NarrowingStage Capped Restored", flat, mode="scaled", typical_p=0.3, dynatemp_range=0.5),
        example("CutStage NarrowingStage", flat, top_h=0.9, top_k=20, epsilon_cutoff=0.04),
        example("NarrowingStage", flat, top_n_sigma=2, eta_cutoff=0.01),
        # The rest take these routes only where one CTA has the whole row.
        example("alone EditsAsPages", wide, likely_ids(wide, 50), repetition_penalty=1.5, top_k=30),
        example("alone NarrowedFromValues", flat.bfloat16(), dynatemp_range=0.5, top_n_sigma=2),
        example("alone NarrowedFromValues Capped", flat.bfloat16(), typical_p=0.3),
        example("alone NarrowedFromValues", epsilon_cutoff=1e-3),
    ]


@functools.cache
def expected(number):
    return examples()[number].run(REFERENCE)


def test_the_examples_name_every_route():
    assert {route for example in examples() for route in example.routes.split()} == {*STEP_ROUTES, "alone"}


@pytest.mark.parametrize("cluster", [1, *(pytest.param(size, marks=pytest.mark.whole) for size in (2, 4)), 8])
def test_each_route_gives_the_reference_result_in_one_launch(cluster):
    target = simulated(cluster, CRAMPED)
    for number, example in enumerate(examples()):
        target.backend.routes.clear()
        with simulator.watch() as launches:
            assert_same(example.run(target), expected(number))
        assert len(launches) == 1
        if cluster == 1 or "alone" not in example.routes:
            assert target.backend.routes >= set(example.routes.split()) - {"alone"}, number


@pytest.mark.whole
@pytest.mark.parametrize("barrier", barriers(in_steps=True))
def test_a_removed_barrier_is_caught(barrier):
    with simulator.options(removed_barrier=barrier), pytest.raises(RuntimeError, match="simulated KernelFault"):
        for cluster in 1, 2:
            for example in examples():
                example.run(simulated(cluster, CRAMPED))


@pytest.mark.parametrize(
    ("settings", "method", "keywords"),
    [
        (PLAIN, "sample", {}),
        (A, "sample", {}),
        (A, "sample_with_logprobs", {"top_n": 5}),
        (B, "sample", {}),
    ],
)
def test_an_eager_step_is_one_launch_and_no_other_work(settings, method, keywords):
    target, logits = simulated(), peaked(2, 3000).bfloat16()
    batch = SamplingBatch([SamplingParams(seed=seed, **settings) for seed in range(2)], "cpu")
    keywords = {"history": History(likely_ids(logits, 40), likely_ids(logits, 30)), **keywords}
    with simulator.watch() as launches, Operations() as operations:
        result = getattr(batch, method)(logits, 7, backend=target.name, **keywords)
    assert [("sample_rows" in launch.kernel.name) for launch in launches] == [settings is PLAIN]
    assert not operations.names
    assert_same(result, getattr(batch, method)(logits, 7, backend="torch", **keywords))


class Operations(torch.utils._python_dispatch.TorchDispatchMode):
    """The names of torch's operations that would launch a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.namespace == "aten" and not operation.is_view and "empty" not in str(operation):
            self.names.append(str(operation))
        return operation(*arguments, **keywords or {})


def test_a_captured_step_is_one_launch_and_serves_later_requests():
    target, logits = simulated(1), peaked(1, 3000).bfloat16()
    batch = SamplingBatch([SamplingParams(seed=0, **PLAIN)], "cpu")
    batch._slots._on_gpu = True
    offset, history = torch.tensor([70]), History.by_slot(likely_ids(logits, 100, among=5), torch.tensor([30]))
    with simulator.Graph().capture() as graph, Operations() as operations:
        tokens = batch.sample(logits, offset, history=history, backend=target.name)
    assert len(graph.launches) == 1 and not operations.names
    seen = set()
    for settings in PLAIN, {**A, "frequency_penalty": 2}, {**B, "xtc_probability": 1, "dry_allowed_length": 0}:
        batch[0] = SamplingParams(seed=3, **settings)
        graph.replay()
        assert_same(tokens, batch.sample(logits, offset, history=history, backend="torch"))
        seen.add(tokens.item())
    assert len(seen) > 1


def test_a_plain_row_of_a_captured_step_does_little_more_work():
    target, logits, instructions = simulated(1), peaked(1, 128_256).bfloat16(), []
    for others in PLAIN, {**A, **B}:
        batch = SamplingBatch([SamplingParams(seed=0, **PLAIN), SamplingParams(seed=0, **others)], "cpu")
        history = History(*[torch.zeros(1, 500, dtype=torch.int64)] * 2)
        with simulator.watch() as launches:
            batch.sample(logits, 0, torch.tensor([0]), history=history, backend=target.name)
        instructions.append(launches[0].instructions)
    assert instructions[1] < 1.15 * instructions[0]


@pytest.mark.parametrize("settings", [A, B], ids="AB")
def test_a_step_reads_a_peaked_row_little_more_than_once(settings):
    logits = peaked(2, 128_256).bfloat16()
    params = [SamplingParams(seed=seed, **settings) for seed in range(2)]
    history = History, likely_ids(logits, 512, among=2000), likely_ids(logits, 511, among=2000)
    with simulator.watch() as launches:
        tokens = simulated(1).batched("sample", params, logits, 0, history=history)
    assert_same(tokens, ON_CPU.batched("sample", params, logits, 0, history=history))
    first_rounds = len(logits) * 32 << 10  # which a row with edits loads twice, to free their registers
    assert launches[0].loaded_bytes(logits) - first_rounds <= 1.25 * logits.nbytes


EVERY_EDIT = {**A, "presence_penalty": 0.2, "dry_multiplier": 0.8, "dry_base": 1.001, "no_repeat_ngram_size": 6}


@pytest.mark.parametrize("length", [0, 1, 131_072])
@pytest.mark.parametrize("by_slot", [False, True])
def test_a_history_of_any_length(length, by_slot):
    logits = peaked(1, 3000)
    ids = likely_ids(logits, length, among=30).int()
    history = (History.by_slot, ids, torch.tensor([length // 2])) if by_slot else (History, ids[:, :100], ids[:, 100:])
    settings = {**EVERY_EDIT, "frequency_penalty": 1e-3} if by_slot else {**A, "penalty_last_n": 100_000}
    arguments = [SamplingParams(seed=1, **settings)], logits, history
    assert_same(*(scored(target, *arguments, offset=length) for target in (simulated(1), ON_CPU)))


def test_a_history_that_loops_is_not_followed_from_every_place():
    logits, work = peaked(1, 300), []
    params = [SamplingParams(seed=1, dry_multiplier=0.1, dry_base=1.003)]
    for length in 4096, 40_960:
        ids = likely_ids(logits, 3).repeat(1, length // 3)
        # In step, every warp follows its first repeat before any has settled a token, which is the worst case.
        with simulator.options(schedule="lockstep"), simulator.watch() as launches:
            assert_same(
                *(scored(target, params, logits, (History, ids[:, :0], ids)) for target in (simulated(1), ON_CPU))
            )
        work.append(launches[0].instructions)
    assert work[1] < 5 * work[0]


def test_a_wide_table_by_slot_is_read_only_up_to_the_offset():
    logits, params, loaded = peaked(1, 3000), [SamplingParams(seed=1, **EVERY_EDIT)], []
    wide = likely_ids(logits, 131_072)
    for table in wide, wide[:, :50].clone():  # the simulator stops at a load past the second
        history = History.by_slot, table, torch.tensor([20])
        with simulator.watch() as launches:
            assert_same(*(scored(target, params, logits, history, offset=50) for target in (simulated(1), ON_CPU)))
        loaded.append(launches[0].loaded_bytes(table))
    assert loaded[0] == loaded[1] > 0


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8, torch.uint8])
def test_a_history_of_small_integers(dtype):
    logits = peaked(1, 120)
    ids = likely_ids(logits, 300, among=6).to(dtype)
    arguments = [SamplingParams(seed=1, **EVERY_EDIT)], logits, (History, ids[:, ::2], ids)
    assert_same(*(scored(target, *arguments) for target in (simulated(1), REFERENCE)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_maxima_of_edited_blocks_in_aligned_rows(dtype):
    """Edits raise and lower the maxima, beside masked and odd logits. The last block is short."""
    logits = normal(4, 1032).to(dtype)
    logits[1] -= 30  # the repetition penalty multiplies these
    logits[:, ::97], logits[:, 5::89] = math.nan, -math.inf
    best = logits.nan_to_num(-99).argsort(descending=True)
    ids = torch.cat([best[:, :300:2], torch.tensor([[0, 5, 1031]] * 4)], 1)
    kinds = [{"repetition_penalty": 0.7}, {"repetition_penalty": 1.4}, A, {"presence_penalty": -2}]
    params = [SamplingParams(seed=1, **settings) for settings in kinds]
    target = simulated(1)
    for mode, allowed in ("raw", None), ("scaled", normal(4, 33).view(torch.int32)):
        keywords = {"history": (History, ids, ids[:, ::3]), "mode": mode, "top_n": 30, "allowed": allowed}
        assert_same(*(it.batched("sample_with_logprobs", params, logits, 5, **keywords) for it in (target, REFERENCE)))
    assert {"EditsAsBits", "EditsAsEntries", "Restored"} <= target.backend.routes


def test_the_edits_of_a_long_history_fit_one_table():
    target, logits = simulated(1), peaked(1, 32_000).bfloat16()
    ids = logits.float().topk(8000).indices
    arguments = "sample", [SamplingParams(seed=1, **A)], logits, 0
    assert_same(*(each.batched(*arguments, history=(History, ids, ids[:, :100])) for each in (target, ON_CPU)))
    assert "EditsAsEntries" in target.backend.routes


@pytest.mark.parametrize("cluster", [1, pytest.param(4, marks=pytest.mark.whole)])
@pytest.mark.parametrize("by_bias", [False, True])
def test_every_id_of_the_vocabulary_edited(cluster, by_bias):
    vocab = 8209 * cluster
    logits, ids = normal(1, vocab).bfloat16(), torch.arange(0 if by_bias else vocab)[None]
    settings = {"logit_bias": dict(enumerate(normal(vocab).flip(0).tolist()))} if by_bias else A
    arguments = [SamplingParams(seed=1, **settings)], logits, (History, ids[:, ::7], ids)
    target = simulated(cluster)
    assert_same(*(scored(each, *arguments) for each in (target, ON_CPU)))
    assert "EditsAsPages" in target.backend.routes


@pytest.mark.parametrize(
    ("cluster", "vocab", "route"),
    [
        (1, 262_208, "EditsAsEntries"),
        pytest.param(8, 2**22, "EditsAsPages", marks=pytest.mark.whole),
        pytest.param(1, 2**22, "EditsAsPages", marks=pytest.mark.whole),
    ],
)
def test_the_largest_vocabularies(cluster, vocab, route):
    target, logits = simulated(cluster), (3 * normal(1, vocab)).bfloat16()
    ids = torch.cat([likely_ids(logits, 300), torch.tensor([[vocab - 1, vocab]])], 1)
    arguments = [SamplingParams(seed=1, **EVERY_EDIT)], logits, (History, ids, ids)
    assert_same(*(scored(each, *arguments, mode="filtered") for each in (target, ON_CPU)))
    assert route in target.backend.routes


def test_the_workspace_is_under_an_eighth_of_the_logits():
    backend = simulated().backend.real
    for vocab in 1, 1000, 32_000, 128_256, 151_936, 262_208, 10**6, 2**22:
        for team in CLUSTERS:
            each = backend.extension.workspace_bytes(vocab, team, sum(Need), backend.gpu.shared_bytes)
            assert team * each < 2 * vocab / 8 and (vocab > 128_256 or not each)


def test_a_history_too_wide_for_its_places_is_refused():
    ids = torch.zeros(1, 1, dtype=torch.int64).expand(1, 2**30)
    with pytest.raises(ValueError, match=r"at most 2\^30 columns"):
        simulated().batched("sample", [SamplingParams(seed=1, **A)], peaked(1, 100), 0, history=(History, ids, ids))
