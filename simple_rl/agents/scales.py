"""SAC's reward scale, discount and pessimism, which it reads off the data."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from simple_rl.data.batches import Buffer

TYPICAL_REWARD = 0.1  # Once scaled.
HORIZONS_IN_AN_EPISODE = 5
LOWEST_DISCOUNT = 0.95
# A short horizon is learned sooner. But where an episode can end, the whole rest of it is at stake.
# So there the horizon starts short, and grows between these counts of real steps.
HIGHEST_DISCOUNT, HIGHEST_WITH_ENDINGS = 0.98, 0.995
GROWING_STEPS = 2000, 12_000
# Where an episode can end, a value that is too high hides the way to that end. But the usual 1,
# the lesser critic, makes every move look worse than standing still.
PESSIMISM_WITH_ENDINGS = 0.6
# A maximum over discrete actions finds the critics' every error, and each step of the horizon adds
# it again. So those get a shorter horizon, and n-step targets.
HIGHEST_FOR_CLASSES, STEPS_FOR_CLASSES = 0.99, 3


class Scales(NamedTuple):
    reward: Float[Array, ""]  # The factor on rewards.
    discount: Float[Array, ""]
    pessimism: Float[Array, ""]

    @classmethod
    def of(cls, buffer: Buffer, discount: float | None, classes: bool = False) -> Self:
        fitting = 1 - HORIZONS_IN_AN_EPISODE / buffer.episode_length
        horizons = 1 / (1 - jnp.array([HIGHEST_DISCOUNT, HIGHEST_WITH_ENDINGS]))
        grown = 1 - 1 / jnp.interp(buffer.steps.size, jnp.array(GROWING_STEPS), horizons)
        longest = HIGHEST_FOR_CLASSES if classes else grown
        highest = jnp.where(buffer.has_endings, longest, HIGHEST_DISCOUNT)
        fitting = jnp.clip(fitting, LOWEST_DISCOUNT, highest)
        chosen = fitting if discount is None else jnp.float32(discount)
        reward = TYPICAL_REWARD / buffer.reward_scale
        return cls(reward, chosen, jnp.float32(PESSIMISM_WITH_ENDINGS) * buffer.has_endings)
