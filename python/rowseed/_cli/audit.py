"""Says whether a model with the stated settings drew a run's tokens, and if not, the likely cause.

It makes one forward pass for each sample. The exit status is 0 if the run fits, and 1 if not. The audit of a
batch-invariant run is exact. Any other is statistical evidence: see docs/audit.md.
"""

import argparse
import json
import math
from collections.abc import Iterator
from importlib import import_module, util
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rowseed import _terminal
from rowseed._invariant import ARITHMETIC
from rowseed._runs import DTYPES, forward
from rowseed._runs.audit import Miss, Report, audit
from rowseed._runs.causes import Finding
from rowseed._runs.ends import misreports
from rowseed._runs.evidence import MAX_TOLERANCE
from rowseed._runs.reading import open_run
from rowseed._runs.samples import Sample
from rowseed._runs.texts import text_of

from . import flags

if TYPE_CHECKING:
    from rowseed._runs.model import Model

SUMMARY = "check that a model and its settings drew a run's tokens"
_EDGES = 0.01, 0.03, 0.1, 0.3, 1, 3, 10
_Weights = tuple[str | None, str | None, str | None]  # a model, its revision and its digest
_Arithmetic = tuple[int | None, str | None, str | None]  # `batch_invariant`, the dtype, and transformers' version
_CONTEXT, _BAR, _ENOUGH_TOKENS = 12, 40, 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="RUN", help="from rowseed generate, or from a server's replies")
    parser.add_argument("--model", metavar="NAME", help="a name on the Hub, or a folder (default: the run's)")
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit on the Hub (default: the run's)")
    about = "of the audit's pass (default: a batch-invariant run's own, else float32)"
    parser.add_argument("--dtype", choices=DTYPES, help=about)
    about = "cpu, cuda or cuda:N (default: cpu for a batch-invariant run, else a GPU if there is one)"
    parser.add_argument("--device", help=about)
    about = "allow this many times the usual misses (default: no miss for a batch-invariant run, else 1)"
    parser.add_argument("--tolerance", type=float, metavar="X", help=about)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the margins, as a new .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.tolerance is not None and not 0 < arguments.tolerance <= MAX_TOLERANCE:
        raise ValueError(f"--tolerance must be above 0 and at most {MAX_TOLERANCE}, got {arguments.tolerance}")
    if arguments.plot is not None:
        _check_plot(arguments.plot)
    sources, arithmetics = set[_Weights](), set[_Arithmetic]()

    def note(sample: Sample) -> None:
        sources.add((sample.model, sample.revision, sample.digest))
        arithmetics.add((sample.batch_invariant, sample.dtype, (sample.versions or {}).get("transformers")))

    with open_run(arguments.file, note) as stored:
        samples = stored.values()
        if not any(sample.tokens for sample in samples):
            raise ValueError(f"{arguments.file} has no tokens")
        model, tolerance = _model_and_tolerance(arguments, sources, arithmetics)
        for sample in samples:
            forward.check(model, sample)
        with _terminal.bar("Auditing", len(samples)) as advance:

            def logits_of(sample: Sample) -> Iterator[Tensor]:
                yield from forward.logits(model, sample)
                advance(1)

            report = audit(samples, logits_of, tolerance)
        if report.finding.cause is None and (fault := next(misreports(model.tokenizer, samples), None)):
            report.finding = Finding(math.inf, "text", fault)
    result = _result(report, len(samples), model, tolerance is None)
    print(
        json.dumps(result, indent=2) if arguments.json else "\n".join(map(_terminal.one_line, _lines(result, report)))
    )
    if arguments.plot is not None:
        _plot(result, arguments.plot)
    return int(not result["fits"])


def _model_and_tolerance(
    arguments: argparse.Namespace, sources: set[_Weights], arithmetics: set[_Arithmetic]
) -> tuple["Model", float | None]:
    """The tolerance is None if the model gives the run's own logits."""
    (version, dtype, _), *_ = arithmetics
    obstacle = None
    if len({it[:2] for it in arithmetics}) > 1:
        obstacle = "its samples differ in their arithmetic or dtype"
    elif version != ARITHMETIC:
        obstacle = f"it has arithmetic {version}, and this rowseed has {ARITHMETIC}"
    elif arguments.dtype not in (None, dtype) or arguments.device not in (None, "cpu"):
        obstacle = f"that takes {dtype} on the CPU"
    if obstacle is not None:
        model = _model(arguments, sources, arguments.dtype or "float32", _terminal.choose_device(arguments.device))
    else:
        model = _model(arguments, sources, dtype, torch.device("cpu"))
        try:
            model.make_batch_invariant()
        except ValueError as refusal:  # --model has named another
            obstacle = str(refusal)
        if others := {it[2] for it in arithmetics} - {None, (model.source.versions or {})["transformers"]}:
            obstacle = f"it was made with transformers {others.pop()}, whose code for the model may round otherwise"
    if obstacle is not None and any(it[0] for it in arithmetics):
        _terminal.tell(f"The run is batch-invariant, but this audit is not exact: {obstacle}.")
    return model, arguments.tolerance or (None if obstacle is None else 1.0)


def _model(arguments: argparse.Namespace, sources: set[_Weights], dtype: str | None, device: torch.device) -> "Model":
    name, revision = arguments.model, arguments.revision
    named = {source[:2] for source in sources if arguments.model in (None, source[0])}
    digests = {digest for *_, digest in sources}
    if name is None and len(digests) == 1 and None not in digests:  # one folder, which may have moved meanwhile
        name = max((source[0] or "" for source in sources), key=lambda folder: Path(folder).is_dir()) or None
        flags.check_folder(name)
    elif len(named) == 1:
        [(name, stored_revision)] = named
        revision = revision or stored_revision
    if name is None:
        raise ValueError(f"the lines of {arguments.file} do not name one model: pass --model")
    model = flags.load_model(name, revision, dtype, device)
    if model.source.digest is not None and digests - {None, model.source.digest}:
        _terminal.tell(f"{name} now has other weights, or another config, than the run was made with.")
    return model


def _result(report: Report, samples: int, model: "Model", exact: bool) -> dict[str, Any]:
    bins = torch.bucketize(report.margins, torch.tensor(_EDGES), right=True).bincount(minlength=len(_EDGES) + 1)
    return {
        "fits": report.finding.cause is None,
        "exact": exact,
        "cause": report.finding.cause,
        "detail": report.finding.detail or None,
        "p_value": 10**-report.finding.evidence,
        "model": model.source.model,
        "samples": samples,
        "tokens": report.tokens,
        "differing": len(report.margins),
        "differing_share": len(report.margins) / report.tokens,
        "mean_margin": report.mean_margin,
        "suspects": [key._asdict() for key in report.suspects],
        "margins": [{"from": low, "tokens": count} for low, count in zip((0, *_EDGES), bins.tolist(), strict=True)],
        "worst": [_place(miss, model) for miss in report.worst],
    }


def _place(miss: Miss, model: "Model") -> dict[str, Any]:
    sample = miss.sample
    before = (sample.prompt_tokens + sample.tokens[: miss.position])[-_CONTEXT:]
    return {
        "id": sample.id,
        "sample": sample.sample,
        "position": miss.position,
        "margin": miss.margin if math.isfinite(miss.margin) else "inf",
        "context": text_of(model.tokenizer, [], before, special=True),
        "given": text_of(model.tokenizer, before, [sample.tokens[miss.position]], special=True),
        "drawn": text_of(model.tokenizer, before, [miss.drawn], special=True) if miss.drawn >= 0 else None,
    }


def _lines(result: dict[str, Any], report: Report) -> Iterator[str]:
    if result["fits"]:
        yield f"The run fits {result['model']} and its settings{' exactly' * result['exact']}."
        if result["tokens"] < _ENOUGH_TOKENS and not result["exact"]:
            yield f"It is short: a small fault takes about {_ENOUGH_TOKENS:,} tokens to show."
    else:
        certainty = "the audit is exact" if result["exact"] else f"p < 1e-{int(min(report.finding.evidence, 99))}"
        yield f"The run does not fit {result['model']} and its settings ({certainty})."
        yield f"Likely cause: {result['cause'].replace('_', ' ')} ({result['detail']})."
    if suspects := report.suspects:
        yield f"The evidence is in {len(suspects)} of the samples, and the others show none. The first: {suspects[0]}."
    yield (
        f"{result['differing']:,} of {result['tokens']:,} tokens differ ({result['differing_share']:.1%}), in "
        f"{result['samples']:,} samples. The mean margin is {result['mean_margin']:.2g} nats."
    )
    if not result["differing"]:
        return
    yield from ("", "Tokens that differ, by their margin in nats:")
    most = max(row["tokens"] for row in result["margins"])
    for row in result["margins"]:
        yield f"  from {row['from']:<5} {row['tokens']:>7,} {'#' * math.ceil(_BAR * row['tokens'] / most)}".rstrip()
    yield from ("", "Where samples first differ:" if result["exact"] else "The worst places:")
    for miss, place in zip(report.worst, result["worst"], strict=True):
        yield f"  {miss.sample}, token {miss.position}, margin {miss.margin:.3g}"
        yield f"    after {place['context']!r} the run has {place['given']!r}, and the model draws {place['drawn']!r}"


def _check_plot(path: Path) -> None:
    if util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: install rowseed's plot extra")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {path}")
    if path.exists() or not path.parent.is_dir():
        raise ValueError(f"--plot must be a new file in a folder that exists, got {path}")


def _plot(result: dict[str, Any], path: Path) -> None:
    figure = import_module("matplotlib.figure").Figure(figsize=(7, 3.5), layout="constrained")
    panel = figure.subplots()
    names = ["same token", *(f"≥ {row['from']}" for row in result["margins"])]
    counts = [result["tokens"] - result["differing"], *(row["tokens"] for row in result["margins"])]
    panel.bar_label(panel.bar(names, counts, color=["#555555", *["#0072B2"] * len(result["margins"])]))
    verdict = "fits" if result["fits"] else f"does not fit: {result['cause'].replace('_', ' ')}"
    panel.set(yscale="symlog", xlabel="margin, nats", ylabel="tokens", title=f"The run {verdict}", ymargin=0.1)
    figure.savefig(path)
