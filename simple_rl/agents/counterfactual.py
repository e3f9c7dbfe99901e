"""Counterfactual dreams (Buesing et al., 2019): real episodes again, under other actions.

Each step gets the model's residual on the real step beside it, as in on-policy corrections
(Fröhlich et al., 2022). So a dream has the real disturbances, noise and setpoints, and under the
real actions it is the real episode.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.agents.rollout import ClosedLoop, where
from simple_rl.data.batches import History
from simple_rl.models.model import Prediction
from simple_rl.models.simulator import Dream, Simulator
from simple_rl.nets.layers import Normalizer
from simple_rl.policies.policy import Policy

FROM_BEGINNINGS = 0.3  # Of the dreams. The largest errors come at an episode's start.
# Of the dreams: the policy begins them with no history. Episodes alone have too few first steps.
COLD_STARTS = 0.3
LOAD = 0.6  # Its deviation, in those of the actions, for each unit of mismatch.
# The most that an action's standard deviation may change the sum of a dream's losses. Where the
# loop is unstable the gradient explodes, and one such dream would drown all the others.
STEEPEST = 30.0
ROOM = 0.1  # Of the expert's range of a reading: how far a dream may pass it for nothing.


class RealStep(NamedTuple):
    """What a dreamed step takes from the real one beside it."""

    residual: Float[Array, "*time batch size"]
    action: Float[Array, "*time batch action"]
    is_last: Array


class Mismatched(NamedTuple):
    """A dream in which the model gets `real + gain * (action - real) + load`."""

    dream: Dream
    previous: Float[Array, "batch action"]
    gain: Float[Array, "batch action"]
    load: Float[Array, "batch action"]

    @property
    def observation(self) -> Float[Array, "batch size"]:
        return self.dream.observation  # type: ignore[no-any-return]


@dataclass(frozen=True)
class CounterfactualPlant:
    """A wrapper of the simulator. Its info has each "move" in standard deviations, and by how many
    of the expert's ranges the readings lie "outside" those.
    """

    simulator: Simulator
    actions: Normalizer

    def dreams(
        self, policy: Policy, key: PRNGKeyArray, shape: tuple[int, int], mismatch: float
    ) -> tuple[ClosedLoop, RealStep]:
        """For [time, batch]: where they begin, and what befalls them."""
        world, (rows_key, side_key, cold_key, key) = self.simulator, jax.random.split(key, 4)
        table, rows = world.buffer.table, world.starts(rows_key, shape[1])
        begins = jax.random.bernoulli(side_key, FROM_BEGINNINGS, rows.shape)
        rows = table.shifted(rows, -table.age[rows] * begins)
        gain, load = mismatch * jax.random.normal(key, (2, *table.actions[rows].shape))
        dream, carry = ClosedLoop.at(world, policy, rows)
        first = History.first(dream.observation, policy.layout.blank, policy.frames)
        cold = jax.random.bernoulli(cold_key, COLD_STARTS, rows.shape)
        carry = where(cold, policy.begin(first), carry)
        previous = table.history(rows, 2, masked=True).actions[:, 0]
        previous = jnp.where(jnp.isnan(previous), table.actions[rows], previous)
        state = Mismatched(dream, previous, jnp.exp(gain), LOAD * self.actions.scale * load)
        return ClosedLoop(state, carry), real_steps(world, rows, shape[0])

    def eventful_step(
        self, state: Mismatched, action: Float[Array, "batch action"], real: RealStep
    ) -> tuple[Mismatched, Prediction]:
        action = _clipped_gradient(action, STEEPEST * self.actions.inverse)
        felt = real.action + state.gain * (action - real.action) + state.load
        dream, prediction = replayed_step(self.simulator, state.dream, felt, real)
        info = prediction.info | {"move": self.actions.inverse * (action - state.previous)}
        if (ends := self.simulator.buffer.expert_range) is not None:
            (low, high), seen = ends, prediction.observation[:, : ends.shape[1]]
            excess = jnp.maximum(seen - high, low - seen) / jnp.where(
                high > low, high - low, jnp.inf
            )
            info["outside"] = jnp.maximum(excess - ROOM, 0).sum(-1)
        return state._replace(dream=dream, previous=action), prediction._replace(info=info)


def real_steps(world: Simulator, rows: Int[Array, " batch"], horizon: int) -> RealStep:
    """From these rows on. The last step of an episode stands for all that would follow it."""
    model: Any = world.model
    table, ahead = world.buffer.table, jnp.arange(horizon)[:, None]
    at = table.shifted(rows, jnp.minimum(ahead, table.remaining[rows] - 1))

    def residuals(rows: Int[Array, " batch"]) -> Array:
        history = table.history(rows, world.frames)
        return model.residual(history, table.actions[rows], table.observed(rows + 1))  # type: ignore[no-any-return]

    return RealStep(jax.vmap(residuals)(at), table.actions[at], table.remaining[at] == 1)


def replayed_step(
    world: Simulator, dream: Dream, action: Float[Array, "batch action"], real: RealStep
) -> tuple[Dream, Prediction]:
    """A dream ends where its real episode does."""
    model: Any = world.model
    dream, prediction = world.after(
        dream, action, *model.step_with(dream.model, action, real.residual)
    )
    return dream, prediction._replace(terminated=prediction.terminated | real.is_last)


@jax.custom_vjp
def _clipped_gradient(action: Array, limit: Array) -> Array:
    return action


_clipped_gradient.defvjp(
    lambda action, limit: (action, limit),
    lambda limit, slope: (slope.clip(-limit, limit), 0 * limit),
)
