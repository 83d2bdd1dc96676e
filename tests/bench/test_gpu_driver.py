"""The GPU report's driver, with small scripts as its jobs: what it does when they crash, hang or find a fault."""

import json
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
from support.targets import Target

from rowseed.bench.gpu import driver, jobs

CHECKOUT = Path(__file__).parents[2]
# Runs the real driver, in which each job runs JOB in place of its own command.
DRIVER = """
import subprocess, sys
from bench.gpu import driver
start = subprocess.Popen
def start_script(command, stdout, **options):
    return start([sys.executable, "-S", "-c", sys.argv[1], stdout.name[:-4], sys.argv[2]], stdout=stdout, **options)
subprocess.Popen = start_script
sys.exit(driver.main(sys.argv[3:]))
"""
JOB = """
import json, os, sys, time
stem, name = sys.argv[1], os.path.basename(sys.argv[1])
deeds = json.loads(sys.argv[2]).get(name, "")
row = {"figures": {"faults": {"value": 2 * ("wrong" in deeds)}}}
results = {"environment": {"capability": "90"}, "tables": [{"rows": [row]}], "left_out": {}}
open(stem + ".json", "w").write(json.dumps(results))
rows = f"| 17 right in {name} |\\n" * (300 if "long" in deeds else 1)
open(stem + ".md", "w").write(f"A machine.\\n\\n## {name}\\n\\nA caption.\\n\\n| a |\\n| --- |\\n{rows}")
print("========= Invalid __global__ read" if "stray" in deeds else os.environ.get("CUDAARCHS"), flush=True)
if "terminate" in deeds:
    os.kill(os.getppid(), 15)
if "hang" in deeds:
    time.sleep(600)
if "crash" in deeds:
    os.abort()
"""


class Run:
    def __init__(self, out, deeds, *arguments):
        command = [sys.executable, "-S", "-c", DRIVER, JOB, json.dumps(deeds), "--out", out, *arguments]
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=300)
        assert not done.stderr
        assert {path.name for path in out.iterdir()} == {"report.md", "report.json", "report.tar.gz"}
        self.code, self.printed, self.markdown = done.returncode, done.stdout, (out / "report.md").read_text()
        self.statuses = {job["job"]: job["status"] for job in json.loads((out / "report.json").read_text())["jobs"]}
        with tarfile.open(out / "report.tar.gz") as archive:
            self.files = {member.name: archive.extractfile(member).read() for member in archive}


def test_the_most_valuable_tables_come_first_and_end_the_output(tmp_path):
    run = Run(tmp_path, dict.fromkeys(("sweep-cuda", "sweep-triton", "worst-cuda"), "long"))
    first = ["answers-cuda", "targets-cuda", "answers-triton", "targets-triton", "peers-cuda"]
    assert [line.split(":")[0] for line in run.printed.splitlines() if line.split(":")[0] in first] == first
    tail = run.printed[-12_000:]
    assert run.code == 0 and "# GPU report" in tail and all(f"| 17 right in {name} |" in tail for name in first)
    assert "## worst-cuda" in run.markdown and "## worst-cuda" not in tail
    assert run.files["jobs/build.log"] == b"90-real\n"


def test_a_crash_or_a_wrong_answer_fails_the_run_but_costs_no_other_job(tmp_path):
    deeds = {"build": "crash", "answers-cuda": "wrong", "targets-cuda": "stray", "compile-triton-sample": "crash"}
    run = Run(tmp_path, deeds, "answers", "targets")
    assert run.code == 1 and run.printed.splitlines()[-1].startswith("Failed: build, answers-cuda, targets-cuda.")
    assert run.statuses["build"] == f"FAILED: exit status {-signal.SIGABRT}"
    assert (run.statuses["answers-cuda"], run.statuses["targets-triton"]) == ("FAILED: 2 wrong", "ok")


@pytest.mark.parametrize("deeds, status, code", [("hang", "out of time", 0), ("wrong, hang", "FAILED: 2 wrong", 1)])
@pytest.mark.whole
def test_a_timeout_keeps_its_tally_and_is_no_wrong_answer(tmp_path, deeds, status, code):
    run = Run(tmp_path, {"answers-cuda": deeds}, "answers-cuda", "--rehearsal", __file__, "--minutes", "0.15")
    assert (run.statuses["answers-cuda"], run.code) == (status, code)
    assert "| 17 right in answers-cuda |" in run.printed


def test_sigterm_leaves_the_results_so_far(tmp_path):
    run = Run(tmp_path, {"targets-cuda": "terminate, hang"})
    statuses = [run.statuses[name] for name in ("answers-cuda", "targets-cuda", "answers-triton")]
    assert run.code == 1 and statuses == ["ok", "interrupted", "not started"]
    assert "| 17 right in targets-cuda |" in run.printed


def test_a_machine_that_cannot_run_the_report_fails_it(tmp_path):
    run = Run(tmp_path, {"machine-torch": "crash"})
    assert run.code == 1 and run.statuses["build"] == "not started" and "The end of machine-torch.log" in run.printed


def test_helpers_pause_while_a_job_is_timed(tmp_path):
    runner = jobs.Runner(tmp_path, {}, lambda job: None)
    helper = jobs.Job("helper", ["/bin/sh", "-c", "/bin/sleep 0.3; echo done"], helper=True)
    runner.start(helper, 60)
    with runner.helpers_paused():
        runner.run([jobs.Job("timed", ["/bin/sleep", "1"])], 60)
        assert (tmp_path / "helper.log").read_text() == ""
    deadline = time.monotonic() + 60
    while helper.status != jobs.OK and time.monotonic() < deadline:
        runner.run([jobs.Job("other", ["/bin/sleep", "0.1"])], 60)
    assert (tmp_path / "helper.log").read_text() == "done\n"


@pytest.mark.parametrize("words, cause", [(["raeds"], "no stage 'raeds'"), (["--minutes", "nan"], "positive")])
def test_a_bad_argument_is_named(words, cause, capsys):
    with pytest.raises(SystemExit):
        driver.main(words)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("job", ["graphs-cuda", "targets-cuda", "steps-cuda"])
@pytest.mark.whole
def test_a_rehearsed_job_replays_graphs_of_the_real_kernel(job, tmp_path):
    Target.or_skip("cuda")
    script = Path(__file__).with_name("rehearse.py")
    subprocess.run([sys.executable, script, "--rehearsal", "--brief", job], cwd=tmp_path, check=True)
    rows = [row for table in json.loads((tmp_path / f"{job}.json").read_text())["tables"] for row in table["rows"]]
    assert rows and not any(row["figures"].get("faults", {}).get("value") for row in rows)
