"""The suites of `rowseed bench`."""

from . import cpu_growth, cpu_speed, invariant, overview, runs, samplers, steps, training
from .script import Suite

SUITES: dict[str, tuple[Suite, str]] = {
    "overview": (overview.overview, "every setting, kind of logits and size, beside a plain read and torch"),
    "reads": (cpu_speed.reads, "the usual cases, for each instruction set and dtype"),
    "worst": (cpu_speed.worst, "inputs built to defeat pruning"),
    "peers": (cpu_speed.peers, "beside torch and, if llama-cli is on PATH, llama.cpp"),
    "logprobs": (cpu_speed.logprobs, "log-probabilities and their gradient, beside log_softmax"),
    "steps": (steps.steps, "a whole step with a bias, penalties, DRY and XTC"),
    "samplers": (samplers.samplers, "typical, XTC, DRY and the others, and the audit"),
    "training": (training.training, "entropy, and log-probabilities from hidden states (takes minutes)"),
    "invariant": (invariant.invariant, "batch_invariant's speed and accuracy beside a stock model's (takes minutes)"),
    "generate": (invariant.generate, "rowseed generate, with and without batch invariance (takes minutes)"),
    "latency": (cpu_speed.latency, "one row, beside argmax"),
    "threads": (cpu_speed.threads, "two threads beside one"),
    "memory": (cpu_growth.scratch, "peak memory"),
    "scaling": (cpu_growth.scaling, "ten times the batch and the vocabulary (needs 4 GB)"),
    "runs": (runs.runs, "the memory of diff and audit, for a run and one ten times as long (takes minutes)"),
}
