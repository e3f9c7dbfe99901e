"""How frames enter a network."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from numpy.typing import NDArray

from simple_rl.nets.convolutions import Grid, to_patches
from simple_rl.nets.layers import parameter
from simple_rl.spaces.images import FrameShape
from simple_rl.trainer.tasks import Frozen

CELLS = 12  # Along a frame's longer side, unless a patch size is given.
KNEE = 0.7  # The contrast that is given half of the largest size. A contrast of 1 stays 1.
STATIC_WEIGHT = 0.5


class Background(Frozen):
    """Background subtraction: the median frame is taken away, which leaves what moves."""

    median: Float[Array, "height width channels"]
    contrast: Float[Array, ""]  # Of a typical pixel that differs from it.

    @classmethod
    def blank(cls, shape: FrameShape) -> "Background":
        return cls(parameter(np.zeros(shape[:3])), parameter(shape.levels - 1))

    @classmethod
    def of(cls, frames: NDArray[np.uint8]) -> "Background":
        median = np.sort(frames, axis=0)[len(frames) // 2]
        distance = np.abs(frames.astype(np.float32) - median)
        contrast = (distance**2).sum(dtype=float) / max(distance.sum(dtype=float), 1)
        return cls(parameter(median), parameter(max(contrast, 1)))

    def __call__(
        self, frames: UInt8[Array, "*batch height width channels"]
    ) -> Float[Array, "*batch height width channels"]:
        """Evens out contrasts, so that a faint thing counts and a flash does not swamp all."""
        x = (frames - self.median) * (1 / self.contrast)
        return x * (1 + KNEE) / (KNEE + jnp.abs(x))

    def restore(
        self, x: Float[Array, "*batch height width channels"]
    ) -> UInt8[Array, "*batch height width channels"]:
        x = KNEE * x / jnp.maximum(1 + KNEE - jnp.abs(x), 1e-3)
        return jnp.clip(jnp.round(x * self.contrast + self.median), 0, 255).astype(jnp.uint8)

    def stacked(
        self, frames: UInt8[Array, "batch frames height width channels"], side: int
    ) -> Grid:
        """Each cell holds its patch of every frame, oldest first."""
        return jax.lax.collapse(jnp.moveaxis(to_patches(self(frames), side), 1, 3), 3)


def patch_side(shape: FrameShape, given: int | None) -> int:
    return given or -(-max(shape.height, shape.width) // CELLS)


def cells(shape: FrameShape, side: int) -> tuple[int, int]:
    return -(-shape.height // side), -(-shape.width // side)


def as_motion(stacked: Grid, count: int) -> Grid:
    """The changes between so many frames, and then the latest, fainter. What stands still, such as
    a score or a wall, tells one moment from another, and so lets a network memorise its steps.
    """
    size = stacked.shape[-1] // count
    changes = stacked[..., size:] - stacked[..., :-size]
    return jnp.concatenate([changes, STATIC_WEIGHT * stacked[..., -size:]], axis=-1)
