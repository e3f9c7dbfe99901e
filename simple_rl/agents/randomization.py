"""Domain randomisation (Tobin et al., 2017): each dream is a slightly different plant.

The model gets `gain * action + load`, in the actions' standard deviations and perhaps a step late.
The load and the setpoints jump at random times.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from simple_rl.agents.rollout import ClosedLoop, rollout, where
from simple_rl.data.batches import History
from simple_rl.models.model import Prediction
from simple_rl.models.simulator import Dream, Simulator
from simple_rl.nets.layers import Normalizer
from simple_rl.policies.controller import ControllerNetwork
from simple_rl.policies.distributions import Noise
from simple_rl.spaces.action_filter import FREE

BEYOND = 0.6  # In standard deviations: how far a setpoint may lie from a logged reading.
LIMIT_REACH = 2.0  # The same, for a limit that is to be tried as a setpoint.
SETPOINT_JUMPS, LOAD_JUMPS = 1.3, 0.7  # Expected in a dream.
LATE_SHARE = 0.3  # Of the plants, those whose actuators act a step late.


class PlantState(NamedTuple):
    dream: Dream
    previous: Float[Array, "batch action"]  # `FREE` where it is not known.
    gain: Float[Array, "batch action"]
    load: Float[Array, "batch action"]
    late: Bool[Array, "batch 1"]

    @property
    def observation(self) -> Float[Array, "batch size"]:
        return self.dream.observation  # type: ignore[no-any-return]


class Events(NamedTuple):
    """What befalls the plants after a step."""

    key: PRNGKeyArray
    setpoints_jump: Bool[Array, "*time batch 1"]
    setpoints: Float[Array, "*time batch size"]
    load_jumps: Bool[Array, "*time batch 1"]
    load: Float[Array, "*time batch action"]


@dataclass(frozen=True)
class RandomizedPlant:
    """A wrapper of the simulator. Its info also has each "move", in standard deviations."""

    simulator: Simulator
    actions: Normalizer

    def dreams(
        self, policy: ControllerNetwork, key: PRNGKeyArray, shape: tuple[int, int], mismatch: float
    ) -> tuple[ClosedLoop, Events]:
        """For [time, batch]: where they begin, and what befalls them.

        Half the loops get a burn-in, or the policy could count on a fresh memory.
        """
        keys, count, world = iter(jax.random.split(key, 7)), shape[1], self.simulator
        rows = world.starts(next(keys), count)
        history = world.buffer.table.history(rows, policy.frames)
        known = jax.random.bernoulli(next(keys), 0.5, (count, 1, 1))
        actions = jnp.where(known, history.actions, policy.layout.blank)
        carry = policy.begin(History(history.observations, actions))
        gain, load = mismatch * jax.random.normal(next(keys), (2, *carry.previous.shape))
        late = jax.random.bernoulli(next(keys), LATE_SHARE, (count, 1))
        state = PlantState(world.at(rows), carry.previous, jnp.exp(gain), load, late)
        fresh, noise = ClosedLoop(state, carry), Noise.none(policy.layout, *shape)
        first, events = (
            self.events(next(keys), shape, mismatch, policy.observations) for _ in range(2)
        )
        later, _ = rollout(policy, self.eventful_step, fresh, noise, first)
        return where(jax.random.bernoulli(next(keys), 0.5, (count,)), later, fresh), events

    def step(
        self, state: PlantState, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[PlantState, Prediction]:
        """Under the logged setpoints and a constant load."""
        previous, scale = jnp.where(state.previous == FREE, action, state.previous), self.actions
        felt = scale.restore(
            state.gain * scale(jnp.where(state.late, previous, action)) + state.load
        )
        dream, prediction = self.simulator.step(state.dream, felt, key)
        info = prediction.info | {"move": scale.inverse * (action - previous)}
        return state._replace(dream=dream, previous=action), prediction._replace(info=info)

    def eventful_step(
        self, before: PlantState, action: Float[Array, "batch action"], events: Events
    ) -> tuple[PlantState, Prediction]:
        """A setpoint or a load stays as it is until it jumps."""
        (state, prediction), layout = self.step(before, action, events.key), self.simulator.layout
        setpoints = jnp.where(events.setpoints_jump, events.setpoints, before.observation)
        is_setpoint = np.isin(np.arange(layout.size), layout.setpoints)
        dream = state.dream._replace(
            observation=jnp.where(is_setpoint, setpoints, state.observation)
        )
        load = jnp.where(events.load_jumps, events.load, state.load)
        return state._replace(dream=dream, load=load), prediction

    def events(
        self, key: PRNGKeyArray, shape: tuple[int, int], loads: float, readings: Normalizer
    ) -> Events:
        """For [time, batch]. Half of the setpoints jump at once. `loads` is their deviation."""
        setpoint_key, load_key, jump_key, step_key = jax.random.split(key, 4)
        chances = jax.random.uniform(jump_key, (2, *shape, 1)) * shape[0]
        jumps = jnp.where(jnp.arange(shape[0]) == 0, shape[0] / 2, SETPOINT_JUMPS)[:, None, None]
        return Events(
            key=jax.random.split(step_key, shape[0]),
            setpoints_jump=chances[0] < jumps,
            setpoints=self._setpoints(setpoint_key, shape, readings),
            load_jumps=chances[1] < LOAD_JUMPS,
            load=loads * jax.random.normal(load_key, (*shape, len(self.actions.mean))),
        )

    def _setpoints(self, key: PRNGKeyArray, shape: tuple[int, int], seen: Normalizer) -> Array:
        """Near readings that the plant has had together, and so can have again; or near a limit."""
        rows_key, shift_key, side_key = jax.random.split(key, 3)
        buffer, layout = self.simulator.buffer, self.simulator.layout
        rows = buffer.steps.draw(rows_key, shape[0] * shape[1]).reshape(shape)
        readings: Array = buffer.table.observations[rows][..., layout.readings]
        scale = jnp.pad(seen.scale, (0, len(layout.classes)))
        shifts = scale * jax.random.uniform(shift_key, readings.shape, None, -BEYOND, BEYOND)
        if not buffer.penalty:
            return readings + shifts
        # Large steps toward a limit are where it gets passed, and a log has few of them.
        low, high = buffer.penalty.low[layout.readings], buffer.penalty.high[layout.readings]
        limit = jnp.where(jax.random.bernoulli(side_key, 0.5, readings.shape), low, high)
        in_reach = jnp.abs(limit - readings) < LIMIT_REACH * scale
        return jnp.where(in_reach, limit + shifts / 2, readings + shifts)
