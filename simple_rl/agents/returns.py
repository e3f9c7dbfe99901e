"""Targets for values. A termination cuts the value; a truncation bootstraps from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Series = Float[Array, "time *batch"]


class Outcomes(NamedTuple):
    rewards: Series
    terminated: Bool[Array, "time *batch"]
    truncated: Bool[Array, "time *batch"]  # The last step counts as truncated in any case.


def advantages(
    outcomes: Outcomes, values: Series, next_values: Series, discount: float, gae_lambda: float
) -> Series:
    """Generalised advantage estimation (Schulman et al., 2016): `sum_k (discount lambda)^k d[t+k]`,
    where `d` is the TD error. `next_values` are those of each step's own successor.
    """
    errors = outcomes.rewards + discount * jnp.where(outcomes.terminated, 0, next_values) - values
    carried = discount * gae_lambda * ~(outcomes.terminated | outcomes.truncated)

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(errors[0]), (errors, carried), reverse=True)[1]


def standardize(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Free of the rewards' units, however small."""
    return (x - x.mean()) / (x.std() + 1e-6 * jnp.abs(x).mean() + 1e-30)


def explained_variance(values: Series, targets: Series) -> Float[Array, ""]:
    varies = targets.var() > 0
    return jnp.where(varies, 1 - (targets - values).var() / jnp.where(varies, targets.var(), 1), 0)
