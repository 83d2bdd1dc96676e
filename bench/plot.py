"""A picture of a table's times: one panel a workload, one line a setting, one mark a contender."""

from importlib import import_module
from pathlib import Path
from typing import Any

from .report import Report, Row, Table, describe, rounded
from .timing import READ
from .workloads import Unavailable

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")  # safe for colour blindness


def plot_all(report: Report, folder: Path) -> list[Path]:
    """Writes a PNG for each table that has times."""
    timed = [table for table in report.filled_tables() if READ in table.rows[0].microseconds]
    hardware = report.environment["gpu"] or report.environment["cpu"]
    return [_plot(table, hardware, folder / f"{table.name}.png") for table in timed]


def _plot(table: Table, hardware: str, path: Path) -> Path:
    try:
        figure_class = import_module("matplotlib.figure").Figure
    except ImportError:
        raise Unavailable("they need matplotlib: install rowseed's plot extra") from None
    shared = {key: value for key, value in table.shared_case().items() if key != "setting"}
    panels: dict[str, list[Row]] = {}
    for row in table.rows:
        title = describe({key: value for key, value in row.case.items() if key not in (*shared, "setting")})
        panels.setdefault(title, []).append(row)
    settings = list(dict.fromkeys(row.case["setting"] for row in table.rows))
    names = list(dict.fromkeys(name for row in table.rows for name in row.microseconds if name != READ))

    columns = min(len(panels), 3)
    lines = -(-len(panels) // columns)
    height = lines * (0.7 + len(settings) * (0.12 + 0.125 * len(names))) + 1
    figure = figure_class(figsize=(max(8, 2 + 3.3 * columns), height), layout="constrained")
    axes = figure.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for panel, (title, rows) in zip(axes, panels.items(), strict=False):
        _draw(panel, title, rows, settings, names)
    for unused in axes[len(panels) :]:
        unused.set_visible(False)
    ratios = [_reads(row, name)[0] for row in table.rows for name in row.microseconds]
    axes[0].set(xlim=(min(ratios) / 2, max(ratios) * 3), ylim=(len(settings) - 0.5, -0.5))
    figure.suptitle(
        "; ".join(filter(None, (hardware, describe(shared))))
        + "\nTime in plain reads of the logits: median, and 10th to 90th percentile. Shorter is faster.",
        fontsize=10,
    )
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=110)
    return path


def _reads(row: Row, name: str) -> list[float]:
    time = row.microseconds[name]
    return [value / row.microseconds[READ].median for value in (time.median, time.p10, time.p90)]


def _draw(panel: Any, title: str, rows: list[Row], settings: list[str], names: list[str]) -> None:
    thickness = 0.8 / len(names)
    for position, name in enumerate(names):
        timed = [row for row in rows if name in row.microseconds]
        places = [settings.index(row.case["setting"]) - 0.4 + (position + 0.5) * thickness for row in timed]
        spans = [_reads(row, name) for row in timed]
        colour = _COLOURS[position % len(_COLOURS)]
        panel.barh(places, [median for median, _, _ in spans], thickness, color=colour, label=name)
        for place, (median, low, high) in zip(places, spans, strict=True):
            panel.plot([low, high], [place, place], color="black", linewidth=0.6)
            panel.text(high * 1.08, place, rounded(median), va="center", fontsize=7)
    panel.axvline(1, color="black", linewidth=0.7, linestyle=":")
    panel.set_xscale("log")
    panel.xaxis.set_major_formatter("{x:,g}")
    panel.tick_params(which="minor", labelbottom=False)
    panel.tick_params(labelsize=8, labelbottom=True)
    panel.set_yticks(range(len(settings)), settings)
    panel.set_title(title, fontsize=9)
    panel.spines[["top", "right"]].set_visible(False)
