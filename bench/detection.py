"""How well `rowseed audit` finds a fault and names its cause, on a real model. It takes about 50 minutes on one core.

A fault of the sampler is a run whose statement is wrong. So honest samples serve for those too, stated otherwise.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from rowseed import SamplingParams, derive_seed
from rowseed._runs import forward
from rowseed._runs.audit import Report, audit
from rowseed._runs.drawing import draw
from rowseed._runs.model import Model
from rowseed._runs.prompts import Prompt
from rowseed._runs.samples import Sample
from rowseed._runs.texts import ids_of

from . import script
from .report import Figure, at_least
from .session import Session
from .workloads import REAL_MODEL

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTINGS: dict[str, Any] = {"top_k": 50, "top_p": 0.95}
_OPENINGS = "The history of {} begins", "My grandmother knew all about {}. One day", "Three facts about {}:\n1."
_REQUESTS = "Explain {} to a child, at length.", "Write a short story that involves {}."
# The audit's allowances were set on the first topics, and are judged on the second.
_CALIBRATION = "bicycles, rain, chess, volcanoes, bread, lighthouses, sorting algorithms, jazz, bees, taxes"
_HELD_OUT = (
    "glaciers, tea, railways, prime numbers, owls, pottery, vaccines, opera, compilers, deserts, football, maps, "
    "coral reefs, inflation, clocks, origami, comets, cheese, bridges, sleep, libraries, radio, mushrooms, sailing, "
    "elections, databases, silk, earthquakes, photography, wolves, calendars, batteries, gardening, poetry, rivers, "
    "encryption, salt, architecture, whales, insurance"
)


def _stated(**changes: Any) -> Callable[[Sample], Sample]:
    return lambda sample: sample.with_settings(**changes)


# Each with the cause that the audit should name. The logits stay those of the true prompt.
_FAULTS: dict[str, tuple[str, Callable[[Sample], Sample]]] = {
    "temperature 1.1 times the stated": ("temperature", _stated(temperature=1 / 1.1)),
    "another seed": ("seed", lambda sample: _stated(seed=sample.params.seed ^ 1)(sample)),
    "offsets 1 too low": ("offset", lambda it: msgspec.structs.replace(it, prompt_tokens=[0, *it.prompt_tokens])),
    "top_k_first for joint": ("filter_order", _stated(filter_order="joint")),
}
_FOUR_BITS, _HONEST = "4-bit weights", "honest bfloat16"
Scored = tuple[Sample, list[Tensor]]


@dataclasses.dataclass
class _Trial:
    session: Session
    name: str
    length: int  # of a sample
    per_run: int
    reports: dict[tuple[str, int], list[Report]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )

    def __post_init__(self) -> None:
        self.auditor = Model(self.name, None, "float32", self.session.device)

    def scored(self, topics: str, four_bits: bool = False) -> Iterator[Scored]:
        """Samples of full length without end, each with a seed of its own, and their float32 logits."""
        server = _server(self.name, self.session.device, four_bits)
        prompts: list[Any] = [form.format(topic) for topic in topics.split(", ") for form in _OPENINGS]
        if server.tokenizer.chat_template:
            asked = itertools.product(topics.split(", "), _REQUESTS)
            prompts += [[{"role": "user", "content": form.format(topic)}] for topic, form in asked]
        order = torch.randperm(len(prompts), generator=torch.Generator().manual_seed(0)).tolist()
        samples = (
            Sample(
                id=number,
                tokens=[],
                prompt_tokens=ids_of(server.tokenizer, Prompt(number, prompts[place], "a prompt", {}, {}), None),
                params=SamplingParams(seed=derive_seed(int(four_bits), topics, number), **_SETTINGS),
                max_new_tokens=self.length,
                end_tokens=server.end_tokens,
            )
            for number, place in enumerate(itertools.cycle(order))
        )
        while batch := list(itertools.islice(samples, 6 * self.per_run)):
            whole = [sample for sample in draw(server, batch) if len(sample.tokens) == self.length]
            yield from ((sample, list(forward.logits(self.auditor, sample))) for sample in whole)

    def judge(self, kind: str, run: Sequence[Scored], state: Callable[[Sample], Sample] = lambda it: it) -> None:
        logits = {sample.key: pieces for sample, pieces in run}
        report = audit([state(sample) for sample, _ in run], lambda sample: logits[sample.key])
        self.reports[kind, len(run)].append(report)

    def runs(self, kind: str, scored: Iterator[Scored], count: int) -> Iterator[list[Scored]]:
        """No two share a sample. Each is judged, and so are its first three samples, as short runs."""
        for number in range(count):
            self.session.progress(f"{kind}, run {number + 1} of {count}")
            self.judge(kind, run := list(itertools.islice(scored, self.per_run)))
            for own in run[:3]:
                self.judge(kind, [own])
            yield run


def _server(name: str, device: torch.device, four_bits: bool) -> Model:
    """In bfloat16. Products are summed in float32, as on a GPU; on most CPUs that is also far faster."""
    server = Model(name, None, "bfloat16", device)
    server.leave_settings_to_params()
    for layer in server.network.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer.weight.detach().float()
            if four_bits and layer is not server.network.get_output_embeddings():
                groups = weight.view(-1, 32)
                low, high = groups.aminmax(dim=1, keepdim=True)
                step = (high - low).clamp(min=1e-8) / 15
                weight = (((groups - low) / step).round() * step + low).view_as(weight)
            layer.forward = functools.partial(_linear, weight)  # type: ignore[method-assign, assignment]
    return server


def _linear(weight: Tensor, states: Tensor) -> Tensor:
    return torch.nn.functional.linear(states.float(), weight).to(states.dtype)


def _auc(faulty: list[Report], honest: list[Report]) -> float:
    """Of the audit's own evidence. Where that ties, as at none, the mean margin decides."""
    scores = ([(it.finding.evidence, it.mean_margin) for it in reports] for reports in (faulty, honest))
    return sum((a > b) + (a == b) / 2 for a, b in itertools.product(*scores)) / (len(faulty) * len(honest))


def _add(trial: _Trial, kind: str, samples: int, cause: str | None, auc_is_target: bool = False) -> None:
    reports, is_long = trial.reports[kind, samples], samples > 1
    tokens, margins = sum(it.tokens for it in reports), torch.cat([it.margins for it in reports])
    failed = 100 * sum(it.finding.cause is not None for it in reports) / len(reports)
    figures: dict[str, Figure | float | str] = {
        "runs": str(len(reports)),
        "% differ": 100 * len(margins) / tokens,
        "% by over 0.5": 100 * int((margins >= 0.5).sum()) / tokens,
        "mean margin": sum(it.mean_margin for it in reports) / len(reports),
        "% failed": Figure(failed, "< 1", failed < 1) if cause is None else failed,
    }
    if cause is not None:
        named = 100 * sum(it.finding.cause == cause for it in reports) / len(reports)
        auc = _auc(reports, trial.reports[_HONEST, samples])
        figures["% right cause"] = at_least(named, 95) if is_long else named
        figures["AUC"] = Figure(f"{auc:.4f}", *((">= 0.999", auc >= 0.999) if auc_is_target else ()))  # type: ignore[arg-type]
    trial.session.add({"setting": kind, "tokens": samples * trial.length}, figures)


def detection(session: Session) -> None:
    trial = _Trial(session, *((REAL_MODEL, 4, 2) if session.rehearsal else (MODEL, 100, 10)))
    calibrated, honest, faulty = (1, 1, 1) if session.rehearsal else (10, 120, 40)
    about = f"{trial.name} in bfloat16, at top-k 50 and top-p 0.95, against float32 logits."
    session.begin("calibration", f"{about} The audit's allowances were set on these prompts.")
    list(map(len, trial.runs("calibration", trial.scored(_CALIBRATION), calibrated)))
    _add(trial, "calibration", trial.per_run, None)

    session.begin("detection", f"{about} Held-out prompts.")
    for number, run in enumerate(trial.runs(_HONEST, trial.scored(_HELD_OUT), honest)):
        for kind, (_, state) in _FAULTS.items() if number < faulty else ():
            trial.judge(kind, run, state)
    list(map(len, trial.runs(_FOUR_BITS, trial.scored(_HELD_OUT, four_bits=True), max(faulty // 2, 1))))
    for samples in 1, trial.per_run:
        _add(trial, _HONEST, samples, None)
        _add(trial, _FOUR_BITS, samples, "weights", auc_is_target=samples == 1)
    for kind, (cause, _) in _FAULTS.items():
        _add(trial, kind, trial.per_run, cause, auc_is_target=cause == "temperature")


if __name__ == "__main__":
    script.main("detection", detection, __doc__)
