"""Trust: the weight of a dreamed step, from 0 to 1, as measured on held-out real steps.

A step's TD target, `r + discount V(s')`, has two estimates: the critics' `Q(s, a)`, and that from
one step of the model. They get inverse-variance weights, as in STEVE (Buckman et al., 2018), but by
their measured errors:

    trust = skill * e_critic^2 / (e_critic^2 + (e_model / 2)^2 (1 + novelty^2) / 2)

So a model's errors count only as far as they change a value.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

DECAY = 0.7  # The weight that earlier measurements keep at each new one.
# A model's error counts for this much. The critics' error is in values, and understates theirs in
# the slopes that the actor follows, which a model gets right much sooner.
MODEL_ERROR_WEIGHT = 0.5
TINY = 1e-12

Values = Float[Array, " batch"]


class Trust(NamedTuple):
    """Decaying sums over the steps that were measured."""

    steps: Float[Array, ""]
    model_error: Float[Array, ""]
    critic_error: Float[Array, ""]
    disagreement: Float[Array, ""]
    spread: Float[Array, ""]  # The error of forecasting one TD target for all steps.

    def measured(
        self,
        real: Values,
        model: Float[Array, "2 batch"],
        critic: Values,
        disagreement: Values,
        counts: Bool[Array, " batch"],
    ) -> Self:
        """An error that all the critics' values share changes no action, so it is left out.

        The model gives two draws, and its error is their CRPS, which does not
        count the env's own randomness against it.
        """
        crps = jnp.abs(model - real).mean(0) - jnp.abs(model[0] - model[1]) / 2
        both = jnp.where(counts, jnp.stack([critic - real, real]), jnp.nan)
        missed, spread = jnp.abs(both - jnp.nan_to_num(jnp.nanmedian(both, 1, keepdims=True)))
        terms = 1.0, crps, missed, disagreement, spread
        sums = (jnp.where(counts, term, 0).sum() for term in terms)
        return type(self)(*(DECAY * old + new for old, new in zip(self, sums, strict=True)))

    def novelty(self, disagreement: Values) -> Values:
        """The members' disagreement on a step, as a multiple of that on the measured ones."""
        return (disagreement + TINY) / (self.disagreement / jnp.maximum(self.steps, TINY) + TINY)

    def of(self, novelty: Values) -> Values:
        """From 0 to 1, and 0 until something is measured. Half the error grows with novelty."""
        variance = (
            (MODEL_ERROR_WEIGHT * self.model_error) ** 2 * (1 + jnp.minimum(novelty, 1e6) ** 2) / 2
        )
        # A bad model spoils the critics, and would then look good beside them. So it must also
        # beat a forecast that it cannot spoil.
        skill = 1 - jnp.minimum(self.model_error / (self.spread + TINY), 1) ** 2
        return skill * self.critic_error**2 / (self.critic_error**2 + variance + TINY)


def trusted_returns(
    rewards: Float[Array, "steps batch"],
    discounts: Float[Array, "steps batch"],
    trusts: Float[Array, "steps batch"],
    taken: Float[Array, "steps+1 batch"],
    values: Float[Array, "steps+1 batch"],
) -> tuple[Float[Array, "steps batch"], Values]:
    """A lambda-return whose lambda is each step's trust: targets for the actions that were taken,
    and the first state's value. `taken` and `values` are the critics' own estimates of those.
    """
    value, targets = values[-1], []
    for step in reversed(range(len(rewards))):
        targets.append(rewards[step] + discounts[step] * value)
        value = values[step] + trusts[step] * (targets[-1] - taken[step])
    return jnp.stack(targets[::-1]), value
