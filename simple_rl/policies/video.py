"""A policy on the video model's encoder, so that the two can share it."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Interval
from jaxtyping import Array, Float

from simple_rl.config.types import Depth, Width
from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics
from simple_rl.nets import layers
from simple_rl.nets.layers import MLP
from simple_rl.nets.video_encoder import VideoEncoder, bottleneck_size
from simple_rl.policies.actor_critic import ActorCriticSettings, Torso
from simple_rl.spaces.layouts import Layouts


@dataclass(frozen=True)
class VideoPolicy(ActorCriticSettings):
    reads_images = True
    # To share the encoder, these three must be `Video.history`, `Video.width` and `Video.levels`.
    frames: Depth = 4
    channels: Width = 96
    levels: Annotated[int, Interval(ge=1, le=9)] = 6
    width: Width = 128
    torsos: Literal[1, 2] = 1
    half_precision: bool = False

    def torso(self, layouts: Layouts, generator: np.random.Generator) -> Torso:
        shape, sizes = layouts.observation.frame, (self.channels, self.levels)
        assert shape is not None
        return VideoTorso(
            VideoEncoder.create(generator, shape, self.frames, *sizes),
            MLP.create(
                generator, [bottleneck_size(shape, *sizes), self.width], layers.normalized_relu
            ),
            self.half_precision,
        )


class VideoTorso(Torso):
    trunk: VideoEncoder
    dense: MLP
    half_precision: bool = eqx.field(static=True)

    def __call__(self, history: History) -> Float[Array, "batch width"]:
        _, bottleneck = self.trunk(history.observations, self.half_precision)
        return self.dense(jax.lax.collapse(bottleneck, 1)).astype(jnp.float32)

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        trunk = self.trunk if trained else self.trunk.adapted(statistics)
        return type(self)(trunk, self.dense, self.half_precision)
