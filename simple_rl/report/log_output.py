"""A log's steps as a table or a plot, alone for `read` and with a forecast for `simulate`."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from simple_rl.core.errors import UsageError
from simple_rl.logs import reading
from simple_rl.logs.grid import Record
from simple_rl.logs.sequences import LogTable
from simple_rl.logs.settings import Log, matching
from simple_rl.report import plots
from simple_rl.storage import files
from simple_rl.storage.archive import Arrays

ROWS_AT_ONCE = 50_000


def show(log: Log, output: Path | None = None) -> list[str]:
    """What was read, used and left out, and the range of each column."""
    check(output, log.files)
    record = reading.read(log)
    if output:
        times = [] if record.times is None else [("time", record.times)]
        sequence = "sequence", np.cumsum(record.begins) - 1
        write(output, record, log, [sequence, *times, *record.values.items()])
    LogTable.of(record, log)  # For the warnings and refusals that `train` would give.
    ranges = (f"{x}: {np.nanmin(y):g} to {np.nanmax(y):g}" for x, y in record.values.items())
    return [*record.notes, *ranges]


def check(output: Path | None, logs: Sequence[str | Path]) -> None:
    if output:
        files.check_output(output, (".csv", ".png", ".svg", ".pdf"))
        if output.exists() and any(output.samefile(x) for y in logs for x in matching(str(y))):
            raise UsageError(f"--output would overwrite the log {output}")


def write(
    output: Path, record: Record, log: Log, columns: list[tuple[str, Any]], *forecast: Arrays
) -> None:
    """A table has the `columns`. A plot has the log, and a `forecast`: its means and margins."""
    if (format := output.suffix[1:].lower()) == "csv":
        files.write_atomically(output, _table(columns))
        return
    with plots.style():
        files.write_atomically(output, plots.rendered(_figure(record, log, forecast), format))


def _table(columns: list[tuple[str, Any]]) -> bytes:
    writer = csv.writer(content := io.StringIO(), lineterminator="\n")
    # A spreadsheet would take these for formulas.
    writer.writerow("'" * x.lstrip().startswith(tuple("=+-@")) + x for x, _ in columns)
    for first in range(0, len(columns[0][1]), ROWS_AT_ONCE):
        some = (values[first : first + ROWS_AT_ONCE] for _, values in columns)
        writer.writerows(zip(*(np.where(x == x, x.astype(str), "") for x in some), strict=True))
    return content.getvalue().encode()


def _figure(record: Record, log: Log, forecast: Sequence[Arrays]) -> Figure:
    names = [*log.measured, *log.actions, *log.known][: plots.MAX_PANELS]
    heights = [2.2 if name in log.measured else 1.0 for name in names]
    figure = Figure(figsize=(11, 0.7 + sum(heights)))
    axes = figure.subplots(len(names), sharex=True, height_ratios=heights)
    # A NaN before each sequence breaks the lines there.
    breaks = np.flatnonzero(record.begins)
    x = np.arange(len(record.begins)) if record.times is None else record.times
    for axis, name in zip(axes, names, strict=True):
        curves = (each[name] for each in (record.values, *forecast) if name in each)
        broken = (np.insert(curve, breaks, np.nan) for curve in curves)
        plots.free_run(axis, np.insert(x, breaks, x[breaks]), *broken)
        axis.set_ylabel(name)
    axes[-1].set_xlabel("step" if record.times is None else "time")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
