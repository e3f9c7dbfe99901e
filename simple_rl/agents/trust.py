"""Trust: the weight of a dreamed step, from 0 to 1, as measured on real steps that are new.

The model forecasts each step's TD target, `r + discount V(s')`, and so do two baselines: "nothing
changes", and the model itself with shuffled actions. Its skill over a baseline is

    mean((real - baseline)^2 - (real - model)^2) / mean((model - baseline)^2)

which is the gain that it has, as a share of the gain that it would have if it were right. So its
errors count only as far as they change a value, and the env's own randomness does not count.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

DECAY = 0.7  # The weight that earlier measurements keep at each new one.
TINY = 1e-12

Values = Float[Array, " batch"]


class Trust(NamedTuple):
    """Decaying sums over the measurements."""

    weight: Float[Array, ""]
    skills: Float[Array, " 2"]  # Over "nothing changes", and over shuffled actions.
    disagreement: Float[Array, ""]
    differentiable: Bool[Array, ""]  # Whether the model's derivative has all of an action's effect.

    @classmethod
    def none(cls) -> Self:
        return cls(jnp.zeros(()), jnp.zeros(2), jnp.zeros(()), jnp.zeros((), bool))

    def measured(
        self,
        real: Values,
        model: Values,
        baselines: Float[Array, "2 batch"],
        disagreement: Values,
        differentiable: Bool[Array, ""],
    ) -> Self:
        """An error that all steps share changes no action, so it is left out."""
        gains = (real - baselines).var(-1) - (real - model).var()
        skills = jnp.clip(gains / ((model - baselines).var(-1) + TINY), -1, 1)
        return type(self)(
            DECAY * self.weight + 1,
            DECAY * self.skills + skills,
            DECAY * self.disagreement + disagreement.mean(),
            differentiable,
        )

    def novelty(self, disagreement: Values) -> Values:
        """The members' disagreement on a step, as a multiple of that on the measured ones."""
        return (disagreement + TINY) / (self.disagreement / jnp.maximum(self.weight, 1) + TINY)

    @property
    def value(self) -> Float[Array, ""]:
        """The lesser of the model's two least-squares weights against the baselines, `(1 + skill)
        / 2`. Against its shuffled self, a model of pure noise has a half, so that is taken off.
        """
        still, shuffled = self.skills / jnp.maximum(self.weight, 1)
        return jnp.clip(jnp.minimum((1 + still) / 2, shuffled), 0, 1)


def trusted_returns(
    rewards: Float[Array, "steps batch"],
    discounts: Float[Array, "steps batch"],
    trust: Float[Array, ""],
    taken: Float[Array, "steps+1 batch"],
    values: Float[Array, "steps+1 batch"],
) -> tuple[Float[Array, "steps batch"], Values]:
    """A lambda-return whose lambda is the trust: targets for the actions that were taken,
    and the first state's value. `taken` and `values` are the critics' own estimates of those.
    """
    value, targets = values[-1], []
    for step in reversed(range(len(rewards))):
        targets.append(rewards[step] + discounts[step] * value)
        value = values[step] + trust * (targets[-1] - taken[step])
    return jnp.stack(targets[::-1]), value
