"""The stages that look for wrong answers."""

import functools
import itertools
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

import rowseed
from rowseed._api import known_answers
from rowseed._backends import BackendName, known_rows

from .. import timing, workloads
from ..session import Session
from ..steps import REQUESTS
from ..workloads import MIXED, Workload
from .candidates import Candidate, reference
from .tally import Tally, Trial, assert_same

_TEST_PROCESSES = 3  # for each backend, beside a dozen other jobs
_COMPARED_ROWS = 512  # the last ones, of a batch too large for the CPU


def _penalties(logits: Tensor, ids: Tensor, backend: BackendName, temperature: Tensor, **unused: Tensor) -> Tensor:
    return rowseed.apply_penalties(logits, ids, ids, repetition=1.2, frequency=temperature, backend=backend)


@functools.cache
def slots(device: torch.device) -> rowseed.SamplingBatch:
    """Made once, so that a captured call holds no copy from the host."""
    others: list[dict[str, Any]] = [
        {"typical_p": 0.9, "no_repeat_ngram_size": 2},
        {"dynatemp_range": 0.5, "top_h": 0.9},
    ]
    settings = [{**own, "logit_bias": {1: 2.0} if "logit_bias" in own else {}} for own in (*REQUESTS.values(), *others)]
    return rowseed.SamplingBatch([rowseed.SamplingParams(seed=n, **own) for n, own in enumerate(settings)], device)


def _step(method: str, **keywords: Any) -> Callable[..., object]:
    def call(logits: Tensor, ids: Tensor, offset: Tensor, backend: BackendName, **unused: Tensor) -> object:
        batch = slots(logits.device)
        given = (logits[:, None].expand(-1, 3, -1), ids[:, :2]) if method == "verify_draft" else (logits,)
        history = rowseed.History(ids, ids[:, :3])
        return getattr(batch, method)(*given, offset, offset % len(batch), history=history, backend=backend, **keywords)

    return call


# Each takes `backend=` and the keywords from `inputs`.
OPERATIONS: dict[str, Callable[..., object]] = {
    "sample": lambda ids, **rest: rowseed.sample(**rest),
    "sample_with_logprobs": lambda ids, **rest: rowseed.sample_with_logprobs(top_n=5, **rest),
    "verify_draft": lambda logits, ids, **rest: rowseed.verify_draft(
        logits[:, None].expand(-1, 3, -1), ids[:, :2], **rest
    ),
    "logprobs": lambda logits, ids, seed, offset, **rest: rowseed.logprobs(logits, ids, mode="raw", **rest),
    "count_kept": lambda ids, seed, offset, **rest: rowseed.count_kept(**rest),
    "kept_mask": lambda ids, seed, offset, **rest: rowseed.kept_mask(**rest),
    "filter_logits": lambda ids, seed, offset, **rest: rowseed.filter_logits(**rest),
    "apply_penalties": _penalties,
    "step": _step("sample"),
    "step_with_logprobs": _step("sample_with_logprobs", top_n=5),
    "step_with_drafts": _step("verify_draft"),
}


def inputs(workload: Workload) -> dict[str, Tensor]:
    """Logits, a few likely ids, and each row's seed, offset and settings, on the CPU."""
    logits = workload.logits()
    return {"logits": logits, "ids": logits.float().topk(4).indices, **workloads.arguments(MIXED, len(logits))}


def moved(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}


def answers(session: Session, candidate: Candidate) -> None:
    session.begin(f"answers-{candidate.label}", "The stream's known rows.")
    # Each of Triton's launch settings would compile again, so the sweep checks those.
    for variant in candidate.variants() if candidate.label == "cuda" else [candidate]:
        Tally(session, variant.label).run(known_trials(session, variant))


def known_trials(session: Session, candidate: Candidate) -> Iterator[Trial]:
    """What the backend leaves to Triton is not tried: Triton's faults and its compiler's time are another job's."""
    alone = not candidate.offers("scores")

    def trial(row: dict[str, Any], dtype: torch.dtype) -> None:
        wrong = list(known_answers.mismatches(row, candidate.backend, candidate.device, dtype, draws_only=alone))
        assert not wrong, "; ".join(wrong)

    rows = session.few(list(enumerate(known_rows.load()["rows"], 1)))
    # Triton would compile again for each dtype, which `large` and `random` have it do.
    for dtype in session.few((torch.float32, torch.bfloat16, torch.float16)[: 3 if alone else 1]):
        for number, row in rows:
            logits = known_rows.row_logits(row)
            if torch.allclose(logits.to(dtype).float(), logits, rtol=0, atol=0, equal_nan=True):
                yield f"row {number}, {dtype}", functools.partial(trial, row, dtype)


def jax_answers(session: Session) -> None:
    known = import_module("rowseed.jax._known_answers")
    device = known.devices()[0]
    session.begin("answers-jax", f"The stream's known rows, on JAX's {device.device_kind} device.")

    def trial(row: dict[str, Any]) -> None:
        wrong = list(known.mismatches(row, device))
        assert not wrong, "; ".join(wrong)

    rows = session.few(list(enumerate(known_rows.load()["rows"], 1)))
    Tally(session, f"jax on {device.platform}").run((f"row {n}", functools.partial(trial, row)) for n, row in rows)


def large(session: Session, candidate: Candidate) -> None:
    session.begin(f"large-{candidate.label}", "Tokens and log-probabilities, to the bit against the CPU's.")
    Tally(session, "full-size batches").run(_full_size_trials(session, candidate))
    Tally(session, "very many rows").run(_many_rows_trials(session, candidate))


def _compare_draws(candidate: Candidate, logits: Tensor, keywords: dict[str, Tensor]) -> None:
    rows = slice(-_COMPARED_ROWS, None)
    on_cpu = {name: column[rows].cpu() for name, column in keywords.items()}
    draw: Callable[..., Any] = functools.partial(rowseed.sample_with_logprobs, mode="filtered", top_n=5)
    expected = draw(logits[rows].cpu(), backend=reference(), **on_cpu)
    got = draw(logits, backend=candidate.backend, **keywords)
    assert_same(_pytree.tree_map(lambda column: column[rows], got), expected)
    tokens: Any = OPERATIONS["sample"](None, logits=logits, backend=candidate.backend, **keywords)
    assert_same(tokens[rows], expected.tokens)


def _full_size_trials(session: Session, candidate: Candidate) -> Iterator[Trial]:
    kinds = zip(("peaked", "normal", *workloads.HARD_KINDS), itertools.cycle(workloads.DTYPES), strict=False)
    for workload in map(session.sized, session.few([Workload(kind, 96, dtype=dtype) for kind, dtype in kinds])):
        logits = workload.logits(candidate.device)
        for setting in session.few((MIXED, *workloads.HARD_SETTINGS)):
            keywords = workloads.arguments(setting, len(logits), logits.device, per_row=True)
            yield f"{workload}, {setting}", functools.partial(_compare_draws, candidate, logits, keywords)


def _many_rows_trials(session: Session, candidate: Candidate) -> Iterator[Trial]:
    """Past a grid's 65,535 rows and 2**31 logits, and then past the 2**24 rows that a float counts exactly."""
    sizes = [(32_000, 66)]
    if candidate.backend == "cuda":  # only its index goes through a float, and Triton's workspace would take 40 GiB
        sizes.append((32, 2**14 + 1))
    for vocab, copies in sizes:
        workload = session.sized(Workload("normal", 1024, vocab, torch.bfloat16))
        copies = 2 if session.rehearsal else copies
        logits = workload.logits(candidate.device).repeat(copies, 1)
        columns = workloads.arguments(MIXED, workload.batch, candidate.device)
        keywords = {name: column.repeat(copies) for name, column in columns.items()}
        yield f"{len(logits):,} x {workload.vocab:,}", functools.partial(_compare_draws, candidate, logits, keywords)


def random(session: Session, candidate: Candidate, tests: Path) -> None:
    session.begin(f"random-{candidate.label}", "The test suite's random calls, against the torch backend.")
    tally = Tally(session, "tests")
    chosen = f"{candidate.backend} and verify_draft" if session.brief else candidate.backend
    processes = 0 if session.rehearsal else _TEST_PROCESSES
    options = ["-k", chosen, "-n", str(processes), "-v", "-rN", "--color=no", "--tb=short", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", str(tests / "backends/test_against_reference.py"), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as pytest:
        for line in pytest.stdout or ():
            session.progress(line.rstrip())
            name, outcome = re.search(r"::(\S+)", line), re.search(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b", line)
            if name and outcome:  # a skip is a fault too: the backend is known to run here
                tally.count(name[1], None if outcome[1] == "PASSED" else outcome[1])
    if pytest.returncode and not tally.faults:
        raise RuntimeError(f"pytest ended with status {pytest.returncode}")
    tally.finish()


def sanitized(session: Session, candidate: Candidate, tool: str) -> None:
    session.begin(f"{tool}-{candidate.label}", "Calls under compute-sanitizer, whose findings are in the job's log.")
    # An odd vocabulary puts rows at every alignment, and ends the last one at the very end of its allocation.
    tensors = inputs(session.sized(Workload("peaked", 6, workloads.REAL_VOCAB, torch.bfloat16)))

    def trial(call: Callable[..., object], backend: BackendName) -> None:
        assert_same(call(backend=backend, **moved(tensors, candidate.device)), call(backend=reference(), **tensors))

    variants = session.few(candidate.variants()) if candidate.label == "cuda" else [candidate]
    Tally(session, "each operation").run(
        (f"{name}, {variant.label}", functools.partial(trial, call, variant.backend))
        for variant in variants
        for name, call in session.few(list(OPERATIONS.items()))
    )
    Tally(session, "known rows").run(known_trials(session, candidate))


def graphs(session: Session, candidate: Candidate) -> None:
    session.begin(f"graphs-{candidate.label}", "Calls with no sync, and replays on new inputs, against the CPU's.")
    tensors = inputs(session.sized(Workload("normal", 24, dtype=torch.bfloat16)))

    def trial(call: Callable[..., object]) -> None:
        on_device = moved(tensors, candidate.device)
        call(backend=candidate.backend, **on_device)  # compiles
        with timing.no_waiting():
            call(backend=candidate.backend, **on_device)
        compare_replays(call, tensors, candidate)

    Tally(session, "each operation").run((name, functools.partial(trial, call)) for name, call in OPERATIONS.items())


def compare_replays(call: Callable[..., object], tensors: dict[str, Tensor], candidate: Candidate) -> None:
    static = moved(tensors, candidate.device)
    graph = timing.Graph(lambda: call(backend=candidate.backend, **static))
    for step in range(1, min(len(tensors["logits"]), 4)):
        # Each input moves by its own number of rows, so that rows meet new seeds and settings.
        rolled = {name: tensor.roll(step * number, 0) for number, (name, tensor) in enumerate(tensors.items(), 1)}
        for name, tensor in rolled.items():
            static[name].copy_(tensor)
        assert_same(graph.replay(), call(backend=reference(), **rolled))
