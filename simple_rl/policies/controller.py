"""A policy with memory for a plant: gated filters, and an integrator for each tracked reading.

The integrators rest only where the error is zero, so no steady offset remains, as under a PI.
For a bumpless transfer, a bias makes the first action the standing one. It fades only while there
is an error, from which the integrators take over.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.config.types import Width
from simple_rl.core.errors import UsageError
from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics
from simple_rl.nets import layers
from simple_rl.nets.layers import Linear, Normalizer, parameter
from simple_rl.policies.distributions import Noise
from simple_rl.policies.policy import Decision, Policy, PolicySettings
from simple_rl.spaces.action_filter import FREE
from simple_rl.spaces.layouts import Layout, Layouts

NEAR = 0.15  # In standard deviations. An error past this winds an integrator up no faster.
FULL = 3.0  # The most that an integrator holds.
FADE = 0.1  # The share of the bias that a step with a large error takes away.
REACH = 6.0  # In standard deviations. A wild reading counts for no more.


@dataclass(frozen=True)
class Controller(PolicySettings):
    frames = 2  # For the action that stands when it begins.
    state: Width = 16
    width: Width = 32

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "ControllerNetwork":
        observation, action = layouts
        if action.classes:
            raise UsageError("Controller needs Box actions; for others use the preset general")
        tracks = len(observation.tracks)
        inputs = observation.features + 3 * tracks + action.reals + 1 + self.state
        shares = np.geomspace(0.7, 0.05, self.state)
        return ControllerNetwork(
            observations=Normalizer.identity(observation.reals),
            actions=Normalizer.identity(action.reals),
            filters=Linear.create(generator, inputs, 2 * self.state + tracks, 0.5),
            rates=parameter(np.log(shares / (1 - shares))),
            hidden=Linear.create(generator, inputs + self.state, self.width),
            head=Linear.create(generator, inputs + self.width, action.reals, 0.03),
            margins=parameter(np.full(tracks, 0.1)),
            layouts=layouts,
            layout=action,
            frames=self.frames,
        )


class Carry(NamedTuple):
    filtered: Float[Array, "batch state"]
    integrals: Float[Array, "batch tracks"]
    previous: Float[Array, "batch action"]  # `FREE` where it is not known.
    bias: Float[Array, "batch action"]
    is_first: Float[Array, "batch 1"]


class ControllerNetwork(Policy):
    """A decision's details say how far its proposal lay past the bounds and rates."""

    observations: Normalizer
    actions: Normalizer
    filters: Linear
    rates: Float[Array, " state"]
    hidden: Linear
    head: Linear
    margins: Float[Array, " tracks"]  # Kept between a setpoint and a limit, in deviations.
    layouts: Layouts = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    frames: int = eqx.field(static=True)

    def begin(self, history: History) -> Carry:
        previous = history.actions[:, -1]
        # Where there is no rate, the blank action is zero, so the exact middle counts as unknown.
        previous = jnp.where(previous == self.layout.blank, FREE, previous)
        empty = (jnp.zeros((len(previous), len(x))) for x in (self.rates, self.margins))
        return Carry(next(empty), next(empty), previous, 0 * previous, jnp.ones((len(previous), 1)))

    def decide(self, history: History, noise: Noise) -> Decision:
        return self.act(self.begin(history), history.observation, noise)[1]

    def act(
        self, carry: Carry, observation: Float[Array, "batch size"], noise: Noise
    ) -> tuple[Carry, Decision]:
        observation, errors = self._errors(observation)
        seen = layers.features(self.layouts.observation, observation, self.observations)
        near, known = jnp.tanh(errors / NEAR), carry.previous < 1.5
        previous = jnp.where(known, self.actions(carry.previous), 0)
        now = jnp.concatenate([seen, 2 * errors, near, previous], axis=-1).clip(-REACH, REACH)
        inputs = jnp.concatenate([now, known[:, :1] - 1.0, *carry[:2]], axis=-1)

        state = len(self.rates)
        targets, gates, gain = jnp.split(self.filters(inputs), [state, 2 * state], axis=-1)
        share = jax.nn.sigmoid(gates + self.rates)
        filtered = carry.filtered + share * (jnp.tanh(targets) - carry.filtered)
        increment = (0.005 + 0.2 * jax.nn.sigmoid(gain - 2)) * near
        integrals = jnp.clip(carry.integrals + increment, -FULL, FULL)

        hidden = jnp.tanh(self.hidden(jnp.concatenate([inputs, filtered], axis=-1)))
        proposed = self.actions.restore(self.head(jnp.concatenate([inputs, hidden], axis=-1)))
        upset = jnp.abs(near).max(-1, keepdims=True) if near.size else 0.5
        bump = carry.is_first * known * (carry.previous - proposed)
        bias = carry.bias * (1 - FADE * upset) + bump
        proposed += bias
        action = self.layout.filter(proposed + 0.1 * noise.normal, carry.previous)
        if noise.instead is not None:
            action = jnp.broadcast_to(noise.instead, action.shape)
        carry = Carry(filtered, integrals, action, bias, 0 * carry.is_first)
        return carry, Decision(action, proposed - action)

    def overridden(self, carry: Carry, action: Float[Array, "batch action"]) -> Carry:
        return carry._replace(previous=action)

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        if trained:
            return self
        seen = Normalizer.of(statistics.observations)
        # A setpoint is read on its reading's scale, even if it never moved in the log.
        source = self.layouts.observation.readings[: len(seen.mean)]
        observations = jax.tree.map(lambda x: x[source], seen)
        actions = Normalizer.of(statistics.actions)
        return dataclasses.replace(self, observations=observations, actions=actions)

    def _errors(
        self, observation: Float[Array, "batch size"]
    ) -> tuple[Float[Array, "batch size"], Float[Array, "batch tracks"]]:
        """With each setpoint inside its reading's limits; and the errors, in deviations."""
        layout, scale = self.layouts.observation, self.observations
        limits = {dimension: ends for dimension, *ends in layout.limits}
        errors = [observation[:, :0]]
        for track, (dimension, target, number) in enumerate(layout.tracks):
            wanted = number if target is None else observation[:, target : target + 1]
            if dimension in limits:
                margin = jnp.abs(self.margins[track]) * scale.scale[dimension]
                wanted = jnp.clip(
                    wanted, limits[dimension][0] + margin, limits[dimension][1] - margin
                )
            if target in layout.setpoints:
                observation = jnp.where(np.arange(layout.size) == target, wanted, observation)
            errors.append(
                (wanted - observation[:, dimension : dimension + 1]) * scale.inverse[dimension]
            )
        return observation, jnp.concatenate(errors, axis=-1)
