"""Whether a log has the excitation to identify what its actions do."""

import numpy as np
from numpy.typing import NDArray

from simple_rl.data.episodes import EpisodeBatch
from simple_rl.logs.settings import Log

LAGS, MOST_ROWS = 3, 20_000
TIED = 0.02  # The share of an action's innovations that the other columns leave unexplained.


def problems(batch: EpisodeBatch, settings: Log) -> list[str]:
    columns, found = _lagged(batch, settings), []
    read = [name for name in settings.given if name not in settings.setpoints]
    for name in settings.actions:
        values = batch.arrays[f"actions/{name}"]
        if values.min() == values.max():
            found.append(
                f"{name!r} never moves: it is {values[0]:g} throughout, so the log cannot show "
                "what it does. Log a few steps of it, up and down."
            )
            continue
        others = [each for each in settings.actions if each != name]
        for partners in (list(settings.measured), others, [*settings.measured, *others, *read]):
            if partners and _tied(columns, name, partners):
                hint = " If one of those is its setpoint, name it in Log.track."
                found.append(
                    f"{name!r} follows from {', '.join(map(repr, partners))} by a fixed rule, as "
                    "under a controller, so its own effect cannot be told apart, and the model "
                    "may be wrong about it. Log some changes of the setpoint, or some moves by "
                    f"hand.{hint * any(each in read for each in partners)}"
                )
                break
    return found


def _lagged(batch: EpisodeBatch, settings: Log) -> dict[str, NDArray[np.float64]]:
    """For each column, its value now and in the rows before: [rows, LAGS + 1]."""
    observed, ages = batch.positions()
    steps = np.flatnonzero(ages >= LAGS)[:: batch.steps // MOST_ROWS + 1]
    roles = (
        ("actions", settings.actions, steps),
        ("observations", settings.observed, observed[steps]),
    )
    return {
        name: batch.arrays[f"{role}/{name}"][rows[:, None] - np.arange(LAGS + 1)].astype(float)
        for role, names, rows in roles
        for name in names
    }


def _tied(columns: dict[str, NDArray[np.float64]], name: str, partners: list[str]) -> bool:
    """A smooth signal follows from its own past, so only what that leaves is set against them."""
    own, theirs = columns[name], np.concatenate([columns[each] for each in partners], axis=1)
    free = ((own > own.min(initial=np.inf)) & (own < own.max(initial=-np.inf))).all(1)
    usable = (
        np.isfinite(theirs).all(1) & (free if free.mean() > 0.5 else True) if len(own) else free
    )
    if usable.sum() < 5 * (LAGS + theirs.shape[1]):
        return False
    own, theirs = (x[usable] - x[usable].mean(0) for x in (own, theirs))

    def left(inputs: NDArray[np.float64]) -> float:
        return float(np.var(own[:, 0] - inputs @ np.linalg.lstsq(inputs, own[:, 0])[0]))

    alone = left(own[:, 1:])
    return alone > 1e-9 * own[:, 0].var() and left(np.hstack([own[:, 1:], theirs])) < TIED * alone
