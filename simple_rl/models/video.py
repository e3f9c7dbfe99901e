"""SimPLe's stochastic discrete video model (Kaiser et al., 2019). The defaults are its sizes.

A U-Net predicts each pixel's shade as a class, with the loss `max(nll - loss_clip, 0)`. Scheduled
sampling moves its inputs from real frames to its own.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Annotated, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Interval
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.config.types import Depth, Size, Weight, Width
from simple_rl.data.batches import Batch, History
from simple_rl.data.statistics import Statistics
from simple_rl.models.discrete_latent import BYTE, Bits, Posterior, Prior, noisy_bits
from simple_rl.models.model import ModelSettings, Prediction, WorldModel
from simple_rl.models.multistep import Frames, Losses, RealStep, uniform, unrolled
from simple_rl.models.outcomes import TwoHotHead
from simple_rl.nets import layers
from simple_rl.nets.convolutions import Convolution, Grid, TransposedConvolution
from simple_rl.nets.layers import Linear, parameter, rms_norm
from simple_rl.nets.video_encoder import VideoEncoder, bottleneck_size, widths
from simple_rl.spaces.layouts import Layouts
from simple_rl.trainer.remat import recomputed
from simple_rl.trainer.tasks import Frozen, Terms

# Where the ramps end: the share of examples that get bits at all, and of bits from the prior.
WITH_BITS, FROM_PRIOR = 0.8, 0.5


@dataclass(frozen=True)
class Video(ModelSettings):
    reads_images = True
    stochastic: bool = True
    width: Width = 96  # It doubles at each of the first three levels.
    levels: Annotated[int, Interval(ge=1, le=9)] = 6  # Each halves the frame.
    bits: Width = 128
    history: Depth = 4
    steps: Depth = 6
    ramp_steps: Size = 40_000  # Until it trains on hard bits and on its own frames alone.
    loss_clip: Weight = 0.03  # A pixel that is this well known gives no gradient.
    dropout: Annotated[float, Interval(ge=0, le=0.9)] = 0.15
    half_precision: bool = False

    def __post_init__(self) -> None:
        if self.bits % BYTE:
            raise ValueError(f"bits must be a multiple of {BYTE}")

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "VideoModel":
        shape, actions, width = layouts.observation.frame, layouts.action.features, self.width
        assert shape is not None
        sizes = widths(width, self.levels)
        pairs, deep, small = list(itertools.pairwise(sizes)), sizes[-1], width * 4 // 3
        latent = self.stochastic and DiscreteLatent(
            Posterior.create(generator, 2 * shape.channels, small, actions, self.bits),
            Prior.create(generator, bottleneck_size(shape, width, self.levels), small, self.bits),
            Linear.create(generator, self.bits, 2 * deep),
        )
        return VideoModel(
            trunk=VideoEncoder.create(generator, shape, self.history, width, self.levels),
            middle=tuple(Convolution.create(generator, deep, deep) for _ in range(2)),
            decoder=tuple(TransposedConvolution.create(generator, *pair[::-1]) for pair in pairs),
            actions=tuple(Linear.create(generator, actions, 2 * x) for x in [*sizes[1:], deep]),
            latent=latent or None,
            pixels=Linear.create(generator, width, shape.channels * shape.levels),
            outcome=TwoHotHead.create(generator, deep + width, small),
            age=Age(parameter(0)),
            layouts=layouts,
            settings=self,
        )


class Age(Frozen):
    steps: Float[Array, ""]


class DiscreteLatent(eqx.Module):
    posterior: Posterior
    prior: Prior
    injection: Linear


class VideoModel(WorldModel):
    trunk: VideoEncoder
    middle: tuple[Convolution, ...]
    decoder: tuple[TransposedConvolution, ...]
    actions: tuple[Linear, ...]  # For each level of the decoder, then for the bottleneck.
    latent: DiscreteLatent | None
    pixels: Linear
    outcome: TwoHotHead
    age: Age
    layouts: Layouts = eqx.field(static=True)
    settings: Video = eqx.field(static=True)

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        return unrolled(self._learn, batch, keys)

    def step(
        self, state: History, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[History, Prediction]:
        bits_key, ending_key = jax.random.split(key)
        choice = self._cast(layers.features(self.layouts.action, action))
        skips, x = self._encode(state, choice)
        if self.latent:
            keys = jax.random.split(bits_key, len(x))
            x = self._conditioned(x, self.latent.prior.sample(jax.lax.collapse(x, 1), keys))
        logits, summary = self._decode(x, skips, choice)
        frame = logits.argmax(-1).astype(jnp.uint8)
        outcome = self.outcome.sample(summary, ending_key)
        return state.then(action, frame), Prediction(frame, *outcome, info={})

    def adapted(self, statistics: Statistics) -> Self:
        outcome = self.outcome.adapted(statistics.rewards)
        return dataclasses.replace(self, trunk=self.trunk.adapted(statistics), outcome=outcome)

    def after(self, steps: Int[Array, ""]) -> Self:
        return dataclasses.replace(self, age=Age(steps.astype(jnp.float32)))

    def _learn(self, history: History, real: RealStep, keys: PRNGKeyArray) -> tuple[Losses, Frames]:
        choice = self._cast(layers.features(self.layouts.action, real.action))
        skips, x = self._encode(history, choice, keys)
        losses = {}
        if self.latent:
            both = jnp.stack([history.observations[:, -1], real.frame], axis=1)
            stacked = self._cast(self.trunk.background.stacked(both, 1))
            values = self.latent.posterior(stacked, choice)
            context = jax.lax.collapse(x, 1)
            losses["prior_loss"] = self.latent.prior.loss(context, values)
            swapped = uniform(keys, 4, self.settings.bits) < FROM_PRIOR * self._ramp()
            bits = noisy_bits(values, self._ramp(), keys)
            bits = jnp.where(swapped, self.latent.prior.sample(context, keys), bits)
            # The rest must make do with the action, and so learn what it does.
            with_bits = uniform(keys, 5, 1, 1, 1) < WITH_BITS * self._ramp(2)
            x = jnp.where(with_bits, self._conditioned(x, bits), x)
        logits, summary = self._decode(x, skips, choice)
        nll = -layers.log_likelihood(logits, real.frame)
        losses["observation_loss"] = clipped(nll, self.settings.loss_clip)
        losses |= self.outcome.losses(summary, *real[2:])
        own = uniform(keys, 6, 1, 1, 1) < self._ramp()
        frame = jnp.where(own, logits.argmax(-1).astype(jnp.uint8), real.frame)
        return {"loss": sum(losses.values(), jnp.zeros(())), **losses}, frame

    def _encode(
        self, history: History, choice: Array, keys: PRNGKeyArray | None = None
    ) -> tuple[list[Grid], Grid]:
        """The input of each level, and the bottleneck. With keys, it drops out."""
        rate = self.settings.dropout

        def dropout(level: int, x: Grid) -> Grid:
            if keys is None or not rate:
                return x
            return jnp.where(uniform(keys, 7 + level, *x.shape[1:]) < rate, 0, x / (1 - rate))

        skips, x = self.trunk(history.observations, self.settings.half_precision, dropout)
        return skips, _film(x, self.actions[-1](choice))

    def _decode(
        self, x: Grid, skips: list[Grid], choice: Array
    ) -> tuple[Float[Array, "batch height width channels levels"], Float[Array, "batch features"]]:
        """The logits of each pixel, and what reward and termination are read from."""
        x = jax.nn.relu(self.middle[0](x))
        x = bottleneck = rms_norm(x + jax.nn.relu(self.middle[1](x)))
        for level in reversed(range(len(skips))):
            x = _film(x, self.actions[level](choice))
            x = recomputed(_enlarged, self.decoder[level], x, skips[level])
        summary = jnp.concatenate([bottleneck.mean((1, 2)), x.mean((1, 2))], axis=-1)
        logits = self.pixels(x).reshape(len(x), *self.layouts.observation.shape, -1)
        return logits.astype(jnp.float32), summary

    def _conditioned(self, x: Grid, bits: Bits) -> Grid:
        assert self.latent is not None
        return _film(x, self.latent.injection(self._cast(bits)))

    def _ramp(self, speed: float = 1) -> Float[Array, ""]:
        return jnp.minimum(speed * self.age.steps / self.settings.ramp_steps, 1)

    def _cast(self, x: Array) -> Array:
        return x.astype(jnp.bfloat16) if self.settings.half_precision else x


def clipped(nll: Float[Array, "batch ..."], clip: float) -> Float[Array, " batch"]:
    """Before the mean, so that learning moves from the background to the small things."""
    return jax.lax.collapse(jnp.maximum(nll - clip, 0), 1).mean(-1)


def _film(x: Grid, conditioning: Float[Array, "batch 2*channels"]) -> Grid:
    gain, shift = jnp.split(conditioning[:, None, None], 2, axis=-1)
    return x * jax.nn.sigmoid(gain) + shift


def _enlarged(layer: TransposedConvolution, x: Grid, skip: Grid) -> Grid:
    return rms_norm(jax.nn.relu(layer(x, *skip.shape[1:3])) + skip)
