"""`simulate`: the model runs free on a log's actions, beside what the log measured."""

import csv
import dataclasses
import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.config import parsing
from simple_rl.config.binding import overridden
from simple_rl.core.errors import UsageError
from simple_rl.data.batches import History
from simple_rl.data.replay import filled
from simple_rl.logs import reading
from simple_rl.logs.columns import Columns
from simple_rl.logs.settings import Log
from simple_rl.models.model import BAND
from simple_rl.report import plots
from simple_rl.storage import files
from simple_rl.storage.archive import Arrays
from simple_rl.trainer import devices

STEPS_AT_ONCE = 200_000  # Of several sequences, which bounds the memory.
READING = ("time", "episode", "sheet", "day_first", "decimal", "encoding")  # These may differ.


class Simulated(NamedTuple):
    """For each row of a file. A row that was read whole, or left out, has NaN."""

    record: reading.Record
    mean: Arrays
    margin: Arrays  # From the mean to either edge of the band.


@devices.set_up_jax()
def simulate(
    run: Path,
    log: Sequence[Path],
    warm_up: int = 20,
    output: Path | None = None,
    bindings: Sequence[str] = (),
) -> dict[str, Any]:
    """Gives `rmse`, `coverage` and the number of `rows` that they are of, each by measured name."""
    format = output and files.check_output(output, (".csv", ".png", ".svg", ".pdf"))
    if output and output.exists() and any(output.samefile(x) for x in log if x.exists()):
        raise UsageError(f"--output would overwrite the log {output}")
    world = TrainedModel(run)
    if not world.log:
        raise UsageError(f"{run} was not trained on a log; ask its model with simple_rl.load_model")
    for key in parsing.read([], bindings).bindings:
        if key.removeprefix("Log.") not in READING:
            raise UsageError(f"{key} cannot change here; Log.{', Log.'.join(READING)} can")
    settings = overridden(world.settings.log, bindings)
    settings = dataclasses.replace(settings, files=tuple(map(str, log)), reward=None)
    results = []
    for record in reading.read(settings, asking=True):
        if record.dated == world.log["dated"]:
            reading.check_period(record, world.log["period"], "those that it was trained on")
        results.append(_simulated(world, record, warm_up))
    if not any(np.isfinite(x).any() for each in results for x in each.mean.values()):
        raise UsageError(
            f"no sequence of the log has readings in its first {warm_up} rows and more rows after "
            "them; add rows, or change --warm-up"
        )
    if output and format == "csv":
        files.write_atomically(output, _table(results, settings))
    elif output and format:
        with plots.style():
            files.write_atomically(output, plots.rendered(_figure(results, settings), format))
    return _scores(results, settings)


def _simulated(world: TrainedModel, record: reading.Record, warm_up: int) -> Simulated:
    log, seeing = world.settings.log, world.codecs.observation
    columns = Columns.of(log, world.codecs)
    seen, actions = (codec.encode(columns.arrays(record.values, codec)) for codec in world.codecs)
    measured = ~seeing.layout.is_given
    # Sequences of about one length run together, so that few shapes are compiled.
    groups = defaultdict(list)
    for rows in record.sequences():
        if len(rows) > warm_up and np.isfinite(seen[rows[:warm_up]][:, measured]).any(0).all():
            groups[1 << (len(rows) - warm_up - 1).bit_length()].append(rows)
    mean, deviation = np.full_like(seen, np.nan), np.full_like(seen, np.nan)
    for steps, group in groups.items():
        for first in range(0, len(group), size := max(STEPS_AT_ONCE // steps, 1)):
            some = group[first : first + size]
            at = np.array([np.pad(x, (0, warm_up + steps - len(x)), "edge") for x in some])
            values = (
                seen[at] if world.simulator.masked else np.apply_along_axis(filled, 1, seen[at])
            )
            taken: Any = np.nan_to_num(actions[at[:, :-1]])  # Only padding follows an unknown one.
            history = world.padded(History(values[:, :warm_up], taken[:, : warm_up - 1]))
            known: Any = np.where(measured, np.nan, values[:, warm_up:])
            run = world.forecast(history, taken[:, warm_up - 1 :], known, 4 * world.members)
            for rows, *found in zip(some, *map(np.asarray, (run.mean, run.deviation)), strict=True):
                mean[rows[warm_up:]], deviation[rows[warm_up:]] = (
                    x[: len(rows) - warm_up] for x in found
                )
    places = {name: columns.observations.index(name) for name in log.measured}
    return Simulated(
        record, *({name: x[:, at] for name, at in places.items()} for x in (mean, BAND * deviation))
    )


def _scores(results: list[Simulated], log: Log) -> dict[str, Any]:
    scores: dict[str, dict[str, Any]] = {"rmse": {}, "coverage": {}, "rows": {}}
    for name in log.measured:
        errors = np.concatenate(
            [x.record.values[name] - x.mean[name] for x in results], dtype=float
        )
        margins = np.concatenate([x.margin[name] for x in results])
        known = np.isfinite(errors)
        scores["rows"][name] = count = int(known.sum())
        scores["rmse"][name] = float(np.sqrt(np.mean(errors[known] ** 2))) if count else None
        scores["coverage"][name] = (
            float(np.mean(abs(errors[known]) <= margins[known])) if count else None
        )
    return scores


def _table(results: list[Simulated], log: Log) -> bytes:
    """A row that was read whole shows its reading, with no width to its band."""
    content, names = io.StringIO(), [" ".join(log.times)] * bool(log.time)
    names += [name + end for name in log.measured for end in ("", " low", " high")]
    writer = csv.writer(content, lineterminator="\n")
    # A spreadsheet would take these for formulas.
    writer.writerow("'" * name.lstrip().startswith(tuple("=+-@")) + name for name in names)
    for record, means, margins in results:
        columns = [_times(record).astype(str)] * bool(log.time)
        for name in log.measured:
            mean = np.where(np.isnan(means[name]), record.values[name], means[name])
            edges = (mean + side * np.nan_to_num(margins[name]) for side in (0, -1, 1))
            columns += [np.where(np.isnan(x), "", x.astype(str)) for x in edges]
        writer.writerows(zip(*columns, strict=True))
    return content.getvalue().encode()


def _times(record: reading.Record) -> NDArray[Any]:
    if record.times is None:
        return record.rows
    # Times of day are kept as seconds since the first midnight.
    if not record.dated or record.times.max() < 1e7:
        return record.times
    whole = (record.times % 1 == 0).all()
    return (
        (record.times * 1000)
        .round()
        .astype("datetime64[ms]")
        .astype("datetime64[s]" if whole else "datetime64[ms]")
    )


def _figure(results: list[Simulated], log: Log) -> Figure:
    names = [*log.measured, *log.actions, *log.known][: plots.MAX_PANELS]
    heights = [2.2 if name in log.measured else 1.0 for name in names]
    figure = Figure(figsize=(11, 0.7 + sum(heights)))
    axes = figure.subplots(len(names), sharex=True, height_ratios=heights)
    for record, means, margins in results:
        # A NaN before each sequence breaks the lines there.
        breaks = np.flatnonzero(record.begins)
        places = np.insert(record.order, breaks, record.order[breaks])
        hidden = np.insert(np.zeros(len(record.order)), breaks, np.nan)
        x = _times(record)[places]
        for axis, name in zip(axes, names, strict=True):
            simulated = [each[name][places] + hidden for each in (means, margins) if name in each]
            plots.free_run(axis, x, record.values[name][places] + hidden, *simulated)
            axis.set_ylabel(name)
    axes[-1].set_xlabel(" ".join(log.times) or "row")
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles[:3], labels[:3], loc="outside upper center", ncols=3)
    return figure
