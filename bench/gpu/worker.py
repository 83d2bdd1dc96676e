"""One job of the GPU report: one stage, on one backend. Its results go to NAME.json and NAME.md as they come in."""

import argparse
import contextlib
import faulthandler
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import rowseed
from rowseed import _backends

from .. import jax_speed, plot
from ..session import Session
from ..workloads import Unavailable
from . import checks, peers, speed, startup, steps
from .candidates import Candidate
from .jobs import DEADLINE, STOPPED_EARLY

_STACK_AFTER_SECONDS = 5  # past its deadline, a job that hangs logs where, shortly before it is killed


def _machine(session: Session, site: Path) -> None:
    """Gives the driver the GPU's architecture, to build for."""
    if not session.rehearsal and not Path(rowseed.__file__).is_relative_to(site):
        sys.exit(f"An editable rowseed at {rowseed.__file__} would hide the new build: use a PYTHON that has none.")
    properties = torch.cuda.get_device_properties(session.device)
    session.report.environment["capability"] = f"{properties.major}{properties.minor}"
    session.save()
    for command in (["nvidia-smi"], ["nvcc", "--version"]):  # for the log
        if shutil.which(command[0]):
            subprocess.run(command, check=False)


def _beside_peers(session: Session, candidate: Candidate) -> None:
    steps.beside_peers(session, candidate)
    peers.batches(session, candidate)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="STAGE-BACKEND, or compile-BACKEND-PART")
    parser.add_argument("--checkout", type=Path, help="for its tests")
    parser.add_argument("--peers", type=Path, help="what `make gpu-peers` packed")
    parser.add_argument("--site", type=Path, help="the folder under which rowseed was installed")
    parser.add_argument("--rehearsal", action="store_true")
    parser.add_argument("--brief", action="store_true", help="rehearses only the first case of each list")
    arguments = parser.parse_args(words)
    stage, backend, *part = arguments.name.split("-")
    stages: dict[str, Callable[[Session, Candidate], None]] = {
        "machine": lambda session, candidate: _machine(session, arguments.site),
        "compile": lambda session, candidate: startup.compile_ahead(session, candidate, *part),
        "warm_up": startup.warm_up,
        "cold": startup.cold,
        "answers": checks.answers,
        "large": checks.large,
        "random": lambda session, candidate: checks.random(session, candidate, arguments.checkout / "tests"),
        "graphs": checks.graphs,
        "memcheck": lambda session, candidate: checks.sanitized(session, candidate, stage),
        "racecheck": lambda session, candidate: checks.sanitized(session, candidate, stage),
        "targets": speed.targets,
        "steps": steps.steps,
        "sweep": speed.sweep,
        "worst": speed.worst,
        "peers": _beside_peers,
        "workloads": peers.other_workloads,
    }
    if backend == "jax":
        stages = {"answers": lambda session, _: checks.jax_answers(session), "targets": lambda s, _: jax_speed.run(s)}

    if not arguments.rehearsal and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To rehearse without one: make gpu-report REHEARSAL=1")
    device = torch.device("cpu") if arguments.rehearsal else torch.device("cuda", 0)
    if backend not in ("auto", "jax") and (reason := _backends.why_not(backend, device)):
        sys.exit(f"The {backend} backend cannot run: {reason}")
    session = Session(device, Path(arguments.name), print, arguments.rehearsal, arguments.brief)
    if DEADLINE in os.environ:
        seconds = float(os.environ[DEADLINE]) - time.time()
        session.deadline = time.monotonic() + seconds
        faulthandler.enable()
        faulthandler.dump_traceback_later(max(seconds, 0) + _STACK_AFTER_SECONDS)
    has_peers = bool({stage, *part} & {"peers", "workloads"})
    with peers.unpacked(session, arguments.peers) if has_peers else contextlib.nullcontext():
        stages[stage](session, Candidate(backend, backend, device))
    if session.stopped_early:
        sys.exit(STOPPED_EARLY)
    if has_peers:
        with contextlib.suppress(Unavailable):  # the tables say as much as the plots
            plot.plot_all(session.report, Path())


if __name__ == "__main__":
    main()
