"""The importer of a log: its rows as spaces and episodes, with a part for each column."""

import logging
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces as gym_spaces

from simple_rl.core.errors import UsageError
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.logs import excitation
from simple_rl.logs.settings import Log
from simple_rl.spaces.structure import Spaces

if TYPE_CHECKING:  # Polars is imported only when a log is read.
    from simple_rl.logs.grid import Record

FEWEST_STEPS = 50


class LogTable(NamedTuple):
    spaces: Spaces
    batch: EpisodeBatch
    facts: dict[str, Any]  # For `Manifest.log`.
    weights: tuple[float, ...]  # As `Layout.weights`.

    @classmethod
    def of(cls, record: "Record", log: Log) -> Self:
        batch = _batch(record, log)
        facts: dict[str, Any] = {
            "period": record.period,
            "dated": record.dated,
            "notes": record.notes,
            "warnings": excitation.problems(record, log),
            "feedthrough": record.feedthrough,
            "ahead": log.ahead,
        }
        for warning in facts["warnings"]:
            logging.getLogger(__name__).warning("%s", warning)
        return cls(_spaces(record, log), batch, facts, _weights(record, log))


def _weights(record: "Record", log: Log) -> tuple[float, ...]:
    """By default one error keeps its units, and several are so scaled that the log's sum is 1."""
    if log.weights or len(log.track) < 2:
        return tuple(float(log.weights[name]) for name in log.track if log.weights)
    values, weights = record.values, []
    for name, target in log.track.items():
        error = np.abs(values[name] - (values[target] if isinstance(target, str) else target))
        weights.append(1 / (len(log.track) * float(np.nanmean(error)) or 1))
    return tuple(weights)


def _spaces(record: "Record", log: Log) -> Spaces:
    actions = {}
    for name, bounds in log.bounds.items():
        low, high = bounds or (np.nanmin(record.values[name]), np.nanmax(record.values[name]))
        actions[str(name)] = gym_spaces.Box(np.float32(low), np.float32(high), ())
    names = [*log.observed, *log.coming]
    observations = {str(name): gym_spaces.Box(-np.inf, np.inf, ()) for name in names}
    seeing, acting = (gym_spaces.Dict(list(each.items())) for each in (observations, actions))
    return Spaces(seeing, acting)


def _batch(record: "Record", log: Log) -> EpisodeBatch:
    """Each sequence is an episode. Masked readings stay NaN."""
    ends, values = np.roll(record.begins, -1), record.values
    lengths = np.flatnonzero(ends) - np.flatnonzero(record.begins)
    if (steps := lengths.sum()) < FEWEST_STEPS:
        raise UsageError(
            f"the log has only {steps} steps from one usable row to the next; a model needs at "
            f"least {FEWEST_STEPS}, and more likely many hundreds"
        )
    arrays: dict[str, Any] = {f"observations/{name}": values[name] for name in log.observed}
    rows, lasts = np.arange(len(ends)), np.repeat(np.flatnonzero(ends), lengths + 1)
    # A sequence's last value stands for later ones.
    for name, (column, lead) in log.coming.items():
        arrays[f"observations/{name}"] = values[column][np.minimum(rows + lead, lasts)]
    arrays |= {f"actions/{name}": values[name][~ends] for name in log.actions}
    rewards: Any = values[log.reward][~ends] if log.reward else np.zeros(steps)
    never = np.zeros(len(lengths), bool)
    return EpisodeBatch(arrays | {"rewards": rewards.astype(np.float64)}, lengths, never, never)
