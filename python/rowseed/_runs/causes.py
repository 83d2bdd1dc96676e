"""Tries other seeds, offsets and settings on the same logits, to find one that draws a run's tokens."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rowseed import derive_seed
from rowseed._core.settings import FILTER_ORDERS
from rowseed._requests.samplers import ON_HISTORY, SWITCHES, order_of

from .evidence import ENOUGH, Tally, binomial_evidence
from .passages import Guess, Passage, Redrawn
from .samples import Sample

Judged = list[tuple[Passage, Redrawn]]  # drawn again as the run states

_TEMPERATURES = [step / 20 for step in range(41)]
_FACTORS = 0.5, 0.7, 0.8, 0.9, 1.1, 1.25, 1.5, 2.0
_NEAR, _FAR = 4, 64  # the shifts tried for a whole run, and for each sample on its own
_PROBES = 8  # missed tokens that choose a sample's shift
_NOTHING_FITS = "no other setting fits: other weights, another prompt, edited tokens, or more rounding than --tolerance"
_UNRELATED = Guess(settings=lambda sample: {"seed": derive_seed(sample.params.seed, "another seed")})


class Finding(NamedTuple):
    evidence: float
    cause: str | None = None  # None if the tokens fit
    detail: str = ""


def examine(judged: Judged, misfit: float, tolerance: float) -> Finding:
    """`misfit` is the evidence of the misses, which may count more tokens than those whose logits are here.

    A run fails if it misses too often, or if a guess draws its tokens better than chance allows. The second is a sign
    test, on the tokens that only one of the two draws. So it holds however noisy a model's logits are.
    """
    better, guess, results = _best(judged, list(_guesses([passage.sample for passage, _ in judged])))
    evidence = max(misfit, better)
    if evidence < ENOUGH:
        return Finding(evidence)
    if better >= ENOUGH and Tally.of(results).evidence(tolerance) < ENOUGH:
        return Finding(evidence, guess.cause, guess.detail)
    # With the right seed, even a rough copy of the model loses by far less than with noise that is unrelated.
    stated = sum(float(result.margins.clamp(max=10).sum()) for _, result in judged)
    unrelated = sum(float(passage.redraw(_UNRELATED).margins.clamp(max=10).sum()) for passage, _ in judged)
    if stated <= 0.7 * unrelated or all(passage.sample.params.temperature == 0 for passage, _ in judged):
        return Finding(evidence, "weights", _NOTHING_FITS)
    shifts = _own_shifts(judged)
    shifted = Guess(shift=lambda sample: shifts.get(sample.key, 0))
    if shifts and Tally.of(passage.redraw(shifted) for passage, _ in judged).evidence(tolerance) < ENOUGH:
        return Finding(evidence, "offset", f"offsets shifted by {', '.join(map(str, sorted({*shifts.values()})))}")
    return Finding(evidence, "seed", "the stated noise draws the tokens no better than any other: another seed")


def _best(judged: Judged, guesses: list[Guess]) -> tuple[float, Guess, list[Redrawn]]:
    """The guess that misses least, and the evidence that it is better than what is stated.

    A guess gains only on missed tokens, which are few. So those come first, and bound what the rest can show.
    """
    missed = [passage[result.missed] for passage, result in judged if result.missed.any()]
    gains = [sum(int((~passage.redraw(guess).missed).sum()) for passage in missed) for guess in guesses]
    lead, best = 0, (0.0, Guess(), list[Redrawn]())
    for gain, guess in sorted(zip(gains, guesses, strict=True), key=lambda pair: -pair[0]):
        loss, results = 0, []
        for passage, stated in judged:
            if gain - loss <= lead:
                break
            results.append(passage.redraw(guess))
            loss += int((results[-1].missed & ~stated.missed).sum())
        if gain - loss > lead:
            lead, best = gain - loss, (binomial_evidence(gain, gain + loss, 0.5), guess, results)
    return best


def _own_shifts(judged: Judged) -> dict[Any, int]:
    """As where a server counts padding. A shift that draws nearly all of a sample's probes is no chance."""
    shifts: dict[Any, int] = {}
    for passage, result in judged:
        if passage.sample.key in shifts or len(probes := passage[result.missed][:_PROBES]) < _PROBES:
            continue
        for shift in range(-_FAR, _FAR + 1):
            if torch.sum(probes.redraw(Guess(shift=lambda sample, shift=shift: shift)).missed) <= 1:  # type: ignore[misc]
                shifts[passage.sample.key] = shift
                break
    return shifts


def _guesses(samples: list[Sample]) -> Iterator[Guess]:
    """Those that are valid settings for every sample, and change some."""
    for guess in (*_settings(samples), *_seeds()):
        try:
            changed = [dataclasses.replace(it.params, **guess.settings(it)) != it.params for it in samples]
        except ValueError:
            continue
        if any(changed):
            yield guess
    for shift in (*range(-_NEAR, 0), *range(1, _NEAR + 1)):
        yield Guess("offset", f"offsets shifted by {shift:+}", shift=lambda it, by=shift: by)  # type: ignore[misc]
    yield Guess("offset", "offsets that leave out the prompt", shift=lambda it: -len(it.prompt_tokens))
    yield Guess("offset", "offsets that start at 1", shift=lambda it: 1 - len(it.prompt_tokens))


def _with(cause: str, detail: str, **settings: Any) -> Guess:
    return Guess(cause, detail, lambda sample: settings)


def _scaled(factor: float) -> Guess:
    detail = f"about {factor:g} times the stated temperatures"
    return Guess("temperature", detail, lambda it: {"temperature": it.params.temperature * factor})


def _temperature_last(sample: Sample) -> dict[str, Any]:
    others = [name for name in order_of(sample.params) if name != "temperature"]
    return {"samplers": [*others, "temperature"], "filter_order": "top_k_first"}


def _settings(samples: list[Sample]) -> Iterator[Guess]:
    """Of guesses that do equally well, the first is named."""
    for order in FILTER_ORDERS:
        yield _with("filter_order", f'the filter order "{order}"', filter_order=order)
    yield Guess("filter_order", "the temperature after the filters, as in llama.cpp", _temperature_last)
    if len({sample.params.temperature for sample in samples}) > 1:
        yield from map(_scaled, _FACTORS)
    for value in _TEMPERATURES:
        yield _with("temperature", f"a temperature of about {value:g}" if value else "greedy draws", temperature=value)
    for name, switches in SWITCHES.items():
        if name != "temperature":
            yield _with("penalties" if name in ON_HISTORY else "filters", f"{name} left out", **dict.fromkeys(switches))
    yield _with("filters", "no filter at all", top_k=0, top_p=1, min_p=0)
    for k in 20, 40, 50:  # the defaults of servers and models
        yield _with("filters", f"top_k {k}", top_k=k)
    for p in 0.8, 0.9, 0.95:
        yield _with("filters", f"top_p {p}", top_p=p)
    for p in 0.05, 0.1:
        yield _with("filters", f"min_p {p}", min_p=p)
    for penalty in 1.05, 1.1:
        yield _with("penalties", f"repetition_penalty {penalty}", repetition_penalty=penalty)
    yield _with("penalties", "logit_bias left out", logit_bias=())


def _seeds() -> Iterator[Guess]:
    split = "derive_seed(seed, sample), as a server draws n > 1"
    yield Guess("seed", split, lambda it: {"seed": derive_seed(it.params.seed, it.sample)})
    yield Guess("seed", "the seed plus the sample's number", lambda it: {"seed": it.params.seed + it.sample})
    yield Guess("seed", "the seed cut to 32 bits", lambda it: {"seed": it.params.seed % (1 << 32)})
    yield Guess("seed", "the run's seed for all", lambda it: {"seed": int(it.run_seed or it.params.seed)})
