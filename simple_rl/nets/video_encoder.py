"""The contracting half of SimPLe's U-Net, which its video model and a policy can share."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from simple_rl.data.statistics import Statistics
from simple_rl.nets.convolutions import Convolution, Grid
from simple_rl.nets.frames import Background
from simple_rl.nets.layers import Linear, parameter, rms_norm
from simple_rl.spaces.images import FrameShape
from simple_rl.trainer.remat import recomputed


def widths(first: int, levels: int) -> list[int]:
    """Of the embedding, and after each level."""
    return [first * 2 ** min(level, 3) for level in range(levels + 1)]


def bottleneck_size(shape: FrameShape, width: int, levels: int) -> int:
    return -(-shape.height >> levels) * -(-shape.width >> levels) * widths(width, levels)[-1]


class VideoEncoder(eqx.Module):
    embedding: Linear
    rows: Float[Array, "height 1 width"]
    columns: Float[Array, "columns width"]
    convolutions: tuple[Convolution, ...]  # Each halves the frame.
    background: Background

    @classmethod
    def create(
        cls, generator: np.random.Generator, shape: FrameShape, frames: int, width: int, levels: int
    ) -> Self:
        pairs = itertools.pairwise(widths(width, levels))
        return cls(
            Linear.create(generator, frames * shape.channels, width),
            parameter(generator.normal(0, 0.3, (shape.height, 1, width))),
            parameter(generator.normal(0, 0.3, (shape.width, width))),
            tuple(Convolution.create(generator, *pair, 4, 2) for pair in pairs),
            Background.blank(shape),
        )

    def __call__(
        self,
        frames: UInt8[Array, "batch frames height width channels"],
        half_precision: bool,
        dropout: Callable[[int, Grid], Grid] = lambda level, x: x,
    ) -> tuple[list[Grid], Grid]:
        """The input of each level, and the bottleneck."""
        kind = jnp.bfloat16 if half_precision else jnp.float32
        x = self.embedding(self.background.stacked(frames, 1).astype(kind))
        x, skips = x + (self.rows + self.columns).astype(kind), []
        for level, convolution in enumerate(self.convolutions):
            skips.append(x)
            x = recomputed(_contracted, convolution, dropout(level, x))
        return skips, x

    def adapted(self, statistics: Statistics) -> Self:
        return dataclasses.replace(self, background=Background.of(statistics.frames))


def _contracted(layer: Convolution, x: Grid) -> Grid:
    return rms_norm(jax.nn.relu(layer(x)))
