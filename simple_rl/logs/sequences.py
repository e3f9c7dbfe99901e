"""The importer of a log: its rows as spaces and episodes, with a part for each column."""

import logging
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces as gym_spaces
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.logs import excitation
from simple_rl.logs.settings import Log
from simple_rl.spaces.structure import Spaces

if TYPE_CHECKING:  # Polars is imported only when a log is read.
    from simple_rl.logs.reading import Record

FEWEST_STEPS = 50
SLACK = 0.05  # An action may pass its bounds by this share of their range, and is then clipped.


class LogTable(NamedTuple):
    spaces: Spaces
    batches: list[EpisodeBatch]
    facts: dict[str, Any]  # For `Manifest.log`.

    @classmethod
    def of(cls, records: list["Record"], log: Log) -> Self:
        batches = _batches(records, log)
        facts: dict[str, Any] = {
            "period": next((each.period for each in records if each.period), None),
            "dated": records[0].dated,
            "notes": [line for each in records for line in [each.summary, *each.notes]],
            "warnings": excitation.problems(batches, log),
        }
        for warning in facts["warnings"]:
            logging.getLogger(__name__).warning("%s", warning)
        return cls(_spaces(records, log), batches, facts)


def _spaces(records: list["Record"], log: Log) -> Spaces:
    actions = {}
    for name, bounds in log.bounds.items():
        seen = np.concatenate([record.values[name][record.order] for record in records])
        low, high = bounds or (np.nanmin(seen), np.nanmax(seen))
        actions[name] = gym_spaces.Box(np.float32(low), np.float32(high), ())
    observations = {name: gym_spaces.Box(-np.inf, np.inf, ()) for name in log.observed}
    seeing, acting = (gym_spaces.Dict(list(each.items())) for each in (observations, actions))
    return Spaces(seeing, acting)


def _batches(records: list["Record"], log: Log) -> list[EpisodeBatch]:
    """Each sequence of two rows or more is an episode. Bad readings stay NaN."""
    found = [each for record in records if (each := _batch(record, log)).steps]
    if (steps := sum(each.steps for each in found)) < FEWEST_STEPS:
        raise UsageError(
            f"the log has only {steps} steps from one usable row to the next; a model needs at "
            f"least {FEWEST_STEPS}, and more likely many hundreds"
        )
    return found


def _batch(record: "Record", log: Log) -> EpisodeBatch:
    ends = np.roll(record.begins, -1)
    rows, before = record.order[~(record.begins & ends)], record.order[~ends]
    lengths = np.flatnonzero(ends) - np.flatnonzero(record.begins)
    lengths = lengths[lengths > 0]
    arrays: dict[str, Any] = {f"observations/{x}": record.values[x][rows] for x in log.observed}
    arrays |= {f"actions/{name}": _action(record, name, log, before) for name in log.actions}
    rewards: Any = record.values[log.reward][before] if log.reward else np.zeros(len(before))
    never = np.zeros(len(lengths), bool)
    return EpisodeBatch(arrays | {"rewards": rewards.astype(np.float64)}, lengths, never, never)


def _action(record: "Record", name: str, log: Log, places: NDArray[np.int64]) -> NDArray[Any]:
    values, bounds = record.values[name][places], log.bounds[name]
    if bounds is None:
        return values
    beyond = np.abs(values - values.clip(*bounds)) > SLACK * (bounds[1] - bounds[0])
    if beyond.any():
        raise UsageError(
            f"in row {record.rows[places][beyond][0]} of {record.path}, {name!r} is "
            f"{values[beyond][0]:g}, outside the bounds {bounds} that Log.actions gives it"
        )
    return values.clip(*np.array(bounds, np.float32))
