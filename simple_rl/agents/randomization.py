"""Domain randomisation (Tobin et al., 2017): each counterfactual dream is a slightly other plant.

Its actuators have another gain, and bear a load. Where the reward is known to be a tracking error,
some dreams get other setpoints too.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.agents.counterfactual import RealStep, real_steps, replayed_step
from simple_rl.agents.rollout import ClosedLoop, where
from simple_rl.data.batches import History
from simple_rl.models.model import Prediction
from simple_rl.models.simulator import Dream, Simulator
from simple_rl.nets.layers import Normalizer, clipped_gradient
from simple_rl.policies.policy import Policy

FROM_BEGINNINGS = 0.3  # Of the dreams. The largest errors come at an episode's start.
# Of the dreams: the policy begins them with no history. Episodes alone have too few first steps.
COLD_STARTS = 0.3
LOAD = 0.6  # Its deviation, in those of the actions, for each unit of mismatch.
# The most that an action's standard deviation may change the sum of a dream's losses. Where the
# loop is unstable the gradient explodes, and one such dream would drown all the others.
STEEPEST = 30.0
ROOM = 0.1  # Of the expert's range of a reading: how far a dream may pass it for nothing.
OTHER_SETPOINTS = 0.25  # Of the dreams.
BEYOND = 0.5  # In standard deviations: how far such a setpoint may lie from a logged one.
LIMIT_REACH = 2.0  # The same, for a limit that is to be tried as a setpoint.


class PlantState(NamedTuple):
    dream: Dream
    previous: Float[Array, "batch action"]
    gain: Float[Array, "batch action"]
    load: Float[Array, "batch action"]

    @property
    def observation(self) -> Float[Array, "batch size"]:
        return self.dream.observation  # type: ignore[no-any-return]


class Events(NamedTuple):
    real: RealStep
    setpoints: Float[Array, "*time batch size"]  # After the step. NaN leaves the real one.


@dataclass(frozen=True)
class RandomizedPlant:
    """A wrapper of the simulator. Its info has each "move" in standard deviations, and by how many
    of the expert's ranges the readings lie "outside" those.
    """

    simulator: Simulator
    actions: Normalizer

    def dreams(
        self, policy: Policy, key: PRNGKeyArray, shape: tuple[int, int], mismatch: float
    ) -> tuple[ClosedLoop, Events]:
        """For [time, batch]: where they begin, and what befalls them."""
        world, keys = self.simulator, iter(jax.random.split(key, 6))
        table, rows = world.buffer.table, world.starts(next(keys), shape[1])
        begins = jax.random.bernoulli(next(keys), FROM_BEGINNINGS, rows.shape)
        # A log may be one long episode, whose start is not worth so many dreams.
        begins &= table.age[rows] < 10 * shape[0]
        rows = table.shifted(rows, -table.age[rows] * begins)
        gain, load = mismatch * jax.random.normal(next(keys), (2, *table.actions[rows].shape))
        dream, carry = ClosedLoop.at(world, policy, rows)
        first = History.first(dream.observation, policy.layout.blank, policy.frames)
        cold = jax.random.bernoulli(next(keys), COLD_STARTS, rows.shape)
        carry = where(cold, policy.begin(first), carry)
        previous = table.actions[table.shifted(rows, -1)]
        state = PlantState(dream, previous, jnp.exp(gain), LOAD * self.actions.scale * load)
        real = real_steps(world, rows, shape[0], next(keys))
        return ClosedLoop(state, carry), Events(real, self._setpoints(next(keys), rows, shape[0]))

    def step(
        self, state: PlantState, action: Float[Array, "batch action"], events: Events
    ) -> tuple[PlantState, Prediction]:
        action = clipped_gradient(action, STEEPEST * self.actions.inverse)
        dream, prediction = replayed_step(
            self.simulator, state.dream, action, events.real, *state[2:]
        )
        seen = jnp.where(jnp.isnan(events.setpoints), dream.observation, events.setpoints)
        info = prediction.info | {"move": self.actions.inverse * (action - state.previous)}
        if self.simulator.buffer.expert_range is not None:
            info["outside"] = self._outside(prediction.observation)
        state = state._replace(dream=dream._replace(observation=seen), previous=action)
        return state, prediction._replace(info=info)

    def _outside(self, observation: Float[Array, "batch size"]) -> Float[Array, " batch"]:
        """A reading that a known reward is about may go where that says."""
        world, ends = self.simulator, self.simulator.buffer.expert_range
        assert ends is not None
        (low, high), seen = ends, observation[:, : ends.shape[1]]
        excess = jnp.maximum(seen - high, low - seen) / jnp.where(high > low, high - low, jnp.inf)
        free = world.rules.read if world.rules else ()
        return jnp.maximum(excess - ROOM, 0) @ np.float32(~np.isin(range(len(low)), free))

    def _setpoints(self, key: PRNGKeyArray, rows: Int[Array, " batch"], horizon: int) -> Array:
        """Near ones that were logged together, or near a limit. Each dream has two in turn."""
        world, keys = self.simulator, iter(jax.random.split(key, 5))
        layout, buffer = world.layout, world.buffer
        is_setpoint = layout.readings != np.arange(layout.size)
        previewed = any(is_setpoint[earlier] for _, earlier in layout.ahead)
        if previewed or not (world.rules and world.rules.tracking):
            return jnp.full((horizon, 1, 1), jnp.nan)
        logged = buffer.table.observations[buffer.steps.draw(next(keys), 64 + 2 * len(rows))]
        scale = logged[:, layout.readings].std(0)
        logged = logged[64:].reshape(2, len(rows), -1)
        shifts = scale * jax.random.uniform(next(keys), logged.shape, None, -BEYOND, BEYOND)
        # Large steps toward a limit are where it gets passed, and a log has few of them.
        low, high = (x[..., layout.readings] for x in layout.limit_arrays.at(logged))
        limit = jnp.where(jax.random.bernoulli(next(keys), 0.5, logged.shape), low, high)
        wanted = jnp.where(jnp.abs(limit - logged) < LIMIT_REACH * scale, limit, logged) + shifts
        later = jnp.arange(horizon)[:, None] > jax.random.randint(
            next(keys), rows.shape, 0, horizon
        )
        chosen = jax.random.bernoulli(next(keys), OTHER_SETPOINTS, (len(rows), 1))
        wanted = jnp.where(later[..., None], wanted[0], wanted[1])
        return jnp.where(chosen & is_setpoint, wanted, jnp.nan)
