"""A convolutional policy over a stack of frames."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.config.kinds import Depth, Positive, Range, Width
from simple_rl.data.batches import History
from simple_rl.data.replay import Statistics
from simple_rl.envs.layouts import Layouts
from simple_rl.networks import frames, layers
from simple_rl.networks.convolutions import Convolution
from simple_rl.networks.frames import Backdrop
from simple_rl.networks.layers import MLP
from simple_rl.policies.policy import ActorCriticSettings, Tower
from simple_rl.policies.values import BucketHead, ValueHead


@dataclass(frozen=True)
class ConvolutionalPolicy(ActorCriticSettings):
    reads_images = True
    frames: Depth = 2
    patch: Depth | None = None
    # The channels, size and stride of each layer, over the grid of patches.
    convolutions: tuple[tuple[Width, Depth, Depth], ...] = ((16, 3, 1),)
    width: Width = 128
    towers: Literal[1, 2] = 1
    buckets: Annotated[int, Range(2, 16_384)] | None = None  # For a distribution of values.
    bucket_width: Positive = 0.04
    threshold: Annotated[float, Range(0, 0.99)] = 0.0  # Advantages ignore this much of its low end.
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

    def tower(self, layouts: Layouts, generator: np.random.Generator) -> Tower:
        shape = layouts.observation.frame
        assert shape is not None
        side = frames.patch_side(shape, self.patch)
        (rows, columns), channels = (
            frames.cells(shape, side),
            self.frames * side**2 * shape.channels,
        )
        stack = []
        for outputs, size, stride in self.convolutions:
            stack.append(Convolution.create(generator, channels, outputs, size, stride, gain=1.4))
            rows, columns, channels = -(-rows // stride), -(-columns // stride), outputs
        dense = MLP.create(
            generator, [rows * columns * channels, self.width], layers.normalized_relu
        )
        return ConvolutionalTower(
            Backdrop.blank(shape), tuple(stack), dense, side, self.half_precision
        )


class ConvolutionalTower(Tower):
    backdrop: Backdrop
    convolutions: tuple[Convolution, ...]
    dense: MLP
    side: int = eqx.field(static=True)
    half_precision: bool = eqx.field(static=True)

    def __call__(self, history: History) -> Float[Array, "batch width"]:
        x = self.backdrop.stacked(history.observations, self.side)
        x = x.astype(jnp.bfloat16) if self.half_precision else x
        for convolution in self.convolutions:
            x = jax.nn.relu(convolution(x))
        return self.dense(jax.lax.collapse(x, 1)).astype(jnp.float32)

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        return (
            self if trained else dataclasses.replace(self, backdrop=Backdrop.of(statistics.frames))
        )
