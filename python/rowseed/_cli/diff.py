"""Finds where each sample of two runs parts, and says whether the prompt, the settings or the logits did it.

The exit status is 0 if both have the same samples with the same tokens, and 1 if not. It needs no model.
"""

import argparse
import collections
import json
from pathlib import Path
from typing import Any

from rowseed import _terminal
from rowseed._runs.diff import parting
from rowseed._runs.samples import Sample, read_run

SUMMARY = "find where two runs part, and why"
_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="a run")
    parser.add_argument("b", type=Path, metavar="B", help="another, whose samples are matched by id and number")
    parser.add_argument("--json", action="store_true", help="print every difference as JSON")


def _named(sample: Sample) -> dict[str, Any]:
    return {"id": sample.id, "sample": sample.sample}


def run(arguments: argparse.Namespace) -> int:
    a, b = ({sample.key: sample for sample in read_run(path)} for path in (arguments.a, arguments.b))
    partings = [found for key in a if key in b and (found := parting(a[key], b[key]))]
    only = [[sample for key, sample in own.items() if key not in other] for own, other in ((a, b), (b, a))]
    same = len(a) - len(only[0]) - len(partings)
    if arguments.json:
        listed = [{**it._asdict(), **_named(it.sample)} for it in partings]
        alone = {f"only_in_{name}": list(map(_named, own)) for name, own in zip("ab", only, strict=True)}
        print(json.dumps({"same": same, "differences": listed, **alone}, indent=2))
    else:
        causes = collections.Counter(it.cause for it in partings)
        lines = [
            f"{it.sample} parts at token {it.position}, by the {it.cause}: {it.detail}" for it in partings[:_SHOWN]
        ]
        if len(partings) > _SHOWN:
            lines.append(f"... and {len(partings) - _SHOWN} more, which --json lists")
        for path, own in zip((arguments.a, arguments.b), only, strict=True):
            lines += [f"Only in {path}: {len(own)}, such as {sample}." for sample in own[:1]]
        counts = "".join(f", {count} part by the {cause}" for cause, count in causes.items())
        print(_terminal.printable("\n".join([*lines, f"Samples: {same} have the same tokens{counts}."])))
    return int(bool(partings or any(only)))
