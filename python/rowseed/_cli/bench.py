"""Times rowseed beside one plain read of the same logits, and writes JSON, Markdown tables and plots."""

import argparse
from pathlib import Path

from rich import box
from rich.measure import Measurement
from rich.table import Table

from ..bench import plot, suites
from ..bench.report import Report
from ..bench.session import Session
from ..bench.workloads import Unavailable
from . import terminal

SUMMARY = "time the samplers on this machine"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="suites to run, or all (default: overview)")
    parser.add_argument("--device", help="where overview runs: cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--out", type=Path, default="rowseed-bench", metavar="FOLDER", help="for the results (default: %(default)s)"
    )
    listed = "\n".join(f"  {name:<10}{about}" for name, (_, about) in suites.SUITES.items())
    parser.epilog = f"suites (all but overview run on the CPU, and show their targets):\n{listed}"


def run(arguments: argparse.Namespace) -> int:
    if unknown := [name for name in arguments.suites if name not in (*suites.SUITES, "all")]:
        raise ValueError(f"there is no suite {unknown[0]!r}: choose from {', '.join(suites.SUITES)}, all")
    names = list(suites.SUITES if "all" in arguments.suites else dict.fromkeys(arguments.suites or ["overview"]))
    device = terminal.choose_device(arguments.device or (None if "overview" in names else "cpu"))
    session = Session(device, arguments.out / "results")
    for number, name in enumerate(names, 1):
        with terminal.progress(f"{name} ({number} of {len(names)})") as session.progress:
            suites.run(name, session)
    written = [session.stem.with_suffix(".json"), session.stem.with_suffix(".md")]
    try:
        written += plot.plot_all(session.report, arguments.out)
    except Unavailable as reason:
        session.leave_out("plots", reason)
    _show(session.report)
    print("Wrote", ", ".join(map(str, written)))
    return 0


def _show(report: Report) -> None:
    console = terminal.console()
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
