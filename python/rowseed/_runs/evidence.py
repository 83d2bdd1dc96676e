"""How unlikely an honest run is to miss as it does. Evidence is -log10 of a p-value, so 3 is one chance in 1,000."""

import dataclasses
import math
from collections.abc import Iterable

import torch

from .passages import Redrawn

ENOUGH = 3.0
# An honest run misses where its logits were rounded otherwise than the audit's. Each tier has the least gap that it
# counts, and the share of tokens that it allows. Near ties are the most of the first. The second is tokens at a
# filter's edge. Rounding cannot explain the third. The shares were set on bench/detection.py's calibration prompts,
# where they are 2% and 0.1%.
_TIERS = (0.0, 0.04), (0.5, 0.006), (12.0, 1e-7)
USUAL_MISSES = _TIERS[0][1]
MAX_TOLERANCE = 10


def binomial_evidence(hits: int, tries: int, chance: float) -> float:
    """Of so many hits or more."""
    if hits <= tries * chance:
        return 0.0
    counts = torch.arange(hits, min(hits + 100_000, tries) + 1, dtype=torch.float64)  # later terms add nothing
    terms = torch.distributions.Binomial(tries, counts.new_tensor(chance)).log_prob(counts)
    return max(-float(terms.logsumexp(0)) / math.log(10), 0.0)


@dataclasses.dataclass(frozen=True)
class Tally:
    tokens: int = 0
    misses: tuple[int, ...] = (0,) * len(_TIERS)
    slack: float = 0  # the tokens' sum

    @classmethod
    def of(cls, results: Iterable[Redrawn]) -> "Tally":
        total = cls()
        for it in results:
            misses = tuple(int((it.missed & (it.gaps >= gap)).sum()) for gap, _ in _TIERS)
            total += cls(len(it.missed), misses, float(it.slack.sum()))
        return total

    def __add__(self, other: "Tally") -> "Tally":
        misses = tuple(a + b for a, b in zip(self.misses, other.misses, strict=True))
        return Tally(self.tokens + other.tokens, misses, self.slack + other.slack)

    def evidence(self, tolerance: float | None) -> float:
        """Tokens with unequal chances have a lighter tail than tokens that all have their mean (Hoeffding, 1956)."""
        if tolerance is None:  # an exact audit
            return math.inf if self.misses[0] else 0.0
        tiers, scale = zip(self.misses, _TIERS, strict=True), tolerance * self.slack / max(self.tokens, 1)
        return max(binomial_evidence(misses, self.tokens, share * scale) for misses, (_, share) in tiers)
