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
from jaxtyping import Array, Float

from simple_rl.config.types import Width
from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics
from simple_rl.nets.lags import LaggedFeatures, asinh, lags
from simple_rl.nets.layers import Normalizer, SkipMLP
from simple_rl.policies.distributions import Noise
from simple_rl.policies.policy import Decision, Policy, PolicySettings
from simple_rl.spaces.action_filter import FREE
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.tasks import Terms

MOVE = 0.3  # In the actions' standard deviations: the move for an output of 1.
# In the same: how far from their mean the first actions may lie. No model knows an episode's start
# well, and a kick there is what trips a plant.
FIRST_REACH = 2.0
HUBER = 0.05  # In the same. Cloning all but ignores larger misses, such as a test signal's steps.


@dataclass(frozen=True)
class IncrementalPolicy(PolicySettings):
    width: Width = 32
    frames: Annotated[int, Interval(ge=3, le=1026)] = 6

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "IncrementalNetwork":
        features = LaggedFeatures.create(layouts, "IncrementalPolicy")
        seen, actions = layouts.observation, layouts.action.reals
        past = len(lags(self.frames - 1)) * (seen.reals + actions)
        inputs = seen.features + past + 3 * len(features.errors.bias) + actions + 1
        network = SkipMLP.create(generator, (inputs, self.width, 2 * actions))
        return IncrementalNetwork(
            features=features, network=network, layout=layouts.action, frames=self.frames
        )


class IncrementalNetwork(Policy):
    """A decision's details say how far its proposal lay past the bounds and rates."""

    features: LaggedFeatures
    network: SkipMLP
    layout: Layout = eqx.field(static=True)
    frames: int = eqx.field(static=True)

    @property
    def actions(self) -> Normalizer:
        return self.features.actions

    def decide(self, history: History, noise: Noise) -> Decision:
        previous, proposed = history.actions[:, -1], self._proposed(history)
        previous = jnp.where(self.features.known(previous) > 0, previous, FREE)
        action = self.layout.filter(proposed + 0.1 * self.actions.scale * noise.normal, previous)
        return Decision(action, proposed - action)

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
        features, seen = self.features, history.observations
        known = features.known(history.actions[:, -1])
        previous = jnp.where(known > 0, history.actions[:, -1], self.actions.mean)
        error = features.error(seen[:, -1])
        parts = (
            0.5 * asinh(features.levels(seen[:, -1])),
            features.trends(seen[:, 1:]),
            *(asinh(error), asinh(error) - asinh(features.error(seen[:, -2])), jnp.tanh(3 * error)),
            self.actions(previous),
            features.moves(history.actions, self.frames - 1),
            known - 1,
        )
        move, start = jnp.split(self.network(jnp.concatenate(parts, axis=-1)), 2, axis=-1)
        start = FIRST_REACH * jnp.tanh(start / FIRST_REACH)
        return previous + self.actions.scale * jnp.where(known > 0, MOVE * move, start)
