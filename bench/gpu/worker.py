"""One job of the GPU report: one stage, for some backends. driver.py runs it with the checkout's tests/ on the path."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from rowseed import _backends

from .. import plot
from ..session import Session
from ..workloads import Unavailable
from . import checks, peers, speed
from .candidates import Candidate


def run(stage: Callable[[Session, list[Candidate]], None], session: Session, labels: list[str]) -> bool:
    """Whether every backend ran and gave the right answers."""
    candidates = []
    for label in labels:
        candidate = Candidate.of(label, session.device)
        if reason := _backends.why_not(candidate.backend, session.device):
            session.leave_out(label, reason)
        else:
            candidates.append(candidate)
    if candidates:
        stage(session, candidates)
    print(*session.report.closing(), sep="\n")
    counts = [row.figures.get(checks.FAULTS) for table in session.report.tables for row in table.rows]
    return len(candidates) == len(labels) and all(count is None or count.value == 0 for count in counts)


def main() -> int:
    stages: dict[str, Callable[[Session, list[Candidate]], None]] = {
        "answers": checks.answers,
        "random": lambda session, candidates: checks.random(session, candidates, arguments.third),
        "graphs": checks.graphs,
        "sanitizer": checks.sanitized,
        "targets": speed.targets,
        "sweep": speed.sweep,
        "peers": peers.peers,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("backends", nargs="+", choices=("cuda", "triton", "torch"))
    parser.add_argument("--stem", type=Path, required=True, help="the results' path, without a suffix")
    parser.add_argument("--third", type=int, choices=range(3), help="which third of the random stage to run")
    parser.add_argument("--warm-up", action="store_true", help="take one sample of each time, and keep no results")
    parser.add_argument("--rehearsal", action="store_true")
    arguments = parser.parse_args()

    device = torch.device("cpu") if arguments.rehearsal else torch.device("cuda", 0)
    with tempfile.TemporaryDirectory() as scratch:
        stem = Path(scratch, "warm-up") if arguments.warm_up else arguments.stem
        session = Session(device, stem, print, arguments.rehearsal)
        session.one_sample |= arguments.warm_up
        deadline = float(os.environ.get("ROWSEED_REPORT_DEADLINE", time.time() + 60))
        session.deadline = time.monotonic() + deadline - time.time()
        passed = run(stages[arguments.stage], session, arguments.backends)
        try:
            plot.plot_all(session.report, stem.parent)
        except Unavailable as reason:
            session.leave_out("plots", reason)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
