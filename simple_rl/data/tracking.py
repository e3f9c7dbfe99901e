"""Finds the tracking errors that a reward depends on, so that networks can read them directly.

An error is often a thousandth of its reading, and a network would take long to find it. It is
forward selection in the regression `reward ~ sum_k w_k log(|y_i - y_j| + c_k)`, with `w_k < 0`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from simple_rl.spaces.layouts import Layout

MOST_FOUND, MOST_READINGS = 4, 64
LEAST_EXPLAINED = 0.15  # Of the reward's remaining variance, for an error to be added.

Column = Float[np.ndarray[Any, Any], " steps"]


class Track(NamedTuple):
    """As in `Layout.tracks`."""

    reading: int
    setpoint: int | None
    constant: float = 0.0

    def error(self, readings: Float[Any, "steps reals"]) -> Column:
        target = self.constant if self.setpoint is None else readings[:, self.setpoint]
        return np.asarray(readings[:, self.reading] - target)


def find_tracks(
    readings: Float[Any, "steps reals"], rewards: Column, layout: Layout
) -> list[Track]:
    """Those of the layout, and up to `MOST_FOUND` in all. An error must take both signs."""
    chosen = [Track(*each) for each in layout.tracks]
    dimensions = range(min(layout.reals, MOST_READINGS))
    pairs = [*itertools.combinations(dimensions, 2), *((x, None) for x in dimensions)]
    candidates = [x for x in itertools.starmap(Track, pairs) if _crosses(x.error(readings))]
    if not candidates:
        return chosen
    features = np.column_stack([_log_size(x.error(readings)) for x in candidates])
    while len(chosen) < MOST_FOUND:
        known = np.column_stack([rewards * 0 + 1, *(_log_size(x.error(readings)) for x in chosen)])
        left, new = (x - known @ np.linalg.lstsq(known, x)[0] for x in (rewards, features))
        norms = np.linalg.norm(new, axis=0)
        correlations = left @ new / (np.linalg.norm(left) * norms + 1e-30) * (norms > 1e-6)
        if correlations.min() > -np.sqrt(LEAST_EXPLAINED) or left.std() < 1e-3 * rewards.std():
            break
        chosen.append(candidates[int(correlations.argmin())])
    return chosen


def _crosses(error: Column) -> bool:
    return bool(min(np.mean(error > 0), np.mean(error < 0)) > 0.01)


def _log_size(error: Column) -> Column:
    return np.asarray(np.log(np.abs(error) + 0.2 * np.median(np.abs(error)) + 1e-30))
