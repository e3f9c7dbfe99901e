"""A torso of dense layers over flat observations."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics
from simple_rl.nets import layers
from simple_rl.nets.layers import MLP, Linear, Normalizer
from simple_rl.policies.actor_critic import Torso
from simple_rl.spaces.layouts import Layouts


class MLPTorso(Torso):
    normalizer: Normalizer
    body: MLP
    layouts: Layouts = eqx.field(static=True)
    frames: int = eqx.field(static=True)

    @classmethod
    def create(
        cls, generator: np.random.Generator, layouts: Layouts, frames: int, hidden: list[int]
    ) -> Self:
        body = MLP.create(generator, [layers.history_width(layouts, frames), *hidden], jnp.tanh)
        return cls(Normalizer.identity(layouts.observation.reals), body, layouts, frames)

    def __call__(self, history: History) -> Float[Array, "batch width"]:
        return self.body(layers.history_features(self.layouts, history, self.normalizer))

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        old, new = self.normalizer, Normalizer.of(statistics.observations)
        weight, bias = np.array(self.body.layers[0].weight), np.array(self.body.layers[0].bias)
        for frame in range(self.frames if trained else 0):
            first = frame * self.layouts.observation.features
            rows = weight[first : first + self.layouts.observation.reals]
            bias += np.asarray(old(new.mean)) @ rows
            rows *= np.asarray(old.inverse * new.scale)[:, None]
        layer = Linear(layers.parameter(weight), layers.parameter(bias))
        torso: Self = eqx.tree_at(lambda x: (x.normalizer, x.body.layers[0]), self, (new, layer))
        return torso
