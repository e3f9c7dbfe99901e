"""What the models of frames share: training over several steps, on their own predictions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt8

from simple_rl.data.batches import Batch, History, Observations
from simple_rl.nets.frames import Background
from simple_rl.spaces.layouts import frame_of
from simple_rl.trainer.tasks import Terms, Weighted

PART = 8  # The side of the squares that wear alike.

Frames = UInt8[Array, "batch height width channels"]
Losses = dict[str, Float[Array, " batch"]]


class RealStep(NamedTuple):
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


def degraded(
    frames: UInt8[Array, "batch frames *frame"],
    background: Background,
    wear: float,
    keys: PRNGKeyArray,
) -> UInt8[Array, "batch frames *frame"]:
    """A denoising augmentation: blurs and fades parts of the frames, as prediction errors do.

    A model that learns from these restores a faint object, which it would otherwise let vanish.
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
    learn: Callable[[History, RealStep, PRNGKeyArray], tuple[Losses, Observations]],
    batch: Batch,
    keys: PRNGKeyArray,
) -> Terms:
    """Goes through a batch's steps. `learn` gives one's losses, and what to go on from."""

    def step(history: History, each: Any) -> tuple[History, Losses]:
        number, real = each
        losses, seen = learn(history, real, jax.vmap(jax.random.fold_in, (0, None))(keys, number))
        return history.then(real.action, seen), losses

    steps = RealStep(batch.actions, batch.observations, batch.rewards, batch.terminated)
    truths = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)
    count = batch.mask.shape[1]
    losses = jax.lax.scan(step, batch.history, (jnp.arange(count), truths), unroll=count <= 4)[1]
    return {name: Weighted(values.T, batch.mask) for name, values in losses.items()}
