"""`simulate`: the model runs free on a log's actions, beside what the log measured."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.config import parsing
from simple_rl.config.binding import overridden
from simple_rl.core.errors import UsageError
from simple_rl.data.batches import History
from simple_rl.data.replay import filled
from simple_rl.logs import reading
from simple_rl.logs.columns import Columns
from simple_rl.logs.grid import Record
from simple_rl.models.model import BAND
from simple_rl.report import log_output
from simple_rl.storage.archive import Arrays
from simple_rl.trainer import devices

STEPS_AT_ONCE = 200_000  # Of several sequences, which bounds the memory.
# These settings of `Log` may differ from the run's.
READING = (
    *("time", "period", "episode", "where", "tag", "value"),
    *("sheet", "day_first", "decimal", "encoding"),
)


class Simulated(NamedTuple):
    """For each step of a log. One that was read whole has NaN."""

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
    log_output.check(output, log)
    world = TrainedModel(run)
    if not world.log:
        raise UsageError(f"{run} was not trained on a log; ask its model with simple_rl.load_model")
    for key in parsing.read([], bindings).bindings:
        if key.removeprefix("Log.") not in READING:
            raise UsageError(f"{key} cannot change here; Log.{', Log.'.join(READING)} can")
    settings = overridden(world.settings.log, bindings)
    unread: dict[str, Any] = {"reward": None, "context": (), "ahead": {}}
    unread["valid"] = {x: y for x, y in settings.valid.items() if x not in settings.context}
    settings = dataclasses.replace(
        settings, files=tuple(map(str, log)), feedthrough=world.log["feedthrough"], **unread
    )
    record = reading.read(settings, asking=True)
    logging.getLogger(__name__).info("%s", "\n  ".join(record.notes))
    if record.dated == world.log["dated"]:
        record.check_period(world.log["period"], "those that it was trained on")
    found = _simulated(world, record, warm_up)
    if not any(np.isfinite(x).any() for x in found.mean.values()):
        raise UsageError(
            f"no sequence of the log has readings in its first {warm_up} rows and more rows after "
            "them; add rows, or change --warm-up"
        )
    if output:
        times = [(" ".join(settings.times), record.times)] if settings.times else []
        log_output.write(output, record, settings, [*times, *_columns(record, found)], *found)
    return _scores(record, found)


def _simulated(world: TrainedModel, record: Record, warm_up: int) -> Simulated:
    log, seeing = world.settings.log, world.codecs.observation
    columns = Columns.of(log, world.codecs)
    unread = dict.fromkeys([*log.context, *log.coming], np.zeros(len(record.begins), np.float32))
    seen, actions = (x.encode(columns.arrays(unread | record.values, x)) for x in world.codecs)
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
        *({name: x[:, at] for name, at in places.items()} for x in (mean, BAND * deviation))
    )


def _scores(record: Record, found: Simulated) -> dict[str, Any]:
    scores: dict[str, dict[str, Any]] = {"rmse": {}, "coverage": {}, "rows": {}}
    for name, margins in found.margin.items():
        errors = (record.values[name] - found.mean[name]).astype(float)
        known = np.isfinite(errors)
        scores["rows"][name] = count = int(known.sum())
        scores["rmse"][name] = float(np.sqrt(np.mean(errors[known] ** 2))) if count else None
        scores["coverage"][name] = (
            float(np.mean(abs(errors[known]) <= margins[known])) if count else None
        )
    return scores


def _columns(record: Record, found: Simulated) -> list[tuple[str, Any]]:
    """A step that was read whole shows its reading, with no width to its band."""
    columns = []
    for name, mean in found.mean.items():
        mean, margin = np.where(np.isnan(mean), record.values[name], mean), found.margin[name]
        for end, side in ("", 0), (" low", -1), (" high", 1):
            columns.append((name + end, mean + side * np.nan_to_num(margin)))
    return columns
