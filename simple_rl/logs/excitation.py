"""What a log's actions answer to: which row they belong to, and whether their effect can be told.

All goes by innovations: what a column's value adds to a linear prediction from the rows before.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from simple_rl.logs.settings import Log

if TYPE_CHECKING:
    from simple_rl.logs.grid import Record

LAGS, MOST_ROWS = 4, 20_000
TIED = 0.02  # The share of an action's innovations that the other columns leave unexplained.
SAME_ROW = 0.4  # The share of a reading's innovations that its own row's actions explain.
GROWTH, GROWTH_ROWS = 1.5, 15  # A plant's step response grows by so much in so many rows.

Lagged = dict[str, NDArray[np.float64]]  # For each column, now and before: [rows, LAGS + 1].


def aligned(record: "Record", log: Log) -> "Record":
    """With each action in the row from which it was applied, and its reward and setpoints too."""
    if not (_has_feedthrough(record, log) if log.feedthrough is None else log.feedthrough):
        return record
    ends = np.roll(record.begins, -1)
    of_steps, values = [*log.actions, *filter(None, [log.reward])], record.values
    moved = {x: np.where(ends, np.nan, np.roll(values[x], -1)) for x in of_steps}
    goes_on = np.isfinite(list(moved.values())).all(0)
    moved |= {x: np.where(ends, values[x], np.roll(values[x], -1)) for x in log.setpoints}
    kept = goes_on | np.roll(goes_on, 1)
    note = (
        "a row's readings already answer to its action, so that counts as applied from the row "
        "before (Log.feedthrough)"
    )
    return dataclasses.replace(
        record,
        values={name: x[kept] for name, x in (values | moved).items()},
        begins=~np.roll(goes_on, 1)[kept],
        times=None if record.times is None else record.times[kept],
        notes=[*record.notes, note],
        feedthrough=True,
    )


def _has_feedthrough(record: "Record", log: Log) -> bool:
    """An action and a reading also move together under feedback, where the reading is the cause.

    Read as a plant, that is the controller's inverse: its step response is flat, or fades, or turns
    to the other sign. Only a derivative term makes it grow, and then the two are tied.
    """
    columns, actions = _lagged(record, log), list(log.actions)
    others = [
        columns[x][:, 1:] for x in (*log.measured, *actions, *log.given) if x not in log.setpoints
    ]
    past, now = np.hstack(others), np.column_stack([columns[x][:, 0] for x in actions])
    readings = np.column_stack([columns[x][:, 0] for x in log.measured])
    usable = np.isfinite(np.hstack([past, now, readings])).all(1)
    if usable.sum() < 10 * past.shape[1]:
        return False
    past, now, readings = (x[usable] - x[usable].mean(0) for x in (past, now, readings))
    weights, left = _regression(np.hstack([now, past]), readings)
    explained = 1 - left / (_regression(past, readings)[1] + 1e-12)
    direct, count = weights[: len(actions)], len(log.measured)
    lagged = weights[len(actions) :].reshape(-1, LAGS, count)
    driven = np.concatenate([direct[:, None], lagged[count : count + len(actions)]], axis=1)
    response = np.zeros((len(actions), count, LAGS))  # To a step of each action, the latest first.
    for row in range(GROWTH_ROWS):
        latest = np.tensordot(response, lagged[:count]) + driven[:, : row + 1].sum(1)
        response = np.concatenate([latest[..., None], response[..., :-1]], axis=-1)
    grows = (response[..., 0] * direct).sum(0) > GROWTH * (direct**2).sum(0)
    candidates = [
        name
        for name, found in zip(log.measured, grows & (explained > SAME_ROW), strict=True)
        if found and name in (log.track or log.measured)
    ]
    # A test signal stands still between its steps, as a controller's output does not.
    smooth = [x for x in actions if np.mean(columns[x][:, 0] == columns[x][:, 1]) < 0.2]
    return any(not any(_tied(columns, x, [name]) for x in smooth) for name in candidates)


def problems(record: "Record", log: Log) -> list[str]:
    """Why the log cannot show what some of its actions do."""
    columns, found = _lagged(record, log), []
    read = [name for name in log.given if name not in log.setpoints]
    for name in log.actions:
        low, high = np.nanmin(record.values[name]), np.nanmax(record.values[name])
        if low == high:
            found.append(
                f"{name!r} never moves: it is {low:g} throughout, so the log cannot show "
                "what it does. Log a few steps of it, up and down."
            )
            continue
        others = [each for each in log.actions if each != name]
        for partners in (list(log.measured), others, [*log.measured, *others, *read]):
            if partners and _tied(columns, name, partners):
                hint = " If one of those does not move the plant, name it in Log.track or context."
                if not set(partners) & set(read):
                    hint = " If the readings answer within the row, set Log.feedthrough = True."
                found.append(
                    f"{name!r} follows from {', '.join(map(repr, partners))} by a fixed rule, as "
                    "under a controller, so its own effect cannot be told apart, and the model "
                    "may be wrong about it. Log some changes of the setpoint, or some moves by "
                    f"hand.{hint * (partners != others and not record.feedthrough)}"
                )
                break
    return found


def _lagged(record: "Record", log: Log) -> Lagged:
    """In standard deviations."""
    rows = np.arange(len(record.begins))
    ages = rows - np.maximum.accumulate(rows * record.begins)
    rows = rows[(ages >= LAGS) & ~np.roll(record.begins, -1)][:: len(rows) // MOST_ROWS + 1]
    columns = {}
    for name in (*log.actions, *log.observed):
        values = record.values[name][rows[:, None] - np.arange(LAGS + 1)].astype(float)
        known = values[np.isfinite(values)]
        columns[name] = values / (known.std() or 1) if known.size else values
    return columns


def _regression(inputs: NDArray[Any], targets: NDArray[Any]) -> tuple[NDArray[Any], Any]:
    """The weights, and the variance that they leave."""
    weights = np.linalg.lstsq(inputs, targets, rcond=1e-7)[0]
    return weights, np.var(targets - inputs @ weights, axis=0)


def _tied(columns: Lagged, name: str, partners: list[str]) -> bool:
    """A smooth signal follows from its own past, so only what that leaves is set against them."""
    own, theirs = columns[name], np.concatenate([columns[each] for each in partners], axis=1)
    free = ((own > own.min(initial=np.inf)) & (own < own.max(initial=-np.inf))).all(1)
    usable = (
        np.isfinite(theirs).all(1) & (free if free.mean() > 0.5 else True) if len(own) else free
    )
    if usable.sum() < 5 * (LAGS + theirs.shape[1]):
        return False
    own, theirs = (x[usable] - x[usable].mean(0) for x in (own, theirs))
    alone, beside = (_regression(x, own[:, 0])[1] for x in (own[:, 1:], np.c_[own[:, 1:], theirs]))
    return bool(alone > 1e-9 * own[:, 0].var() and beside < TIED * alone)
