"""Features of a plant's recent past: levels, changes over lags of 1, 2, 4... steps, and errors.

A plant's frames differ little, so stacked as they are they would be nearly collinear. Changes and
errors pass through `asinh`, which resolves the small ones and tames the large.
"""

import dataclasses
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.core.errors import UsageError
from simple_rl.data.statistics import Statistics
from simple_rl.data.tracking import MOST_FOUND, find_tracks
from simple_rl.nets import layers
from simple_rl.nets.layers import Linear, Normalizer, parameter
from simple_rl.spaces.layouts import Layouts
from simple_rl.trainer.tasks import Frozen

RESTING = 0.9  # A tracked dimension that stays put in more of the steps than this is a setpoint.

Features = Float[Array, "batch features"]


class LaggedFeatures(Frozen):
    """Its scales are set once, by the first data, since all that is learned depends on them."""

    observations: Normalizer
    changes: Normalizer  # Of one step. Those of setpoints and given dimensions are never predicted.
    actions: Normalizer
    errors: Linear  # In units of their mean size.
    causal: Float[Array, " reals"]  # 0 for a setpoint, which moves nothing by itself.
    is_set: Float[Array, ""]
    layouts: Layouts = eqx.field(static=True)

    @classmethod
    def create(cls, layouts: Layouts, user: str) -> Self:
        observation, action = layouts
        if action.classes or not observation.reals:
            raise UsageError(f"{user} needs Box actions and readings; else use the preset general")
        reals, tracks = observation.reals, max(len(observation.tracks), MOST_FOUND)
        errors = Linear(parameter(np.zeros((reals, tracks))), parameter(np.zeros(tracks)))
        return cls(
            observations=Normalizer.identity(reals),
            changes=Normalizer.identity(reals),
            actions=Normalizer.identity(action.reals),
            errors=errors,
            causal=parameter(np.ones(reals)),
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
        setpoints = np.isin(np.arange(layout.reals), layout.setpoints)
        setpoints |= weight.any(1) & (changes.resting > RESTING)
        # The mean size stands for the deviation, which a few jumps would inflate.
        typical = changes._replace(mean=0 * changes.mean, deviation=1.25 * changes.magnitude)
        return dataclasses.replace(
            self,
            observations=Normalizer.of(statistics.observations),
            changes=Normalizer.of(typical._replace(deviation=typical.deviation * ~setpoints)),
            actions=Normalizer.of(statistics.actions),
            errors=Linear(parameter(weight), parameter(bias)),
            causal=parameter(~setpoints),
            is_set=parameter(1),
        )

    def levels(self, observation: Float[Array, "batch size"], causal: bool = False) -> Features:
        layout = self.layouts.observation
        seen = layers.features(layout, observation, self.observations)
        kept = jnp.pad(self.causal, (0, sum(layout.classes)), constant_values=1)
        return seen * kept if causal else seen

    def error(self, observation: Float[Array, "batch size"]) -> Features:
        return self.errors(observation[:, : len(self.causal)])

    def trends(self, observations: Float[Array, "batch frames size"]) -> Features:
        """Each lag's change, on the scale that a change over so many steps tends to have."""
        reals = observations[..., : len(self.causal)]
        parts = [
            self.changes(reals[:, -1] - reals[:, -1 - lag]) / lag**0.75
            for lag in lags(reals.shape[1])
        ]
        return 2 * asinh(jnp.concatenate(parts, axis=-1) / 2)

    def moves(self, actions: Float[Array, "batch steps action"], frames: int) -> Features:
        """From the action at each lag to the latest. Before an episode's start, nothing moved."""
        earlier = [actions[:, -1 - lag] for lag in lags(frames)]
        parts = [(actions[:, -1] - x) * self.actions.inverse * self.known(x) for x in earlier]
        return jnp.concatenate(parts, axis=-1)

    def known(self, action: Float[Array, "batch action"]) -> Float[Array, "batch 1"]:
        return (action != self.layouts.action.blank).any(-1, keepdims=True) * 1.0


def lags(frames: int) -> list[int]:
    return [2**power for power in range((frames - 1).bit_length())]


def asinh(x: Features) -> Features:
    """In operations that can be exported, and with the right slope at 0."""
    side = jnp.where(x < 0, -1.0, 1.0)
    return side * jnp.log(side * x + jnp.sqrt(x * x + 1))
