"""Finds where each sample of two runs parts, and says whether the prompt, settings, weights or logits did it.

The exit status is 0 if both have the same samples with the same tokens, and 1 if not. It needs no model.
"""

import argparse
import collections
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rowseed import _terminal
from rowseed._runs.diff import Parting, parting
from rowseed._runs.reading import open_run
from rowseed._runs.samples import Key, Sample

SUMMARY = "find where two runs part, and why"
_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="a run")
    parser.add_argument("b", type=Path, metavar="B", help="another, whose samples are matched by id and number")
    parser.add_argument("--json", action="store_true", help="print every difference as JSON")


def run(arguments: argparse.Namespace) -> int:
    causes, listed = collections.Counter[str](), list[tuple[Key, Parting]]()

    def compare(sample: Sample) -> None:
        if sample.key in b and (found := parting(sample, b[sample.key])):
            causes[found.cause] += 1
            if arguments.json:
                spool.write(
                    f"{',' if causes.total() > 1 else ''}\n    {json.dumps(sample.key._asdict() | found._asdict())}"
                )
            elif len(listed) < _SHOWN:
                listed.append((sample.key, found))

    # The JSON's differences wait in a file, since a bad line further on must leave nothing printed.
    with tempfile.TemporaryFile("w+") as spool, open_run(arguments.b) as b, open_run(arguments.a, compare) as a:
        only = [[key for key in own if key not in other] for own, other in ((a, b), (b, a))]
        same = len(a) - len(only[0]) - causes.total()
        if arguments.json:
            _print_json(same, spool, only)
        else:
            print(*map(_terminal.one_line, _lines(arguments, same, causes, listed, only)), sep="\n")
    return int(bool(causes or any(only)))


def _print_json(same: int, differences: IO[str], only: list[list[Key]]) -> None:
    print(f'{{\n  "same": {same},\n  "differences": [', end="")
    differences.seek(0)
    shutil.copyfileobj(differences, sys.stdout)
    print("\n  ]", end="")
    for name, keys in zip("ab", only, strict=True):
        print(f',\n  "only_in_{name}": [', ", ".join(json.dumps(key._asdict()) for key in keys), "]", sep="", end="")
    print("\n}")


def _lines(
    arguments: argparse.Namespace,
    same: int,
    causes: collections.Counter[str],
    listed: list[tuple[Key, Parting]],
    only: list[list[Key]],
) -> Iterator[str]:
    for key, it in listed:
        yield f"{key} parts at token {it.position}, by the {it.cause}: {it.detail}"
    if causes.total() > len(listed):
        yield f"... and {causes.total() - len(listed)} more, which --json lists"
    for path, keys in zip((arguments.a, arguments.b), only, strict=True):
        if keys:
            yield f"Only in {path}: {len(keys)}, such as {keys[0]}."
    counts = "".join(f", {count} part by the {cause}" for cause, count in causes.items())
    yield f"Samples: {same} have the same tokens{counts}."
