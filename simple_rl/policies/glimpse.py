"""A foveated glimpse (Mnih et al., 2014): frames resampled around a point, finely near it and
coarsely far away.

The point is found to a fraction of a pixel. So two things that stand alike to each other look the
same anywhere in the frame, which a grid of patches cannot promise.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

# Of the samples on each side, in cells.
OFFSETS = np.array([1, 2, 4, 6, 9, 13, 18, 26], np.float32) / 4
MEAN_SHIFTS = 3
GAIN = 3.0  # Most of a glimpse is background, which reads as 0.

Points = Float[Array, " batch"]


def offsets(pixels: int, cell: int) -> NDArray[np.float32]:
    """Along an axis of so many pixels, and never finer than they are."""
    ahead = OFFSETS * max(cell, 4)
    ahead = ahead[ahead < max(pixels, 2)]
    return np.concatenate([-ahead[::-1], [0], ahead], dtype=np.float32)


def centre(
    foreground: Float[Array, "batch height width"],
    weights: Float[Array, "batch rows columns"],
    cell: int,
) -> tuple[Points, Points]:
    """Of the object in the cell with the most weight, by mean shift (Fukunaga, 1975)."""
    best = jnp.divmod(jax.lax.collapse(weights, 1).argmax(1), weights.shape[2])
    row, column = ((x + 0.5) * cell - 0.5 for x in best)
    rows, columns = (np.arange(size, dtype=np.float32) for size in foreground.shape[1:])
    mass = foreground + 1e-3
    for _ in range(MEAN_SHIFTS):
        down, across = (
            jax.nn.softmax(-0.5 * ((pixels - at[:, None]) / (cell - 0.8)) ** 2)
            for pixels, at in ((rows, row), (columns, column))
        )
        by_row = down * jnp.einsum("byx,bx->by", mass, across)
        by_column = across * jnp.einsum("byx,by->bx", mass, down)
        row, column = by_row @ rows / by_row.sum(1), by_column @ columns / by_column.sum(1)
    return row, column


def around(
    frames: Float[Array, "batch frames height width channels"],
    row: Points,
    column: Points,
    cell: int,
) -> Float[Array, "batch rows columns frames*channels"]:
    count, _, height, width, _ = frames.shape
    down, across = _filters(row, height, cell), _filters(column, width, cell)
    # The summed axis comes first and then last, where a CPU's products want it.
    x = down @ jnp.moveaxis(frames, (2, 3), (1, 4)).reshape(count, height, -1)
    x = jnp.einsum("bnw,bxw->bnx", x.reshape(count, -1, width), across)
    return GAIN * x.reshape(count, down.shape[1], -1, across.shape[1]).swapaxes(2, 3)


def _filters(centres: Points, pixels: int, cell: int) -> Float[Array, "batch samples pixels"]:
    """Triangles that reach from one sample to the next. The outer two take all that lies beyond.
    A wide one sums many pixels, so it is scaled by the root of its width.
    """
    samples = offsets(pixels, cell)
    gaps = np.diff(samples)
    rise, fall = np.pad(1 / gaps, (1, 0))[:, None], np.pad(1 / gaps, (0, 1))[:, None]
    distance = np.arange(pixels, dtype=np.float32) - samples[:, None] - centres[:, None, None]
    triangles = jax.nn.relu(1 + jnp.minimum(rise * distance, -fall * distance))
    return triangles / jnp.sqrt(np.gradient(samples))[:, None]
