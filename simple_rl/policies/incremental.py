"""A policy in velocity form: `u[t] = u[t-1] + f(errors, their changes, the recent past)`.

A PID is a linear `f`. The sum gives integral action that cannot wind up, and the policy starts
without a bump from wherever the actuators stand. Where that is not known, a second head chooses.
"""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from annotated_types import Interval
from jaxtyping import Array, Bool, Float

from simple_rl.config.types import Width
from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics
from simple_rl.nets.lags import LaggedFeatures, asinh
from simple_rl.nets.layers import Normalizer, SkipMLP, clipped_gradient, parameter
from simple_rl.policies.distributions import Noise
from simple_rl.policies.policy import Decision, Policy, PolicySettings
from simple_rl.spaces.action_filter import FREE
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.tasks import Terms

MOVE = 0.3  # In the actions' standard deviations: the move for an output of 1.
# In the same: how far from their mean the first actions may lie. No model knows an episode's start
# well, and a kick there is what trips a plant.
FIRST_REACH = 2.0
STEEPEST = 100.0  # Of the loss, in the same. It reads its own moves, a loop that can be unstable.
HUBER = 0.05  # In the same. Cloning all but ignores larger misses, such as a test signal's steps.


@dataclass(frozen=True)
class IncrementalPolicy(PolicySettings):
    width: Width = 32
    frames: Annotated[int, Interval(ge=3, le=1026)] = 6

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "IncrementalNetwork":
        features = LaggedFeatures.create(layouts, "IncrementalPolicy")
        seen, actions = layouts.observation, layouts.action.reals
        past = features.past_size(self.frames - 1, self.frames - 1)
        inputs = (
            seen.features + len(seen.ahead) + past + 3 * len(features.errors.bias) + actions + 1
        )
        network = SkipMLP.create(generator, (inputs, self.width, 2 * actions))
        return IncrementalNetwork(
            features=features,
            network=network,
            margins=parameter(np.full(seen.reals, 0.1)),
            layout=layouts.action,
            frames=self.frames,
        )


class IncrementalNetwork(Policy):
    """A decision's details say how far its proposal lay past the bounds and rates."""

    features: LaggedFeatures
    network: SkipMLP
    margins: Float[Array, " reals"]  # Kept between a setpoint and a limit, in deviations.
    layout: Layout = eqx.field(static=True)
    frames: int = eqx.field(static=True)

    @property
    def actions(self) -> Normalizer:
        return self.features.actions

    def decide(self, history: History, noise: Noise) -> Decision:
        previous, proposed = history.actions[:, -1], self._proposed(history)
        previous = jnp.where(self._known(previous), previous, FREE)
        action = self.layout.filter(proposed + 0.1 * self.actions.scale * noise.normal, previous)
        return Decision(
            clipped_gradient(action, STEEPEST * self.actions.inverse), proposed - action
        )

    def cloning_loss(self, history: History, action: Float[Array, "batch action"]) -> Terms:
        """Episodes have few first steps, so every eighth example is made to look like one."""
        first = History.first(history.observation, self.layout.blank, self.frames)
        forgets = (np.arange(len(action)) % 8 == 0)[:, None, None]
        history = History(*(jnp.where(forgets, *pair) for pair in zip(first, history, strict=True)))
        miss = (self._proposed(history).clip(-1.02, 1.02) - action) * self.actions.inverse
        return {"loss": optax.huber_loss(miss, delta=HUBER).mean(-1) / HUBER}

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        return dataclasses.replace(self, features=self.features.adapted(statistics))

    def _proposed(self, history: History) -> Float[Array, "batch action"]:
        features, seen = self.features, self._feasible(history.observations)
        known = self._known(history.actions[:, -1])
        previous = jnp.where(known, history.actions[:, -1], self.actions.mean)
        actions = jnp.where(self._known(history.actions), history.actions, previous[:, None])
        error = features.error(seen[:, -1])
        levels = asinh(features.levels(seen[:, -1]))
        later, earlier = np.array(features.layouts.observation.ahead, int).reshape(-1, 2).T
        parts = (
            0.5 * levels,
            levels[:, later] - levels[:, earlier],  # These say when a change is to come.
            2 * asinh(features.trends(seen[:, 1:, features.layouts.observation.dynamic]) / 2),
            *(asinh(error), asinh(error) - asinh(features.error(seen[:, -2])), jnp.tanh(3 * error)),
            self.actions(previous),
            features.moves(actions),
            known - 1.0,
        )
        move, start = jnp.split(self.network(jnp.concatenate(parts, axis=-1)), 2, axis=-1)
        start = FIRST_REACH * jnp.tanh(start / FIRST_REACH)
        return previous + self.actions.scale * jnp.where(known, MOVE * move, start)

    def _known(self, action: Float[Array, "*batch action"]) -> Bool[Array, "*batch 1"]:
        return (action != self.layout.blank).any(-1, keepdims=True)

    def _feasible(self, seen: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        """With each setpoint inside the limits of its reading."""
        layout = self.features.layouts.observation
        if not (layout.limits and layout.tracks):
            return seen
        margins = jnp.abs(self.margins) * self.features.observations.scale
        margins, (low, high) = (
            jnp.pad(margins, (0, len(layout.classes))),
            layout.limit_arrays.at(seen),
        )
        inside = seen.clip(
            (low + margins)[..., layout.readings], (high - margins)[..., layout.readings]
        )
        return jnp.where(layout.readings != np.arange(layout.size), inside, seen)
