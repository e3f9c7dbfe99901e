"""Counterfactual dreams (Buesing et al., 2019): real episodes again, under other actions.

Each step gets the model's residual on the real step beside it, as in on-policy corrections
(Fröhlich et al., 2022). So a dream has the real disturbances, noise and setpoints, and under the
real actions it is the real episode. A model that reveals no residuals samples its own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from simple_rl.models.model import HasResiduals, Prediction
from simple_rl.models.simulator import Dream, Simulator


class RealStep(NamedTuple):
    """What a dreamed step takes from the real one beside it."""

    chance: Any  # The residuals, or else a key.
    action: Float[Array, "*time batch action"]
    is_last: Bool[Array, "*time batch"]
    key: PRNGKeyArray


def real_steps(
    world: Simulator, rows: Int[Array, " batch"], horizon: int, key: PRNGKeyArray
) -> RealStep:
    """From these rows on. The last step of an episode stands for all that would follow it."""
    table = world.buffer.table
    chance = keys = jax.random.split(key, horizon)
    real = table.batch(rows, world.frames, horizon, world.masked)
    if isinstance(world.model, HasResiduals):
        chance = world.model.residuals(*real[:3]).swapaxes(0, 1)
    is_last = jnp.arange(1, horizon + 1)[:, None] >= table.remaining[rows]
    return RealStep(chance, real.actions.swapaxes(0, 1), is_last, keys)


def replayed_step(
    world: Simulator,
    dream: Dream,
    action: Float[Array, "batch action"],
    real: RealStep,
    gain: Float[Array, "batch action"] | float = 1.0,
    load: Float[Array, "batch action"] | float = 0.0,
) -> tuple[Dream, Prediction]:
    """The model gets `real + gain * (action - real) + load`. A dream ends with its real episode."""
    felt = real.action + gain * (action - real.action) + load
    step = world.model.step_with if isinstance(world.model, HasResiduals) else world.model.step
    dream, prediction = world.after(dream, action, *step(dream.model, felt, real.chance), real.key)
    return dream, prediction._replace(terminated=prediction.terminated | real.is_last)
