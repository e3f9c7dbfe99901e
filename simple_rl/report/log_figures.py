"""The figures of a log's report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from simple_rl.analysis.evidence import ModelChecks
from simple_rl.analysis.step_response import FOPDT
from simple_rl.analysis.validation import Validation
from simple_rl.report import plots

MOST_SHOWN = 8  # Readings, and actions.


def held_out(runs: Validation, measured: dict[str, int]) -> Figure:
    """A row for each reading: its free runs, and then its errors by horizon."""
    names, count = list(measured)[:MOST_SHOWN], runs.stretches
    figure = Figure(figsize=(10, 0.8 + 2.1 * len(names)))
    grid = figure.subplots(len(names), count + 1, squeeze=False)
    for name, axes in zip(names, grid, strict=True):
        dimension = measured[name]
        for number, axis in enumerate(axes[:-1]):
            curves = [x[number, :, dimension] for x in (runs.real, runs.mean, runs.margin)]
            rows = np.flatnonzero(np.isfinite(curves[0])).max(initial=0) + 1
            plots.free_run(axis, np.arange(1, rows + 1), *(x[:rows] for x in curves))
        for guesses, style, color, label in [
            (runs.mean, "-", plots.DREAMED, None),
            (runs.linear, "--", plots.GROUPS[0], "linear model"),
            (runs.unchanged, ":", plots.BASELINE, "nothing changes"),
        ]:
            if guesses is not None:
                errors = runs.by_horizon(guesses)[:, dimension]
                axes[-1].plot(np.arange(len(errors)) + 1, errors, style, color=color, label=label)
        axes[0].set_ylabel(name)
        axes[-1].set_ylim(0, None)
    for number, axis in enumerate(grid[0]):
        axis.set_title(f"Held-out stretch {number + 1}" if number < count else "Error by horizon")
        grid[-1, number].set_xlabel("rows ahead")
    first, last = (axis.get_legend_handles_labels() for axis in grid[0, [0, -1]])
    figure.legend(first[0] + last[0], first[1] + last[1], loc="outside lower center", ncols=5)
    return figure


def responses(checks: ModelChecks) -> tuple[Figure, list[tuple[str, ...]]]:
    """And a table's rows: the action, the reading, its gain, dead time and time constant."""
    facts, names = checks.world.log or {}, list(checks.measured)[:MOST_SHOWN]
    actions = facts["actions"][: min(len(checks.responses), MOST_SHOWN)]
    period = facts["period"] or 1
    unit = "s" if facts["dated"] else "time units" if facts["period"] else "rows"
    figure = Figure(figsize=(10, 0.5 + 2 * len(names)))
    grid: Any = figure.subplots(len(names), len(actions), squeeze=False)
    table = []
    for column, dimension in np.ndindex(len(actions), len(names)):
        members = checks.responses[column, ..., checks.measured[names[dimension]]]
        axis = grid[dimension, column]
        lag = FOPDT.fitted(members.mean(0))
        steps = min(int(lag.dead_time + 6 * lag.time_constant) + 10, members.shape[1])
        time, shown = period * np.arange(steps + 1), np.pad(members[:, :steps], [(0, 0), (1, 0)])
        axis.plot(time, shown.T, color=plots.DREAMED, alpha=0.25, linewidth=0.7)
        axis.plot(time, shown.mean(0), color=plots.DREAMED)
        grid[0, column].set_title(f"After a step of 1 in {actions[column]}")
        grid[-1, column].set_xlabel(unit)
        grid[dimension, 0].set_ylabel(names[dimension])
        cells = [f"{lag.gain:.3g}", *(f"{period * rows:.3g} {unit}" for rows in lag[1:])]
        if not lag.settles:
            cells[::2] = f"{lag.gain / lag.time_constant:.3g} in each row", "it does not settle"
        table.append(
            (actions[column], names[dimension], *(cells if members.any() else ["unknown"] * 3))
        )
    return figure, table
