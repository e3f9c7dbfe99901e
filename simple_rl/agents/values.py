"""Value heads. They answer in the env's own units, whatever the size of its rewards."""

import abc
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.networks.layers import Linear, parameter
from simple_rl.training.tasks import Frozen

Features = Float[Array, "batch width"]
Values = Float[Array, " batch"]


class ValueHead(eqx.Module):
    @abc.abstractmethod
    def __call__(self, features: Features) -> Values: ...

    @abc.abstractmethod
    def loss(self, features: Features, targets: Values) -> Values: ...

    def adapted(self, targets: Values) -> Self:
        """Made ready for targets like these, with the same answers as before."""
        return self


class Scale(Frozen):
    value: Float[Array, ""]


class ScaledValue(ValueHead):
    """The layer's outputs stay near 3, and a running scale carries the rest (PopArt)."""

    layer: Linear
    scale: Scale

    @classmethod
    def create(cls, width: int) -> Self:
        return cls(Linear(parameter(np.zeros((width, 1))), parameter([0])), Scale(parameter(0)))

    def __call__(self, features: Features) -> Values:
        return self.scale.value * self.layer(features)[:, 0]

    def loss(self, features: Features, targets: Values) -> Values:
        scale = jnp.where(self.scale.value > 0, self.scale.value, 1)
        return 0.5 * (self.layer(features)[:, 0] - targets / scale) ** 2

    def adapted(self, targets: Values) -> Self:
        old, wanted = self.scale.value, jnp.sqrt((targets**2).mean()) / 3
        new = jnp.maximum(0.95 * old + 0.05 * wanted, wanted)
        ratio = old / jnp.where(new > 0, new, 1)
        return type(self)(Linear(self.layer.weight * ratio, self.layer.bias * ratio), Scale(new))
