"""Vocabulary shards beside a gather of the logits: the bytes that a rank receives, and the time over gloo."""

import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import rowseed
from rowseed.distributed import VocabShard, sample_sharded

from . import script, workloads
from .report import at_most
from .session import Session, ratio
from .timing import ColdLogits, Contender, Timing
from .workloads import MIXED, TOP_K_TOP_P, Workload

WORKLOAD = Workload(batch=64, dtype=torch.bfloat16)
SHARDED, GATHERED = "sample_sharded", "gather, then sample"
_RANKS = 2


def run(session: Session) -> None:
    traffic(session)
    speed(session)


class _Tally(VocabShard):
    """The first of some even slices. It adds up what its collectives would bring: their sizes depend on no data."""

    def __init__(self, vocab: int, ranks: int) -> None:
        self._bounds, self._place, self._places = (0, vocab // ranks, vocab), 0, list(range(ranks))
        self.ranks, self.collectives, self.received = ranks, 0, 0

    def _gather(self, own: Tensor) -> Tensor:
        self.collectives += 1
        self.received += own.nbytes * (self.ranks - 1)
        return own.repeat(self.ranks, 1, 1)

    def _reduce(self, own: Tensor, largest: bool = False) -> Tensor:
        self.collectives += 1
        self.received += own.nbytes * 2 * (self.ranks - 1) // self.ranks
        return own


def traffic(session: Session) -> None:
    session.begin(
        "sharded-bytes",
        "The payload that one of n ranks receives in a call, worked out from the sizes of its collectives: "
        "n - 1 parts for an all-gather, and 2 (n - 1) / n of the tensor for a ring all-reduce.",
    )
    batch, vocab = WORKLOAD.batch, WORKLOAD.vocab
    cases = {setting: workloads.arguments(setting, batch) for setting in workloads.SETTINGS}
    cases["top-k 50, top-p 0.9, joint"] = {**cases[TOP_K_TOP_P], "filter_order": "joint"}
    cases["every setting a tensor"] = tensors = workloads.arguments(MIXED, batch)
    for bound in 50, 128:
        cases[f"every setting a tensor, max_top_k {bound}"] = {**tensors, "max_top_k": bound}
    for ranks in _RANKS, 8, 64:
        local = torch.zeros(1, vocab // ranks, dtype=WORKLOAD.dtype).expand(batch, -1)
        gathered = local.nbytes * (ranks - 1)
        for setting, keywords in cases.items():
            tally = _Tally(vocab, ranks)
            sample_sharded(local, tally, **keywords)
            share = at_most(100 * tally.received / gathered, 2 if ranks == _RANKS else None)
            session.add(
                {**WORKLOAD.describe(), "ranks": ranks, "setting": setting},
                {"collectives": tally.collectives, "bytes": tally.received, "% of a gather": share},
            )


def speed(session: Session) -> None:
    session.begin("sharded-time", "Two processes of one thread each, over gloo on the loopback interface.")
    workload = session.sized(WORKLOAD)
    session.progress(f"{workload}, on {_RANKS} ranks")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(_RANKS, multiprocessing.get_context("spawn")) as pool,
    ):
        work = functools.partial(_time_on_rank, Path(folder, "meeting"), workload, 1 if session.rehearsal else 41)
        results, _ = pool.map(work, range(_RANKS))
    for setting, times in results.items():
        share = at_most(ratio(times, SHARDED, GATHERED), 1)
        figures = {f"{name}, ms": timing.median / 1e3 for name, timing in times.items()}
        session.add({**workload.describe(), "setting": setting}, {**figures, "sharded / gathered": share}, times)


def _time_on_rank(meeting_file: Path, workload: Workload, rounds: int, rank: int) -> dict[str, dict[str, Timing]]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting_file.as_uri(), timedelta(minutes=2), world_size=_RANKS, rank=rank)
    width = workload.vocab // _RANKS
    shard = VocabShard(rank * width, (rank + 1) * width, workload.vocab)
    whole = workload.logits()
    cold = ColdLogits(whole[:, shard.start : shard.stop].contiguous())
    parts = [torch.empty_like(cold.next()) for _ in range(_RANKS)]

    def gather_and_sample(local: Tensor, **keywords: Any) -> Tensor:
        dist.all_gather(parts, local)
        return rowseed.sample(torch.cat(parts, 1, out=whole), **keywords)

    results = {}
    for setting in workloads.USUAL_SETTINGS:
        keywords = workloads.arguments(setting, workload.batch)
        sharded: Callable[..., Tensor] = functools.partial(sample_sharded, shard=shard, **keywords)
        gathered: Callable[..., Tensor] = functools.partial(gather_and_sample, **keywords)
        if not torch.equal(sharded(cold.next()), gathered(cold.next())):
            raise RuntimeError(f"with {setting}, the shards' tokens are not those of the whole rows")
        # The ranks must stay in step, so the rounds are counted, not clocked.
        seconds = [(_seconds(sharded, cold), _seconds(gathered, cold)) for _ in range(rounds)]
        results[setting] = dict(zip((SHARDED, GATHERED), map(Timing.of, zip(*seconds, strict=True)), strict=True))
    dist.destroy_process_group()
    return results


def _seconds(contender: Contender, cold: ColdLogits) -> float:
    dist.barrier()
    start = time.perf_counter()
    contender(cold.next())
    return time.perf_counter() - start


if __name__ == "__main__":
    script.main("sharded", run, __doc__)
