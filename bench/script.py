"""Runs a suite for someone at a terminal: progress, then tables, with JSON, Markdown and plots in a folder."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from rich import box
from rich.measure import Measurement
from rich.table import Table

from rowseed import _terminal

from . import plot
from .report import Report
from .session import Session
from .workloads import Unavailable

Suite = Callable[[Session], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default="rowseed-bench", metavar="FOLDER", help="for the results (default: %(default)s)"
    )
    parser.add_argument("--rehearsal", action="store_true", help=argparse.SUPPRESS)


def main(name: str, suite: Suite, about: str | None = None) -> None:
    """The command line of a suite that is a module of its own, because it needs an environment of its own."""
    parser = argparse.ArgumentParser(description=about)
    add_arguments(parser)
    arguments = parser.parse_args()
    run(suite, Session(torch.device("cpu"), arguments.out / name, rehearsal=arguments.rehearsal))


def run(suite: Suite, session: Session) -> None:
    with _terminal.progress(f"Running {session.stem.name}") as session.progress:
        try:
            suite(session)
        except Unavailable as reason:
            session.leave_out(f"the {session.stem.name} suite", reason)
    written = [session.stem.with_suffix(".json"), session.stem.with_suffix(".md")]
    try:
        written += plot.plot_all(session.report, session.stem.parent)
    except Unavailable as reason:
        session.leave_out("plots", reason)
    show(session.report)
    print("Wrote", ", ".join(map(str, written)), end="\n\n", flush=True)


def show(report: Report) -> None:
    console = _terminal.console()
    console.print(report.heading())
    for table in report.filled_tables():
        header, *body = table.cells()
        grid = Table(*(name.replace(", ", ",\n") for name in header), box=box.SIMPLE_HEAD, pad_edge=False)
        for cells in body:
            grid.add_row(*cells)
        console.print(f"\n{table.name}: {table.caption()}")
        # At its natural width, since a table squeezed into a narrow terminal loses digits.
        grid.width = Measurement.get(console, console.options.update_width(1000), grid).maximum
        console.print(grid, crop=False)
    for line in report.closing():
        print(line)
