"""Builds rowseed from this checkout, then checks and times it on a GPU, with no network.

Each job is a process with a time limit, so that a crash or a hang costs only that job. report.md and report.json are
written again whenever a job ends. The exit status is 1 if a job fails, but not if a speed target is missed.
"""

# This file runs as a script before rowseed is built, so it cannot import rowseed.
import argparse
import contextlib
import dataclasses
import datetime
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
STAGES = ("build", "answers", "random", "graphs", "sanitizer", "targets", "sweep", "peers")
_GPU_BACKENDS = ("cuda", "triton")
_FLASHINFER_MODULES = ("sampling", "topk", "cake_sampling")
_GRACE_SECONDS = 15  # a job is told to begin nothing new this long before it is stopped


@dataclasses.dataclass
class Job:
    name: str
    command: list[str]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    optional: bool = False  # it only prepares for another job


@dataclasses.dataclass
class Running:
    job: Job
    process: "subprocess.Popen[bytes]"
    start: float


class Driver:
    def __init__(self, out: Path, site: Path, minutes: float, rehearsal: bool) -> None:
        self.out, self.folder, self.site, self.rehearsal = out, out / "jobs", site, rehearsal
        self.seconds = minutes * 60
        self.end = time.monotonic() + self.seconds
        self.running: list[Running] = []
        self.failed: list[str] = []
        paths = [str(site), str(CHECKOUT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {
            **({"TRITON_INTERPRET": "1"} if rehearsal else _gpu_environment()),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(part) for path in paths for part in path.split(os.pathsep)),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            **dict.fromkeys(("HF_HUB_OFFLINE", "PYTHONUNBUFFERED", "OMP_NUM_THREADS"), "1"),
        }
        self.folder.mkdir(parents=True, exist_ok=True)

    def run(self, stages: list[str]) -> None:
        """Timed stages have the GPU to themselves. The shares of the time leave the last stage over a fifth."""
        if "peers" in stages and importlib.util.find_spec("flashinfer") and not self.rehearsal:
            for name in _FLASHINFER_MODULES:
                code = f"from flashinfer.jit.{name} import gen_{name}_module as spec; spec().build()"
                self.start(Job(f"compile-flashinfer-{name}", [sys.executable, "-c", code], optional=True))
        compiling = list(self.running)
        if "build" in stages and not self.build():
            return
        checks = [job for stage in ("answers", "random", "graphs") if stage in stages for job in self.checks(stage)]
        self.phase(checks + self.warm_ups(stages), 0.18)
        self.phase(self.sanitizers() if "sanitizer" in stages else [], 0.11)
        for stage, share in (("targets", 0.14), ("sweep", 0.1)):
            self.phase([self.worker(stage, stage, *_GPU_BACKENDS)] if stage in stages else [], share)
        if "peers" in stages:
            self.wait(compiling, self.end - 0.22 * self.seconds)
            self.phase([self.worker("peers", "peers", *_GPU_BACKENDS)], 1)

    def build(self) -> bool:
        install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
        install += ["--verbose", "--upgrade", "--target", str(self.site), str(CHECKOUT)]
        self.phase([Job("build", [*install, *["--dry-run"] * self.rehearsal], {"ROWSEED_CUDA": "1"})], 0.25)
        if not self.failed and not self.rehearsal:
            code = (
                f"import rowseed; assert rowseed.__file__.startswith({str(self.site)!r}), "
                "'an editable rowseed hides the new build: use a PYTHON that has none'"
            )
            self.phase([Job("build-import", [sys.executable, "-c", code])], 0.1)
        return not self.failed

    def worker(self, name: str, stage: str, *arguments: str, optional: bool = False) -> Job:
        command = [sys.executable, "-m", "rowseed.bench.gpu.worker", stage, *arguments, "--stem", name]
        return Job(name, command + ["--rehearsal"] * self.rehearsal, optional=optional)

    def checks(self, stage: str) -> list[Job]:
        if self.rehearsal:  # where starting a process is most of the cost
            return [self.worker(stage, stage, *_GPU_BACKENDS, "torch")]
        jobs = [self.worker(f"{stage}-{backend}", stage, backend) for backend in ("cuda", "torch", "triton")]
        if stage == "random":  # Triton compiles one kernel at a time, and its operations have different ones
            jobs[2:] = [self.worker(f"random-triton-{n}", stage, "triton", "--third", str(n)) for n in range(3)]
        return jobs

    def warm_ups(self, stages: list[str]) -> list[Job]:
        """These fill Triton's cache while the checks run, and their times are thrown away."""
        wanted = [] if self.rehearsal else [stage for stage in ("targets", "sweep", "peers") if stage in stages]
        return [self.worker(f"warm-up-{stage}", stage, "triton", "--warm-up", optional=True) for stage in wanted]

    def sanitizers(self) -> list[Job]:
        program = shutil.which("compute-sanitizer", path=self.environment["PATH"])
        jobs = []
        for tool in ("memcheck", "racecheck"):
            for backends in [_GPU_BACKENDS] if self.rehearsal else [(backend,) for backend in _GPU_BACKENDS]:
                job = self.worker("-".join((tool, *backends)), "sanitizer", *backends)
                if program is None:
                    self.forget(job)
                    self.record(job, "left out: compute-sanitizer is not on PATH", 0)
                    continue
                job.command[:0] = [program, "--tool", tool, "--error-exitcode", "1"]
                job.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or a stray access would land in torch's pool
                jobs.append(job)
        return jobs

    def phase(self, jobs: list[Job], share: float) -> None:
        """Runs jobs side by side, for at most a share of the whole time."""
        limit = min(time.monotonic() + share * self.seconds, self.end)
        for job in jobs:
            job.environment["ROWSEED_REPORT_DEADLINE"] = str(time.time() + limit - time.monotonic() - _GRACE_SECONDS)
        self.wait([self.start(job) for job in jobs], limit)

    def start(self, job: Job) -> Running:
        print(f"{job.name} ...", flush=True)
        self.forget(job)
        with (self.folder / f"{job.name}.log").open("wb") as log:
            process = subprocess.Popen(
                job.command,
                cwd=self.folder,
                env=self.environment | job.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that its compilers can be stopped with it
            )
        self.running.append(Running(job, process, time.monotonic()))
        return self.running[-1]

    def wait(self, awaited: list[Running], limit: float) -> None:
        while any(running in self.running for running in awaited):
            for running in list(self.running):
                if running.process.poll() is not None or (running in awaited and time.monotonic() >= limit):
                    self.finish(running)
            time.sleep(0.05)

    def finish(self, running: Running) -> None:
        job, code = running.job, running.process.poll()
        if code is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(running.process.pid, signal.SIGKILL)
            running.process.wait()
        self.running.remove(running)
        trouble = "stopped before it ended" if code is None else f"exit status {code}"
        status = "ok" if code == 0 else trouble if job.optional else f"FAILED: {trouble}"
        self.record(job, status, time.monotonic() - running.start)
        if code != 0 and not job.optional:
            self.failed.append(job.name)
            log = (self.folder / f"{job.name}.log").read_text(errors="replace")
            print("".join(f"    {line}\n" for line in log.splitlines()[-8:]), end="", flush=True)

    def forget(self, job: Job) -> None:
        for path in self.folder.glob(f"{job.name}.*"):
            path.unlink()

    def record(self, job: Job, status: str, seconds: float) -> None:
        """Jobs of earlier runs stay in the report, each with the time at which it ended."""
        print(f"{job.name}: {status} ({seconds:.0f} s)", flush=True)
        ended = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        line = {"job": job.name, "status": status, "seconds": round(seconds), "ended": ended}
        (self.folder / f"{job.name}.status").write_text(json.dumps(line))
        statuses = sorted(self.folder.glob("*.status"), key=lambda path: path.stat().st_mtime_ns)
        jobs = [json.loads(path.read_text()) for path in statuses]
        rows = [list(line), ["---"] * len(line), *(entry.values() for entry in jobs)]
        parts = ["# GPU report\n", "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)]
        for entry, path in zip(jobs, statuses, strict=True):
            if path.with_suffix(".md").exists():
                entry["results"] = json.loads(path.with_suffix(".json").read_text())
                parts += [f"# {entry['job']}\n", path.with_suffix(".md").read_text(encoding="utf-8")]
        (self.out / "report.json").write_text(json.dumps({"format": 1, "jobs": jobs}, indent=1) + "\n")
        (self.out / "report.md").write_text("\n".join(parts), encoding="utf-8")


def _gpu_environment() -> dict[str, str]:
    """Has each compiler build for this GPU alone."""
    try:
        import torch
    except ImportError:
        sys.exit(f"gpu-report: {sys.executable} has no torch: set PYTHON to one that has")
    if not torch.cuda.is_available():
        sys.exit("gpu-report: torch finds no GPU. To rehearse without one: make gpu-report REHEARSAL=1")
    major, minor = torch.cuda.get_device_capability()
    environment = {
        "CUDAARCHS": f"{major}{minor}-real",
        "FLASHINFER_CUDA_ARCH_LIST": f"{major}.{minor}{'a' if major >= 9 else ''}",
    }
    # FlashInfer includes curand.h, which a slim CUDA toolkit lacks and torch's nvidia-curand wheel has.
    if header := next(Path(torch.__file__).parents[1].glob("nvidia/*/include/curand.h"), None):
        environment["FLASHINFER_EXTRA_CUDAFLAGS"] = f"-I{header.parent}"
    return environment


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--out", type=Path, default="gpu-report", help="for the results (default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=7.75, help="the limit for it all (default: %(default)s)")
    parser.add_argument("--rehearsal", action="store_true", help="a tiny run on the CPU, with the installed rowseed")
    arguments = parser.parse_args()
    if unknown := [stage for stage in arguments.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}: choose from {', '.join(STAGES)}")
    if not 0 < arguments.minutes < float("inf"):
        parser.error(f"--minutes must be a positive number, got {arguments.minutes}")
    site = CHECKOUT / "build" / ("gpu-rehearsal" if arguments.rehearsal else "gpu-report")
    stages = arguments.stages or list(STAGES)
    if not arguments.rehearsal and not (site / "rowseed").exists():
        stages = ["build", *stages]
    driver = Driver(arguments.out.resolve(), site, arguments.minutes, arguments.rehearsal)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        driver.run(stages)
    except KeyboardInterrupt:
        return 130
    finally:
        for running in list(driver.running):
            driver.finish(running)
    print(f"Wrote {arguments.out / 'report.md'}.", f"Failed: {', '.join(driver.failed)}." if driver.failed else "")
    return int(bool(driver.failed))


if __name__ == "__main__":
    sys.exit(main())
