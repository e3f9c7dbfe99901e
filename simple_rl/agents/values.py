"""The value head. It answers in the env's own units, whatever the size of its rewards."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.networks.layers import Linear, parameter
from simple_rl.training.tasks import Frozen

Features = Float[Array, "batch width"]
Values = Float[Array, " batch"]


class Scale(Frozen):
    value: Float[Array, ""]


class ValueHead(eqx.Module):
    """The layer's outputs stay near 3, and a running scale carries the rest (PopArt)."""

    layer: Linear
    scale: Scale

    @classmethod
    def create(cls, width: int) -> Self:
        return cls(Linear(parameter(np.zeros((width, 1))), parameter([0])), Scale(parameter(1)))

    def __call__(self, features: Features) -> Values:
        return self.scale.value * self.layer(features)[:, 0]

    def loss(self, features: Features, targets: Values) -> Values:
        return 0.5 * (self.layer(features)[:, 0] - targets / self.scale.value) ** 2

    def adapted(self, targets: Values) -> Self:
        """Its scale follows targets that grow at once, and those that shrink slowly."""
        old, wanted = self.scale.value, jnp.sqrt((targets**2).mean()) / 3
        new = jnp.maximum(0.95 * old + 0.05 * wanted, wanted)
        # A head that has learned nothing has no scale worth keeping.
        new = jnp.where(wanted > 0, jnp.where(self.layer.bias.any(), new, wanted), old)
        ratio = old / new
        return type(self)(Linear(self.layer.weight * ratio, self.layer.bias * ratio), Scale(new))
