"""Whether a run fits a model and its stated settings, from one forward pass for each sample."""

import array
import dataclasses
import heapq
import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from .causes import Finding, Judged, examine
from .evidence import ENOUGH, Tally
from .passages import Passage
from .samples import Key, Sample, stored_lead

_HELD_TOKENS = 2048  # whose logits a pool keeps, to try guesses on
_WORST = 5
_EDITED = "up to the first token that differs, the logits are the run's, so that token was changed"


class Miss(NamedTuple):
    margin: float
    sample: Sample
    position: int
    drawn: int


@dataclasses.dataclass
class Report:
    finding: Finding
    tokens: int
    margins: Tensor  # of the tokens that differ
    worst: list[Miss]
    suspects: list[Key]  # those that the finding is about, if the others fit

    @property
    def mean_margin(self) -> float:
        """Over all tokens. A token that could not be drawn at all does not count."""
        return float(self.margins[self.margins.isfinite()].sum()) / self.tokens


@dataclasses.dataclass
class _Pool:
    """It holds its first tokens. The worst ones would make any guess look better than it is."""

    judged: Judged = dataclasses.field(default_factory=list)
    tally: Tally = dataclasses.field(default_factory=Tally)
    held: int = 0

    def add(self, judged: Judged, tally: Tally) -> None:
        self.tally += tally
        for passage, result in judged:
            if self.held < _HELD_TOKENS:
                self.judged.append((passage, result))
                self.held += len(passage)


def audit(
    samples: Collection[Sample], logits_of: Callable[[Sample], Iterable[Tensor]], tolerance: float | None = 1
) -> Report:
    """`logits_of` gives the logits of a sample's tokens, in pieces. With no `tolerance`, they are the run's own, to the
    bit, so one miss fails it.

    A sample that fails on its own is held apart, so that a few bad ones are not lost among many good ones.
    """
    failed, others, suspects, alone = _Pool(), _Pool(), [], 0.0
    margins, worst = array.array("f"), list[Miss]()
    all_edited = True
    for sample in samples:
        own = _Pool()
        for logits in logits_of(sample):
            passage = Passage(sample, own.tally.tokens + torch.arange(len(logits), device=logits.device), logits)
            result = passage.redraw()
            columns = [column[result.missed].tolist() for column in (result.margins, passage.positions, result.tokens)]
            margins.extend(columns[0])
            misses = [Miss(margin, sample, *rest) for margin, *rest in zip(*columns, strict=True)]
            if tolerance is None:  # a sample's later misses may only follow from its first
                misses = [] if own.tally.misses[0] else misses[:1]
                all_edited &= all(_has_its_leads(passage[passage.positions <= miss.position]) for miss in misses)
            own.add([(passage, result)], Tally.of([result]))
            worst = heapq.nlargest(_WORST, [*worst, *misses], key=lambda miss: miss.margin)
        evidence = own.tally.evidence(tolerance) - math.log10(len(samples))  # each sample is one more chance to fail
        alone = max(alone, evidence)
        (failed if evidence >= ENOUGH else others).add(own.judged, own.tally)
        if evidence >= ENOUGH:
            suspects.append(sample.key)

    total, for_guesses = failed.tally + others.tally, tolerance or 1  # a guess is only near the true setting
    finding = examine(others.judged, others.tally.evidence(tolerance), for_guesses)
    misfit = max(alone, total.evidence(tolerance))
    if suspects and finding.cause is None:
        finding = examine(failed.judged, misfit, for_guesses)
    elif suspects:
        finding, suspects = examine(failed.judged + others.judged, misfit, for_guesses), []
    if tolerance is None and suspects and all_edited:
        finding = Finding(misfit, "edit", _EDITED)
    return Report(
        finding, total.tokens, torch.from_numpy(numpy.array(margins)), worst, suspects if others.tally.tokens else []
    )


def _has_its_leads(passage: Passage) -> bool:
    """A lead is the winner's, whichever token the sample has. Other weights, settings or noise would change it."""
    stated, leads = passage.sample.leads, passage.redraw(with_leads=True).leads
    if stated is None or leads is None or not leads.isfinite().any():
        return False
    return [stated[position] for position in passage.positions.tolist()] == list(map(stored_lead, leads.tolist()))
