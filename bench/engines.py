"""A sampling step with and without rowseed, for the engine installed here: vLLM, else SGLang, else transformers."""

import time
from importlib import import_module
from importlib.metadata import distributions, version

import torch

from . import script, timing, workloads
from .report import Figure, at_least
from .session import Session, ratio
from .timing import ColdLogits, Contender, Sampler
from .workloads import Unavailable, Workload

ENGINES = ("vllm", "sglang", "transformers")


def _installed(name: str) -> bool:
    """By its metadata, since any folder of that name could be imported."""
    return any(distributions(name=name))


def installed_engine() -> str:
    return next(filter(_installed, ENGINES), ENGINES[-1])


def run(session: Session) -> None:
    name = installed_engine()
    if not _installed(name):
        raise Unavailable("it needs vLLM, SGLang or transformers")
    engine = import_module(f".engine_steps.{name}", __package__)
    session.report.environment["versions"][name] = version(name)
    session.begin(f"engines-{name}", f"One thread. {engine.ABOUT}")
    with timing.threads(1):
        for subject in session.subjects([Workload(kind, batch=64) for kind in ("normal", "peaked")]):
            for setting in engine.SETTINGS:
                params = workloads.row_params(setting, subject.workload.batch)
                with engine.steps(params, subject.workload.vocab) as steps:
                    samplers = {label: _on_fresh_logits(step, subject.cold) for label, step in steps.items()}
                    times = subject.time(setting, samplers, 2.0)
                figures = {f"{label}, µs": Figure(times[label].median) for label in steps}
                speedup = ratio(times, "engine", "rowseed")
                figures["speed-up"] = at_least(speedup, engine.TARGET) if engine.TARGET else Figure(speedup)
                subject.add(setting, figures, times)


def _on_fresh_logits(step: Contender, cold: ColdLogits) -> Sampler:
    """Engines overwrite their logits, so these are written anew before the clock starts, as by a model."""
    logits = torch.empty_like(cold.next())

    def sample() -> float:
        logits.copy_(cold.next())
        start = time.perf_counter()
        step(logits)
        return time.perf_counter() - start

    sample()
    return sample


if __name__ == "__main__":
    script.main(f"engines-{installed_engine()}", run, __doc__)
