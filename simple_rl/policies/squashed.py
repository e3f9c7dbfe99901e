"""The actor of SAC: a tanh-squashed Gaussian, and a categorical for each discrete action."""

import dataclasses
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.config.types import Depth, Positive, Weight, Width
from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics
from simple_rl.nets import layers
from simple_rl.nets.layers import MLP, Linear, Normalizer
from simple_rl.policies.convolutional import ConvolutionalTorso, Convolutions
from simple_rl.policies.distributions import HALF_LOG_TWO_PI, Noise
from simple_rl.policies.policy import Decision, Policy, PolicySettings
from simple_rl.spaces.layouts import Layout, Layouts, frame_of, vector_of
from simple_rl.trainer.tasks import Terms

LOWEST_LOG_DEVIATION, HIGHEST_LOG_DEVIATION = -5.0, 1.0
# A clone explores by this much, and stays short of the bounds, where tanh has no slope left.
CLONED_DEVIATION, CLONED_BOUND = 0.2, 0.97


@dataclass(frozen=True)
class SquashedPolicy(PolicySettings):
    width: Width = 128
    depth: Depth = 2
    frames: Depth = 1
    # Discrete actions are drawn in proportion to `pi(a) + epsilon / actions`. Entropy alone is all
    # spent where the choice matters least, and an action that looked bad once is never tried again.
    epsilon: Weight = 0.2
    convolutions: Convolutions | None = None  # With them, it reads images.
    patch: Depth | None = None
    # With several frames, it also samples them at these distances from what it moves, in pixels.
    glimpse: tuple[Positive, ...] = ()
    bottleneck: Width = 32  # The convolutions' features that it reads beside a glimpse.

    reads_mixed = True

    def __post_init__(self) -> None:
        if any(near >= far for near, far in pairwise(self.glimpse)):
            raise ValueError(f"glimpse must rise, unlike {self.glimpse}")

    @property
    def reads_images(self) -> bool:  # type: ignore[override]
        return self.convolutions is not None

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "SquashedActor":
        encoder, inputs = None, layers.history_width(layouts, self.frames)
        if self.convolutions is not None:
            sizes = self.frames, self.patch, self.convolutions, self.width
            encoder = ConvolutionalTorso.create(
                generator,
                layouts,
                *sizes,
                attentive=self.frames > 1,
                offsets=tuple(self.glimpse),
                bottleneck=self.bottleneck,
            )
            inputs += self.width
        widths = [inputs, *[self.width] * self.depth]
        outputs = layouts.action.reals + layouts.action.features
        return SquashedActor(
            normalizer=Normalizer.identity(layouts.observation.reals),
            changes=Normalizer.identity(layouts.observation.reals),
            body=MLP.create(generator, widths, layers.normalized_relu),
            head=Linear.create(generator, self.width, outputs, gain=0.01),
            encoder=encoder,
            layouts=layouts,
            layout=layouts.action,
            frames=self.frames,
            epsilon=self.epsilon,
        )


class SoftDetails(NamedTuple):
    """The details of its decision."""

    inputs: Float[Array, "batch inputs"]  # The normalised history, which the critics read too.
    probabilities: Float[Array, "batch classes"]  # Of each class of each discrete dimension.
    # Of the continuous dimensions, as estimated by the action drawn, and of the discrete ones.
    entropies: Float[Array, "batch 2"]
    history: History


class SquashedActor(Policy):
    normalizer: Normalizer
    changes: Normalizer
    body: MLP
    head: Linear
    encoder: ConvolutionalTorso | None  # The critics train it.
    layouts: Layouts = eqx.field(static=True)
    frames: int = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    epsilon: float = eqx.field(static=True)

    def inputs(self, history: History) -> Float[Array, "batch inputs"]:
        """The encoder's features come last."""
        if not self.encoder:
            return self.numbers(history)
        seen = jax.lax.stop_gradient(self.encoder(history))
        return jnp.concatenate([self.numbers(history), seen], axis=-1)

    def shown(self, history: History) -> History | None:
        return history.part(frame_of) if self.encoder else None

    def numbers(self, history: History) -> Float[Array, "batch numbers"]:
        """Earlier frames come as the changes between them, on the scale of a change."""
        layout, seen = self.layouts.observation, vector_of(history.observations)
        seen = seen if layout.size else jnp.zeros((*seen.shape[:2], 0))
        features = layers.features(layout, seen, self.normalizer)
        changes = jnp.clip(self.changes(jnp.diff(seen[..., : layout.reals], axis=1)), -20, 20)
        # The older a frame, the fainter, so that a long past does not drown the present at first.
        decay = 1 / jnp.sqrt(jnp.arange(self.frames - 1, 0, -1))[:, None]
        earlier = (
            changes,
            features[:, :-1, layout.reals :],
            layers.features(self.layout, history.actions),
        )
        past = jax.lax.collapse(decay * jnp.concatenate(earlier, axis=-1), 1)
        return jnp.concatenate([past, features[:, -1]], axis=-1)

    def decide(self, history: History, noise: Noise) -> Decision:
        inputs = self.inputs(history)
        mean, log_deviation, logits = self._distribution(inputs, history)
        unsquashed = mean + jnp.exp(log_deviation) * noise.normal
        size = jnp.abs(unsquashed)  # So written as to avoid log1p, which is slow on a CPU.
        log_slope = 2 * (float(np.log(4)) - size - jnp.log(2 + 2 * jnp.exp(-2 * size)))
        nll = 0.5 * noise.normal**2 + log_deviation + HALF_LOG_TWO_PI + log_slope

        logs, allowed = jax.nn.log_softmax(logits), logits > -1e20
        floor = self.epsilon / max(len(self.layout.classes), 1) / allowed.sum(-1, keepdims=True)
        drawn_by = jnp.where(allowed, jnp.log(jnp.exp(logs) + floor + 1e-30), logits)
        classes = jnp.argmax(drawn_by + noise.gumbel, axis=-1)
        exists = np.arange(logits.shape[-1]) < np.array(self.layout.classes, int)[:, None]
        logs = logs[:, *np.nonzero(exists)]
        entropies = jnp.stack([nll.sum(-1), -(jnp.exp(logs) * logs).sum(-1)], axis=-1)
        action = jnp.concatenate([jnp.tanh(unsquashed), classes.astype(unsquashed.dtype)], axis=-1)
        action = self.rate_limited(action, history)
        return Decision(action, SoftDetails(inputs, jnp.exp(logs), entropies, history))

    def cloning_loss(self, history: History, action: Float[Array, "batch action"]) -> Terms:
        """A squared error, as an action at its bound has no likelihood. It trains the encoder."""
        seen = [self.encoder(history)] if self.encoder else []
        inputs, reals = jnp.concatenate([self.numbers(history), *seen], -1), self.layout.reals
        mean, log_deviation, logits = self._distribution(inputs, history)
        wanted = self.choice(action, history)
        miss = (jnp.tanh(mean) - wanted[:, :reals].clip(-CLONED_BOUND, CLONED_BOUND)) ** 2
        noise = 0.01 * (log_deviation - np.log(CLONED_DEVIATION)) ** 2
        nll = -layers.log_likelihood(logits, wanted[:, reals:])
        return {"loss": jnp.concatenate([miss + noise, nll], axis=-1).mean(-1)}

    def _distribution(
        self, inputs: Float[Array, "batch inputs"], history: History
    ) -> tuple[Array, Array, Array]:
        """The Gaussian's mean and log deviation, and the logits by dimension."""
        reals = self.layout.reals
        mean, spread, flat = jnp.split(self.head(self.body(inputs)), [reals, 2 * reals], axis=-1)
        span = HIGHEST_LOG_DEVIATION - LOWEST_LOG_DEVIATION
        log_deviation = LOWEST_LOG_DEVIATION + span * jax.nn.sigmoid(spread + 1.2)
        return mean, log_deviation, layers.by_dimension(self.layout, self.masked(flat, history))

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        scaled = statistics.spike_scaled()
        normalizer, changes = Normalizer.of(scaled.observations), Normalizer.of(scaled.changes)
        encoder = self.encoder and self.encoder.adapted(statistics, trained)
        return dataclasses.replace(self, normalizer=normalizer, changes=changes, encoder=encoder)
