"""Rewards as classes (Kaiser et al., 2019), for any world model.

A regression pays a little for every near miss, and a policy learns to collect that. Here a network
reads a step's two observations and its action, and dreams draw the reward from its classes.
"""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from annotated_types import Interval
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpy.typing import NDArray

from simple_rl.config.types import Width
from simple_rl.data.batches import Batch, History, Observations
from simple_rl.data.statistics import Statistics
from simple_rl.nets import layers
from simple_rl.nets.layers import MLP, Linear, parameter
from simple_rl.policies.actor_critic import Torso
from simple_rl.policies.convolutional import ConvolutionalPolicy
from simple_rl.policies.mlp import MLPTorso
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.tasks import Frozen, Terms

Rewards = Float[Array, " batch"]


@dataclass(frozen=True)
class RewardClasses:
    range: tuple[int, int] | None = None  # Its whole numbers. None: the rewards that were seen.
    most: Annotated[int, Interval(ge=2, le=4096)] = 64
    width: Width = 128

    def __post_init__(self) -> None:
        if self.range and not 0 < self.range[1] - self.range[0] < self.most:
            raise ValueError(f"range must rise, and hold at most {self.most} whole numbers")

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "RewardClassifier":
        width = self.width
        values = np.arange(self.range[0], self.range[1] + 1) if self.range else np.zeros(self.most)
        return RewardClassifier(
            ConvolutionalPolicy(frames=2, width=width).torso(layouts, generator)
            if layouts.observation.frame
            else MLPTorso.create(generator, layouts, 2, [width]),
            MLP.create(generator, [width + layouts.action.features, width], jax.nn.silu),
            Linear.create(generator, width, len(values), gain=0.1),
            Support(parameter(values), parameter(np.zeros(len(values)))),
            layouts.action,
            stated=bool(self.range),
        )


class Support(Frozen):
    values: Float[Array, " classes"]
    seen: Float[Array, " classes"]  # 1 for the classes that real rewards have fallen in, or else 0.

    def two_hot(self, rewards: Rewards) -> Float[Array, "batch classes"]:
        """A reward between two classes is shared between them, which keeps its mean."""
        gaps = jnp.where(self.seen > 0, self.values - rewards[:, None], jnp.nan)
        below, above = (jnp.where(x >= 0, x, jnp.inf) for x in (-gaps, gaps))
        down, up = below.min(-1, keepdims=True), above.min(-1, keepdims=True)
        share = jnp.where(jnp.isinf(down), 1, down / jnp.maximum(down + up, 1e-30))
        lower, upper = (jax.nn.one_hot(x.argmin(-1), len(self.values)) for x in (below, above))
        return (1 - share) * lower + share * upper

    def within(self, rewards: NDArray[Any]) -> Self:
        """For classes that are stated: those next to a reward count as seen."""
        rewards = rewards.clip(self.values[0], self.values[-1])
        near = np.isin(self.values, [np.floor(rewards), np.ceil(rewards)])
        return type(self)(self.values, parameter(near))

    def extended(self, rewards: NDArray[Any]) -> Self:
        """New rewards take the free classes. Once they are too many, the classes are quantiles."""
        known, room = np.asarray(self.values)[np.asarray(self.seen) > 0], len(self.values)
        values = np.concatenate([known, np.setdiff1d(rewards, known)])
        if len(values) > room:
            values = np.unique(values)[np.linspace(0, len(values) - 1, room).astype(int)]
        padded = np.pad(values, (0, room - len(values)))
        return type(self)(parameter(padded), parameter(np.arange(room) < len(values)))


class RewardClassifier(eqx.Module):
    torso: Torso
    body: MLP
    head: Linear
    support: Support
    action_layout: Layout = eqx.field(static=True)
    stated: bool = eqx.field(static=True)

    def __call__(
        self, before: Observations, action: Array, after: Observations, key: PRNGKeyArray
    ) -> Rewards:
        """A draw, with the gradient of the mean."""
        logits, values = self._logits(before, action, after), jnp.asarray(self.support.values)
        mean = jax.nn.softmax(logits) @ values
        return values[jax.random.categorical(key, logits)] + (mean - jax.lax.stop_gradient(mean))

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        after = jax.tree.map(lambda x: x[:, 0], batch.observations)
        logits = self._logits(batch.history.observation, batch.actions[:, 0], after)
        target = self.support.two_hot(batch.rewards[:, 0])
        right: Bool[Array, " batch"] = logits.argmax(-1) == target.argmax(-1)
        loss = optax.softmax_cross_entropy(logits, target)
        return {"loss": loss, "accuracy": right.astype(loss.dtype)}

    def adapted(self, statistics: Statistics, rewards: NDArray[Any]) -> Self:
        trained = bool(np.any(self.support.seen))
        support = (self.support.within if self.stated else self.support.extended)(rewards)
        torso = self.torso.adapted(statistics, trained)
        return dataclasses.replace(self, torso=torso, support=support)

    def _logits(
        self, before: Observations, action: Array, after: Observations
    ) -> Float[Array, "batch classes"]:
        both = jax.tree.map(lambda *x: jnp.stack(x, axis=1), before, after)
        seen = self.torso(History(both, action[:, None]))
        inputs = jnp.concatenate([seen, layers.features(self.action_layout, action)], axis=-1)
        return jnp.where(self.support.seen > 0, self.head(self.body(inputs)), -1e9)
