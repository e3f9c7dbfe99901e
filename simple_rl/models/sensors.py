"""The flat part of an observation, for a model whose main work is frames."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics
from simple_rl.models.ensemble import MARGIN, Bounds
from simple_rl.nets import layers
from simple_rl.nets.layers import MLP, Linear, Normalizer
from simple_rl.spaces.layouts import Layouts

Flat = Float[Array, "batch size"]
Features = Float[Array, "batch width"]


class SensorOutputs(NamedTuple):
    change: Float[Array, "batch reals"]  # Normalised.
    logits: Float[Array, "batch dimensions classes"]


class Sensors(eqx.Module):
    reading: MLP
    conditioning: Linear
    body: MLP
    head: Linear
    observations: Normalizer
    changes: Normalizer
    bounds: Bounds
    layouts: Layouts = eqx.field(static=True)

    @classmethod
    def create(
        cls, generator: np.random.Generator, layouts: Layouts, frames: int, width: int, outputs: int
    ) -> Self:
        layout = layouts.observation
        inputs = layers.history_width(layouts, frames) + layouts.action.features
        return cls(
            reading=MLP.create(generator, [inputs, width, width], jax.nn.silu),
            conditioning=Linear.create(generator, width, outputs),
            body=MLP.create(generator, [width, width], jax.nn.silu),
            head=Linear.create(generator, width, layout.features, 0.1),
            observations=Normalizer.identity(layout.reals),
            changes=Normalizer.identity(layout.reals),
            bounds=Bounds.blank(layout),
            layouts=layouts,
        )

    def read(self, history: History, action: Float[Array, "batch action"]) -> Features:
        past = layers.history_features(self.layouts, history, self.observations)
        return self.reading(
            jnp.concatenate([past, layers.features(self.layouts.action, action)], -1)
        )

    def guess(self, summary: Features) -> SensorOutputs:
        layout = self.layouts.observation
        change, logits = jnp.split(self.head(self.body(summary)), [layout.reals], axis=-1)
        return SensorOutputs(change, layers.by_dimension(layout, logits))

    def error(self, guess: SensorOutputs, last: Flat, truth: Flat) -> Float[Array, " batch"]:
        """Summed over the dimensions that are not given, as that of a frame is over its pixels."""
        layout = self.layouts.observation
        missed = self.changes((truth - last)[:, : layout.reals]) - guess.change
        nll = -layers.log_likelihood(guess.logits, truth[:, layout.reals :])
        return jnp.concatenate([missed**2, nll], axis=-1) @ np.float32(~layout.is_given)

    def following(self, guess: SensorOutputs, last: Flat) -> Flat:
        """What chance does is left to the model's branches."""
        reals = last[:, : self.layouts.observation.reals] + self.changes.restore(guess.change)
        classes = guess.logits.argmax(-1).astype(reals.dtype)
        return jnp.concatenate([reals.clip(self.bounds.low, self.bounds.high), classes], axis=-1)

    def adapted(self, statistics: Statistics) -> Self:
        return dataclasses.replace(
            self,
            observations=Normalizer.of(statistics.observations),
            changes=Normalizer.of(statistics.changes),
            bounds=Bounds.around(statistics.observations, self.layouts.observation, MARGIN),
        )
