"""A convolutional policy over a stack of frames."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Interval
from jaxtyping import Array, Float, UInt8

from simple_rl.config.types import Depth, Positive, Width
from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics
from simple_rl.nets import frames, layers
from simple_rl.nets.convolutions import Convolution, Grid, to_patches
from simple_rl.nets.frames import Background
from simple_rl.nets.layers import MLP
from simple_rl.policies.actor_critic import ActorCriticSettings, Torso
from simple_rl.policies.attention import SIDE, Attention, marginals, peak, pooled
from simple_rl.policies.glimpse import Glimpse, Offsets
from simple_rl.policies.mlp import MLPTorso
from simple_rl.policies.values import BucketHead, ValueHead
from simple_rl.spaces.layouts import Layouts, frame_of, vector_of

# The channels, size and stride of each layer, over the grid of patches.
Convolutions = tuple[tuple[Width, Depth, Depth], ...]


@dataclass(frozen=True)
class ConvolutionalPolicy(ActorCriticSettings):
    reads_images = reads_mixed = True
    frames: Depth = 2
    patch: Depth | None = None
    convolutions: Convolutions = ((16, 3, 1),)
    width: Width = 128
    torsos: Literal[1, 2] = 1
    # For a distribution of values, and the share of its low end that advantages ignore.
    buckets: Annotated[int, Interval(ge=2, le=16_384)] | None = None
    bucket_width: Positive = 0.04
    threshold: Annotated[float, Interval(ge=0, le=0.99)] = 0.0
    half_precision: bool = False

    def __post_init__(self) -> None:
        if self.threshold and not self.buckets:
            raise ValueError("a threshold needs buckets")

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        convolutions: Any = tuple(map(tuple, record["convolutions"]))
        return cls(**record | {"convolutions": convolutions})

    def value_head(self) -> ValueHead | BucketHead:
        if self.buckets is None:
            return super().value_head()
        return BucketHead.create(self.width, self.buckets, self.bucket_width, self.threshold)

    def torso(self, layouts: Layouts, generator: np.random.Generator) -> Torso:
        sizes = self.frames, self.patch, self.convolutions, self.width, self.half_precision
        torso = ConvolutionalTorso.create(generator, layouts, *sizes)
        if not layouts.observation.mixed:
            return torso
        sensors = MLPTorso.create(generator, layouts.flat, self.frames, [self.width])
        joint = MLP.create(generator, [2 * self.width, self.width], layers.normalized_relu)
        return MixedTorso(torso, sensors, joint)


class ConvolutionalTorso(Torso):
    background: Background
    convolutions: tuple[Convolution, ...]
    dense: MLP
    side: int = eqx.field(static=True)
    half_precision: bool = eqx.field(static=True)
    attention: Attention | None = None
    glimpse: Glimpse | None = None  # Of what the attention finds.

    @classmethod
    def create(
        cls,
        generator: np.random.Generator,
        layouts: Layouts,
        count: int,
        patch: int | None,
        convolutions: Convolutions,
        width: int,
        half_precision: bool = False,
        attentive: bool = False,
        offsets: Offsets = (),
        bottleneck: int = 1,
    ) -> Self:
        shape = layouts.observation.frame
        assert shape is not None
        side = frames.patch_side(shape, patch)
        (rows, columns), channels = frames.cells(shape, side), count * side**2 * shape.channels
        stack = []
        for outputs, size, stride in convolutions:
            stack.append(Convolution.create(generator, channels, outputs, size, stride, gain=1.4))
            rows, columns, channels = -(-rows // stride), -(-columns // stride), outputs
        attention, glimpse, inputs = None, None, rows * columns * channels
        if attentive:
            pixels = _cell_side(side, stack) ** 2 * shape.channels
            attention = Attention.create(
                generator, (rows, columns), pixels, channels, layouts.action
            )
            inputs = SIDE**2 * channels + rows + columns
        if attentive and offsets:
            glimpse = Glimpse.create(generator, offsets, inputs, bottleneck)
            inputs = glimpse.width(shape, count)
        dense = MLP.create(generator, [inputs, width], layers.normalized_relu)
        background = Background.blank(shape)
        return cls(background, tuple(stack), dense, side, half_precision, attention, glimpse)

    def __call__(self, history: History) -> Float[Array, "batch width"]:
        return self.with_loss(history)[0]

    def with_loss(
        self, history: History
    ) -> tuple[Float[Array, "batch width"], Float[Array, " batch"]]:
        """Its features, and the loss that trains its attention."""
        stack = frame_of(history.observations)
        grid, nll = self._grid(stack), jnp.zeros(len(stack))
        seen = jax.lax.collapse(grid, 1)
        if self.attention:
            cell, foreground = _cell_side(self.side, self.convolutions), self.background(stack)
            before, latest = (to_patches(foreground[:, n], cell) for n in (-2, -1))
            weights = self.attention.weights(latest)
            nll = self.attention.nll(grid, weights, latest - before, history.actions[:, -1])
            weights = jax.lax.stop_gradient(weights)
            rows, columns = marginals(weights)
            view = jax.lax.collapse(pooled(grid, rows, columns), 1)
            seen = jnp.concatenate([view, rows, columns], axis=-1)
            if self.glimpse:
                seen = self.glimpse(foreground, peak(weights, cell), seen)
        return self.dense(seen).astype(jnp.float32), nll

    def _grid(self, stack: UInt8[Array, "batch frames *frame"]) -> Grid:
        x = self.background.stacked(stack, self.side)
        x = frames.as_motion(x, stack.shape[1]) if self.attention else x
        x = x.astype(jnp.bfloat16) if self.half_precision else x
        for convolution in self.convolutions:
            x = jax.nn.relu(convolution(x))
        return x

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        return (
            self
            if trained
            else dataclasses.replace(self, background=Background.of(statistics.frames))
        )


def _cell_side(patch: int, convolutions: Sequence[Convolution]) -> int:
    """In pixels, of a cell of the last layer."""
    return patch * math.prod(each.stride for each in convolutions)


class MixedTorso(Torso):
    """Each kind of part is first brought to the same width, or the pixels would drown the rest."""

    cameras: ConvolutionalTorso
    sensors: MLPTorso
    joint: MLP

    def __call__(self, history: History) -> Float[Array, "batch width"]:
        both = self.cameras(history), self.sensors(history.part(vector_of))
        return self.joint(jnp.concatenate(both, axis=-1))

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        cameras = self.cameras.adapted(statistics, trained)
        return type(self)(cameras, self.sensors.adapted(statistics, trained), self.joint)
