"""What the models of frames share: reward and termination, and training on their own frames."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt8

from simple_rl.data.batches import Batch, History, Observations
from simple_rl.data.replay import Summary
from simple_rl.nets.frames import Background
from simple_rl.nets.layers import MLP, Linear, parameter
from simple_rl.spaces.layouts import frame_of
from simple_rl.trainer.tasks import Frozen, Terms, Weighted

PART = 8  # The side of the squares that wear alike.

Frames = UInt8[Array, "batch height width channels"]
Losses = dict[str, Float[Array, " batch"]]


class Truth(NamedTuple):
    """What one real step did."""

    action: Float[Array, "batch action"]
    observation: Observations
    reward: Float[Array, " batch"]
    terminated: Bool[Array, " batch"]

    @property
    def frame(self) -> Frames:
        frame: Frames = frame_of(self.observation)
        return frame


def uniform(keys: PRNGKeyArray, use: int, *shape: int) -> Float[Array, "batch *shape"]:
    """From each example's own key. Every `use` gets other numbers."""
    return jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, use), shape))(keys)


def worn(
    frames: UInt8[Array, "batch frames *frame"], background: Background, wear: float, keys: PRNGKeyArray
) -> UInt8[Array, "batch frames *frame"]:
    """Blurs and fades parts of the frames, as a dream does to what it is unsure of. A model that
    learns from these restores a faint thing, where otherwise it would let it go.
    """
    x = background(frames)
    count, height, width = x.shape[1:4]
    blurred = jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 1, 3, 3, 1), (1,) * 5, "SAME") / 9
    parts = uniform(keys, 4, 1, -(-height // PART), -(-width // PART), 1)
    where = parts.repeat(PART, 2).repeat(PART, 3)[:, :, :height, :width]
    when = uniform(keys, 5, count, 1, 1, 1) ** 0.3
    whether = jnp.clip(2 * uniform(keys, 6, 1, 1, 1, 1) - 0.5, 0, 1)
    x += wear * where * when * whether * (0.7 * blurred - x)
    return background.restore(x)


def unrolled(
    learn: Callable[[History, Truth, PRNGKeyArray], tuple[Losses, Observations]],
    batch: Batch,
    keys: PRNGKeyArray,
) -> Terms:
    """Goes through a batch's steps. `learn` gives one's losses, and what to go on from."""

    def step(history: History, each: Any) -> tuple[History, Losses]:
        number, truth = each
        losses, seen = learn(history, truth, jax.vmap(jax.random.fold_in, (0, None))(keys, number))
        return history.then(truth.action, seen), losses

    steps = Truth(batch.actions, batch.observations, batch.rewards, batch.terminated)
    truths = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)
    count = batch.mask.shape[1]
    losses = jax.lax.scan(step, batch.history, (jnp.arange(count), truths), unroll=count <= 4)[1]
    return {name: Weighted(values.T, batch.mask) for name, values in losses.items()}


class Extremes(Frozen):
    rewards: Float[Array, " 2"]  # The lowest and the highest, or 0 if that is beyond them.


class OutcomeHead(eqx.Module):
    """Reward and termination. Classes learn rare rewards faster than a regression does, so a
    reward is a blend of three: the lowest, none and the highest. Dreams get the mean.
    """

    body: MLP
    head: Linear
    extremes: Extremes

    @classmethod
    def create(cls, generator: np.random.Generator, inputs: int, width: int) -> Self:
        body = MLP.create(generator, [inputs, width], jax.nn.relu)
        return cls(body, Linear.create(generator, width, 4, 0.1), Extremes(parameter([-1, 1])))

    def losses(self, features: Float[Array, "batch inputs"], truth: Truth) -> Losses:
        classes, ending = self._logits(features)
        extremes = jnp.where(self.extremes.rewards == 0, jnp.inf, self.extremes.rewards)
        shares = jnp.clip(truth.reward[:, None] / extremes, 0, 1)
        target = jnp.concatenate([shares, 1 - shares.sum(-1, keepdims=True)], axis=-1)
        return {
            "reward_loss": optax.softmax_cross_entropy(classes, target),
            "termination_loss": optax.sigmoid_binary_cross_entropy(ending, truth.terminated),
        }

    def sample(
        self, features: Float[Array, "batch inputs"], key: PRNGKeyArray
    ) -> tuple[Float[Array, " batch"], Bool[Array, " batch"]]:
        classes, ending = self._logits(features)
        reward = jax.nn.softmax(classes)[:, :2] @ self.extremes.rewards
        return reward, jax.random.bernoulli(key, jax.nn.sigmoid(ending))

    def adapted(self, rewards: Summary) -> Self:
        extremes = parameter([min(rewards.low[0], 0), max(rewards.high[0], 0)])
        return dataclasses.replace(self, extremes=Extremes(extremes))

    def _logits(self, features: Float[Array, "batch inputs"]) -> tuple[Array, Array]:
        # Most steps pay nothing and end nothing.
        outputs = self.head(self.body(features)).astype(jnp.float32) - jnp.array([3, 3, 0, 4])
        return outputs[:, :3], outputs[:, 3]
