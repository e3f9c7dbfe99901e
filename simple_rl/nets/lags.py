"""Features of a plant's recent past: levels, changes over stretches of lags, and tracking errors.

A plant's rows differ little, so stacked as they are they would be nearly collinear. Each feature is
therefore the latest value less the mean of a stretch, and the stretches grow with their lag.
"""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.data.statistics import Statistics
from simple_rl.data.tracking import MOST_FOUND, find_tracks
from simple_rl.nets import layers
from simple_rl.nets.layers import Linear, Normalizer, parameter
from simple_rl.spaces.layouts import Layouts
from simple_rl.trainer.tasks import Frozen

RESTING = 0.9  # A tracked dimension that stays put in more of the steps than this is a setpoint.
# Of each stretch's last lag to the one before. The actions' are finer, to resolve a dead time.
READING_RATIO, ACTION_RATIO = 2.0, 1.5

Features = Float[Array, "batch features"]


class LaggedFeatures(Frozen):
    """Its scales are set once, by the first data, since all that is learned depends on them."""

    observations: Normalizer
    changes: Normalizer  # Of one step, for `Layout.dynamic`.
    actions: Normalizer
    errors: Linear  # In units of their mean size.
    causal: Float[Array, " dynamic"]  # 0 for a setpoint that was found, and not named.
    is_set: Float[Array, ""]
    layouts: Layouts = eqx.field(static=True)

    @classmethod
    def create(cls, layouts: Layouts, user: str) -> Self:
        observation, action = layouts
        if action.classes or not len(observation.dynamic):
            raise UsageError(f"{user} needs Box actions and readings; else use the preset general")
        reals, tracks = observation.reals, max(len(observation.tracks), MOST_FOUND)
        errors = Linear(parameter(np.zeros((reals, tracks))), parameter(np.zeros(tracks)))
        return cls(
            observations=Normalizer.identity(reals),
            changes=Normalizer.identity(len(observation.dynamic)),
            actions=Normalizer.identity(action.reals),
            errors=errors,
            causal=parameter(np.ones(len(observation.dynamic))),
            is_set=parameter(0),
            layouts=layouts,
        )

    def adapted(self, statistics: Statistics) -> Self:
        if self.is_set:
            return self
        layout, outcomes = self.layouts.observation, np.float64(statistics.outcomes)
        outcomes = np.asarray(outcomes)[np.isfinite(outcomes).all(1)]
        readings, weight = outcomes[:, :-1], np.zeros(self.errors.weight.shape)
        bias = np.zeros(weight.shape[1])
        for number, track in enumerate(find_tracks(readings, outcomes[:, -1], layout)):
            inverse = 1 / (np.abs(track.error(readings)).mean() or 1)
            weight[track.reading, number], bias[number] = inverse, -inverse * track.constant
            if track.setpoint is not None:
                weight[track.setpoint, number] = -inverse
        changes = statistics.changes
        causal = ~(weight.any(1) & (changes.resting > RESTING))
        causal[[reading for reading, *_ in layout.tracks]] = True
        # The mean size stands for the deviation, which a few jumps would inflate.
        typical = changes._replace(
            mean=0 * changes.mean, deviation=1.25 * changes.magnitude * causal
        )
        return dataclasses.replace(
            self,
            observations=Normalizer.of(statistics.observations),
            changes=Normalizer.of(typical).of_part(layout.dynamic),
            actions=Normalizer.of(statistics.actions),
            errors=Linear(parameter(weight), parameter(bias)),
            causal=parameter(causal[layout.dynamic]),
            is_set=parameter(1),
        )

    def levels(self, observation: Float[Array, "batch size"]) -> Features:
        return layers.features(self.layouts.observation, observation, self.observations)

    def error(self, observation: Float[Array, "batch size"]) -> Features:
        return self.errors(observation[:, : self.layouts.observation.reals])

    def trends(self, readings: Float[Array, "batch rows dynamic"]) -> Features:
        """Each on the scale that a change over so many steps tends to have."""
        rows = readings.shape[1]
        scale = np.array(lags(rows, READING_RATIO), np.float32)[:, None] ** -0.75
        return jax.lax.collapse(self.changes(_differences(readings, READING_RATIO)) * scale, 1)

    def moves(self, actions: Float[Array, "batch rows action"]) -> Features:
        return jax.lax.collapse(_differences(actions, ACTION_RATIO) * self.actions.inverse, 1)

    def past_size(self, readings: int, actions: int) -> int:
        """The width of `trends` and `moves` together, for so many rows of each."""
        trends = len(lags(readings, READING_RATIO)) * len(self.causal)
        return trends + len(lags(actions, ACTION_RATIO)) * len(self.actions.mean)


def lags(rows: int, ratio: float) -> list[int]:
    """The last lag of each stretch: 1, 2, 4... at a ratio of 2. The oldest takes what is left."""
    ends = [1]
    while (following := max(int(ends[-1] * ratio), ends[-1] + 1)) < rows:
        ends.append(following)
    return [*ends[:-1], rows - 1]


def _differences(values: Float[Array, "batch rows size"], ratio: float) -> Array:
    rows = values.shape[1]
    edges, back = np.array([0, *lags(rows, ratio)])[:, None], np.arange(rows)[::-1]
    within: NDArray[Any] = (edges[:-1] < back) & (back <= edges[1:])
    means = np.float32(within / within.sum(1, keepdims=True))
    return jnp.einsum("lr,brs->bls", means, values[:, -1:] - values)


def asinh(x: Features) -> Features:
    """It resolves small values and tames large ones. These operations can be exported."""
    side = jnp.where(x < 0, -1.0, 1.0)
    return side * jnp.log(side * x + jnp.sqrt(x * x + 1))
