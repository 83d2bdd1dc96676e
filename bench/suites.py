"""The suites of `rowseed bench`."""

from collections.abc import Callable

from . import cpu_growth, cpu_speed, overview, timing
from .session import Session
from .workloads import Unavailable

SUITES: dict[str, tuple[Callable[[Session], None], str]] = {
    "overview": (overview.overview, "every setting, kind of logits and size, beside a plain read and torch"),
    "reads": (cpu_speed.reads, "the usual cases, for each instruction set and dtype"),
    "worst": (cpu_speed.worst, "inputs built to defeat pruning"),
    "peers": (cpu_speed.peers, "beside torch and, if llama-cli is on PATH, llama.cpp"),
    "logprobs": (cpu_speed.logprobs, "log-probabilities and their gradient, beside log_softmax"),
    "latency": (cpu_speed.latency, "one row, beside argmax"),
    "threads": (cpu_speed.threads, "two threads beside one"),
    "memory": (cpu_growth.scratch, "peak memory"),
    "scaling": (cpu_growth.scaling, "ten times the batch and the vocabulary (needs 4 GB)"),
}


def run(name: str, session: Session) -> None:
    try:
        with timing.threads(1):
            SUITES[name][0](session)
    except Unavailable as reason:
        session.leave_out(f"the {name} suite", reason)
