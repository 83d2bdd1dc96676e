"""Builds rowseed from this checkout, then checks and times it on a GPU, with no network.

The most valuable jobs run first, and the results are written again as each ends. The exit status is 1 after a wrong
answer or a crash. A missed speed target, or a job that ran out of time, is only reported.
"""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from .jobs import FAILED, NOT_STARTED, OK, PROCESSORS, Job, Runner
from .summary import Summary

CHECKOUT = Path(__file__).resolve().parents[2]


class Phase(NamedTuple):
    """Jobs that run side by side. Each is named STAGE-BACKEND."""

    names: str
    share: float  # of the time that is left, at most
    timed: bool = False


PHASES = (
    Phase("answers-cuda", 0.15),
    Phase("targets-cuda", 0.25, timed=True),
    Phase("steps-cuda", 0.15, timed=True),
    Phase("answers-triton", 0.3),
    Phase("targets-triton", 0.25, timed=True),
    Phase("steps-triton", 0.15, timed=True),
    Phase("peers-cuda", 0.25, timed=True),
    Phase(
        "warm_up-auto graphs-cuda graphs-triton large-cuda large-triton random-cuda random-triton answers-torch "
        "memcheck-cuda racecheck-cuda memcheck-triton racecheck-triton cold-triton answers-jax",
        0.5,
    ),
    Phase("sweep-cuda", 0.35, timed=True),
    Phase("sweep-triton", 0.4, timed=True),
    Phase("peers-triton", 0.4, timed=True),
    Phase("worst-cuda", 0.4, timed=True),
    Phase("worst-triton", 0.5, timed=True),
    Phase("workloads-cuda", 0.6, timed=True),
    Phase("targets-jax", 1, timed=True),
)
_SETUP_SHARE, _BUILD_SHARE = 0.2, 0.4
_SANITIZERS = ("memcheck", "racecheck")
# Triton compiles one kernel at a time. So during the build, each of these parts of startup.py gets a process.
COMPILED_AHEAD = (
    *("answers", "sample", "sample_with_logprobs", "logprobs", "count_kept", "kept_mask", "filter_logits"),
    *("verify_draft", "apply_penalties", "step", "step_with_logprobs", "step_with_drafts", "sweep", "peers"),
)


def _stage(name: str) -> str:
    stage = name.partition("-")[0]
    return "sanitizer" if stage in _SANITIZERS else stage


STAGES = ("build", *dict.fromkeys(_stage(name) for phase in PHASES for name in phase.names.split()))


class Driver:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.end: float = time.monotonic() + arguments.minutes * 60
        self.rehearsal: Path | None = arguments.rehearsal and arguments.rehearsal.resolve()
        self.peers, self.scratch = arguments.peers.resolve(), scratch
        stages = arguments.stages or STAGES
        # The Python files alone install in seconds. They serve Triton during the build, and if the build fails.
        self.built, self.unbuilt = scratch / "built", scratch / "unbuilt"
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        self.environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(self.built), str(self.unbuilt), *map(os.path.abspath, inherited)]),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            **dict.fromkeys(("HF_HUB_OFFLINE", "PYTHONUNBUFFERED", "OMP_NUM_THREADS"), "1"),
        }
        self.setup = [self.install("install", self.unbuilt, "wheel.cmake=false"), self.worker("machine-torch")]
        # Only a rehearsal can do without the build, since it has an installed rowseed.
        builds = "build" in stages or not self.rehearsal
        self.build = [self.install("build", self.built, f"build-dir={scratch / 'cmake'}")] if builds else []
        parts = COMPILED_AHEAD[: None if self.rehearsal else PROCESSORS - 1] if builds else ()
        self.helpers = [self.worker(f"compile-triton-{part}", helper=True) for part in parts]
        self.phases = [
            (phase, jobs)
            for phase in PHASES
            if (jobs := [self.worker(name) for name in phase.names.split() if {name, _stage(name)} & set(stages)])
        ]
        folder = scratch / "jobs"
        folder.mkdir()
        everything = [*self.setup, *self.build, *(job for _, jobs in self.phases for job in jobs)]
        self.summary = Summary(everything, folder, arguments.out)
        self.runner = Runner(folder, self.environment, self.record)

    def run(self) -> None:
        self.summary.write()
        for job in self.setup:
            self.runner.run([job], self.time_for(_SETUP_SHARE))
            if job.status != OK:
                job.status = job.status if job.status.startswith(FAILED) else f"{FAILED}: {job.status}"
                return
        for job in self.helpers:
            self.runner.start(job, self.time_for(1))
        for job in self.build:
            capability = self.summary.results(self.setup[-1])["environment"]["capability"]
            job.environment |= {"ROWSEED_CUDA": "1", "CUDAARCHS": f"{capability}-real"}
            self.runner.run([job], self.time_for(_BUILD_SHARE))
        for number, (phase, jobs) in enumerate(self.phases):
            later_shares = sum(later.share for later, _ in self.phases[number:])  # few stages get all of the time
            with self.runner.helpers_paused() if phase.timed else contextlib.nullcontext():
                ready = [job for job in jobs if job.status == NOT_STARTED]
                self.runner.run(ready, self.time_for(phase.share / min(1, later_shares)))

    def time_for(self, share: float) -> float:
        return share * (self.end - time.monotonic())

    def install(self, name: str, site: Path, setting: str) -> Job:
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--verbose"]
        # From Python 3.12 the wheel is tagged abi3, which one with no extension may only be if it says platlib.
        settings = [f"--config-settings={each}" for each in (setting, "wheel.platlib=true")]
        command = ["-m", "pip", "install", *offline, *settings, f"--target={site}"]
        return Job(name, [sys.executable, *command, str(CHECKOUT)])

    def worker(self, name: str, helper: bool = False) -> Job:
        start = (str(self.rehearsal), "--rehearsal") if self.rehearsal else ("-m", "rowseed.bench.gpu.worker")
        places = [f"--checkout={CHECKOUT}", f"--peers={self.peers}", f"--site={self.scratch}"]
        job = Job(name, [sys.executable, *start, name, *places], helper=helper)
        stage = name.partition("-")[0]
        if stage in ("warm_up", "cold"):
            job.environment["TRITON_CACHE_DIR"] = str(self.scratch / f"cache-{stage}")
        if name.endswith("-jax"):
            job.environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU's memory
            if not find_spec("jax"):
                job.status = "no JAX"
        if stage in _SANITIZERS and not self.rehearsal:  # the simulator makes those checks itself
            job.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or a stray access would land in torch's pool
            if program := shutil.which("compute-sanitizer", path=self.environment["PATH"]):
                job.command[:0] = [program, "--tool", stage, "--report-api-errors", "no", "--error-exitcode", "1"]
            else:
                job.status = "no compute-sanitizer"
        return job

    def record(self, job: Job) -> None:
        print(f"{job.name}: {self.summary.status(job)} ({job.seconds:.0f} s)", flush=True)
        self.summary.write()


def _parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = f"{', '.join(STAGES)}, or one job, such as answers-cuda"
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {known} (default: all)")
    parser.add_argument("--out", type=Path, default="gpu-report", help="for the results (default: %(default)s)")
    parser.add_argument("--peers", type=Path, default=CHECKOUT / "gpu-peers", help="what `make gpu-peers` packed")
    parser.add_argument("--minutes", type=float, help="the limit for it all (default: 9, or 90 for a rehearsal)")
    parser.add_argument("--rehearsal", type=Path, metavar="SCRIPT", help="runs a tiny worker with no GPU")
    arguments = parser.parse_args(words)
    names = [name for phase in PHASES for name in phase.names.split()]
    if unknown := [stage for stage in arguments.stages if stage not in (*STAGES, *names)]:
        parser.error(f"there is no stage {unknown[0]!r}: choose from {known}")
    if arguments.rehearsal and not arguments.rehearsal.is_file():
        parser.error(f"--rehearsal must be a script, and there is no {arguments.rehearsal}")
    if arguments.minutes is None:
        arguments.minutes = 90 if arguments.rehearsal else 9
    if not 0 < arguments.minutes < float("inf"):
        parser.error(f"--minutes must be a positive number, got {arguments.minutes}")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")
    return arguments


def main(words: list[str] | None = None) -> int:
    arguments = _parse(words)
    with tempfile.TemporaryDirectory(prefix="rowseed-report-") as scratch:
        driver = Driver(arguments, Path(scratch))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(driver.runner, "interrupted", True))
        try:
            driver.run()
        finally:
            driver.runner.end_all()
            driver.summary.write()
            print(f"\n{driver.summary.gist()}", flush=True)
        return int(driver.runner.interrupted or bool(driver.summary.failed()))


if __name__ == "__main__":
    sys.exit(main())
