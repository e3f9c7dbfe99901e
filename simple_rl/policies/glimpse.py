"""A foveated glimpse (Mnih et al., 2014): frames resampled around an object, finely near it and
coarsely far away.

The object is tracked to a fraction of a pixel. So two things that stand alike to each other look
the same anywhere in the frame, and a slow motion shows, which a grid of patches cannot promise.
"""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from simple_rl.nets import layers
from simple_rl.nets.frames import as_motion
from simple_rl.nets.layers import MLP
from simple_rl.spaces.images import FrameShape

MEAN_SHIFTS = 4
BANDWIDTH = 3.0  # Of the mean shift, as a multiple of the first offset.
GAIN = 3.0  # Most of a glimpse is background, which reads as 0.
CONTEXT_WEIGHT = 0.5

Offsets = tuple[float, ...]  # In pixels, of the samples on each side of the centre.
Foreground = Float[Array, "batch frames height width channels"]
Points = Float[Array, "batch 2"]  # A row and a column.


class Glimpse(eqx.Module):
    bottleneck: MLP  # Of the convolutions' features, which would drown the exact few.
    offsets: Offsets = eqx.field(static=True)

    @classmethod
    def create(
        cls, generator: np.random.Generator, offsets: Offsets, context: int, bottleneck: int
    ) -> Self:
        return cls(MLP.create(generator, [context, bottleneck], layers.normalized_relu), offsets)

    def width(self, shape: FrameShape, frames: int) -> int:
        context = len(self.bottleneck.layers[-1].bias)
        samples = math.prod(len(_samples(self.offsets, pixels)) for pixels in shape[:2])
        return context + frames * (2 + samples * shape.channels)

    def __call__(
        self, foreground: Foreground, start: Points, context: Float[Array, "batch context"]
    ) -> Float[Array, "batch width"]:
        """The place and the motion of the object at `start`, and the frames as seen from it."""
        size = foreground.shape[2:4]
        path = tracked(foreground, start, BANDWIDTH * self.offsets[0])
        centre, moves = path[:, -1], jnp.diff(path, axis=1)
        view = around(foreground, centre, self.offsets)
        parts = (
            CONTEXT_WEIGHT * self.bottleneck(context),
            4 * centre / np.array(size, np.float32) - 2,
            3 * jax.nn.soft_sign(moves / 1.5),  # Both a tenth of a pixel and ten must show.
            GAIN * as_motion(view, path.shape[1]),
        )
        return jnp.concatenate([jax.lax.collapse(part, 1) for part in parts], axis=-1)


def tracked(
    foreground: Foreground, start: Points, bandwidth: float
) -> Float[Array, "batch frames 2"]:
    """The centre of the object near `start` in each frame, by mean shift (Fukunaga, 1975)."""
    # A CPU is slow to reduce a short last axis.
    mass = 1e-3 + sum(jnp.abs(x) for x in jnp.unstack(foreground, axis=-1))
    rows, columns = (np.arange(size, dtype=np.float32) for size in foreground.shape[2:4])
    row, column = jnp.unstack(jnp.repeat(start[:, None], foreground.shape[1], axis=1), axis=-1)
    for _ in range(MEAN_SHIFTS):
        down, across = (
            jax.nn.softmax(-0.5 * ((pixels - at[..., None]) / bandwidth) ** 2)
            for pixels, at in ((rows, row), (columns, column))
        )
        by_row = down * jnp.einsum("bfyx,bfx->bfy", mass, across)
        by_column = across * jnp.einsum("bfyx,bfy->bfx", mass, down)
        row, column = by_row @ rows / by_row.sum(-1), by_column @ columns / by_column.sum(-1)
    return jnp.stack([row, column], axis=-1)


def around(
    frames: Foreground, centre: Points, offsets: Offsets
) -> Float[Array, "batch rows columns frames*channels"]:
    count, _, height, width, _ = frames.shape
    down, across = _filters(centre[:, 0], offsets, height), _filters(centre[:, 1], offsets, width)
    # The summed axis comes first and then last, where a CPU's products want it.
    x = down @ jnp.moveaxis(frames, (2, 3), (1, 4)).reshape(count, height, -1)
    x = jnp.einsum("bnw,bxw->bnx", x.reshape(count, -1, width), across)
    return x.reshape(count, down.shape[1], -1, across.shape[1]).swapaxes(2, 3)


def _samples(offsets: Offsets, pixels: int) -> NDArray[np.float32]:
    """Along an axis of so many pixels."""
    ahead = np.array([offsets[0], *(x for x in offsets[1:] if x < pixels)])
    return np.concatenate([-ahead[::-1], [0], ahead], dtype=np.float32)


def _filters(
    centres: Float[Array, " batch"], offsets: Offsets, pixels: int
) -> Float[Array, "batch samples pixels"]:
    """Triangles that reach from one sample to the next. The outer two take all that lies beyond.
    A wide one sums many pixels, so it is scaled by the root of its width.
    """
    samples = _samples(offsets, pixels)
    gaps = np.diff(samples)
    rise, fall = np.pad(1 / gaps, (1, 0))[:, None], np.pad(1 / gaps, (0, 1))[:, None]
    distance = np.arange(pixels, dtype=np.float32) - samples[:, None] - centres[:, None, None]
    triangles = jax.nn.relu(1 + jnp.minimum(rise * distance, -fall * distance))
    return triangles / jnp.sqrt(np.gradient(samples))[:, None]
