"""What the benchmark of each engine must get right. A subclass sets `ENGINE`."""

from importlib import import_module

import torch

import rowseed
from rowseed.bench import engines, workloads
from rowseed.bench.engine_steps import OFFSET
from rowseed.bench.session import Session


class BenchmarkChecks:
    def test_the_timed_steps_do_the_work_of_their_setting(self, monkeypatch):
        monkeypatch.delenv("ROWSEED_FILTER_ORDER", raising=False)
        engine = import_module(f"rowseed.bench.engine_steps.{self.ENGINE}")
        logits = workloads.Workload("flat", 32, 2000).logits() * 2
        for setting in engine.SETTINGS:
            settings = workloads.SETTINGS[setting]
            with engine.steps(workloads.row_params(setting, 32), 2000) as steps:
                ours, theirs = (steps[name](logits.clone()) for name in ("rowseed", "engine"))
            order = {"filter_order": "joint"} if self.ENGINE == "sglang" else {}
            assert ours.tolist() == rowseed.sample(logits, workloads.seeds(32), OFFSET, **settings, **order).tolist()
            kept = rowseed.filter_logits(logits, **settings, **order).isfinite()
            if theirs.dim() == 1:
                assert kept[range(32), theirs].all()
            else:  # vLLM's filtered logits, whose float sums may cut a token later
                assert (theirs.isfinite() != kept).sum(1).max() <= 1

    def test_the_benchmark_reports_a_speed_up(self, tmp_path):
        session = Session(torch.device("cpu"), tmp_path / "engines", rehearsal=True)
        engines.run(session)
        [table] = session.report.tables
        assert table.name == f"engines-{self.ENGINE}"
        assert table.rows and all(row.figures["speed-up"].value > 0 for row in table.rows)
