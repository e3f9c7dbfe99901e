"""Reward and termination, as every model predicts them from a few outputs of its network."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from simple_rl.data.statistics import Summary
from simple_rl.nets.layers import MLP, Linear, Normalizer, parameter
from simple_rl.trainer.tasks import Frozen

Values = Float[Array, "*batch"]


class Outcome(NamedTuple):
    """A regression of the normalised reward, and a Bernoulli termination."""

    reward: Values
    logit: Values
    normalizer: Normalizer

    @classmethod
    def of(cls, outputs: Float[Array, "*batch 2"], rewards: Normalizer, bias: float = -3) -> Self:
        """The `bias` says that most steps end nothing."""
        return cls(outputs[..., 0], outputs[..., 1] + bias, rewards)

    def losses(self, reward: Values, terminated: Bool[Array, "*batch"]) -> dict[str, Values]:
        return {
            "reward_loss": (self.normalizer(reward[..., None])[..., 0] - self.reward) ** 2,
            "termination_loss": optax.sigmoid_binary_cross_entropy(self.logit, terminated),
        }

    @property
    def mean_reward(self) -> Values:
        return self.normalizer.restore(self.reward[..., None])[..., 0]

    def sample(self, key: PRNGKeyArray) -> tuple[Values, Bool[Array, "*batch"]]:
        return self.mean_reward, jax.random.bernoulli(key, jax.nn.sigmoid(self.logit))


class Extremes(Frozen):
    rewards: Float[Array, " 2"]  # The lowest and the highest, or 0 if that is beyond them.


class TwoHotHead(eqx.Module):
    """For rare rewards, which a classifier learns faster than a regression does.

    A reward is two-hot encoded over three bins: the lowest, zero and the highest. Dreams get
    the mean.
    """

    body: MLP
    head: Linear
    extremes: Extremes

    @classmethod
    def create(cls, generator: np.random.Generator, inputs: int, width: int) -> Self:
        body = MLP.create(generator, [inputs, width], jax.nn.relu)
        return cls(body, Linear.create(generator, width, 4, 0.1), Extremes(parameter([-1, 1])))

    def losses(
        self, features: Float[Array, "batch inputs"], reward: Values, terminated: Array
    ) -> dict[str, Values]:
        bins, outcome = self._outputs(features)
        extremes = jnp.where(self.extremes.rewards == 0, jnp.inf, self.extremes.rewards)
        shares = jnp.clip(reward[:, None] / extremes, 0, 1)
        target = jnp.concatenate([shares, 1 - shares.sum(-1, keepdims=True)], axis=-1)
        reward_loss = optax.softmax_cross_entropy(bins, target)
        return outcome.losses(reward, terminated) | {"reward_loss": reward_loss}

    def sample(
        self, features: Float[Array, "batch inputs"], key: PRNGKeyArray
    ) -> tuple[Values, Bool[Array, " batch"]]:
        return self._outputs(features)[1].sample(key)

    def adapted(self, rewards: Summary) -> Self:
        extremes = parameter([min(rewards.low[0], 0), max(rewards.high[0], 0)])
        return dataclasses.replace(self, extremes=Extremes(extremes))

    def _outputs(self, features: Float[Array, "batch inputs"]) -> tuple[Array, Outcome]:
        # Most steps pay nothing and end nothing.
        outputs = self.head(self.body(features)).astype(jnp.float32) - jnp.array([3, 3, 0, 4])
        mean = jax.nn.softmax(outputs[:, :3])[:, :2] @ self.extremes.rewards
        return outputs[:, :3], Outcome(mean, outputs[:, 3], Normalizer.identity(1))
