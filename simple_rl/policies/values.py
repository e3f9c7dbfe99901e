"""The value heads. They answer in the env's own units."""

from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from simple_rl.nets.layers import Linear, parameter
from simple_rl.trainer.tasks import Frozen

Features = Float[Array, "batch width"]
Values = Float[Array, " batch"]


class Scale(Frozen):
    value: Float[Array, ""]


class ValueHead(eqx.Module):
    """The layer's outputs stay near 3, and a running scale carries the rest (PopArt)."""

    layer: Linear
    scale: Scale
    threshold: ClassVar[float] = 0.0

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


class BucketHead(eqx.Module):
    """A distribution over evenly spaced values, centred on zero."""

    layer: Linear
    spacing: float = eqx.field(static=True)
    threshold: float = eqx.field(static=True)

    @classmethod
    def create(cls, width: int, buckets: int, spacing: float, threshold: float) -> Self:
        layer = Linear(parameter(np.zeros((width, buckets))), parameter(np.zeros(buckets)))
        return cls(layer, spacing, threshold)

    def __call__(self, features: Features) -> Values:
        return jax.nn.softmax(self.layer(features)) @ self._centres()

    def optimistic(self, features: Features) -> Values:
        """The mean of what is left when the lowest `threshold` of the mass is dropped."""
        masses = jax.nn.softmax(self.layer(features))
        left = jnp.clip(masses.cumsum(-1) - self.threshold, 0, masses)
        return left @ self._centres() / left.sum(-1)

    def loss(self, features: Features, targets: Values) -> Values:
        """A target is shared between its two neighbours, which keeps its mean."""
        centres = self._centres()
        distances = jnp.abs(jnp.clip(targets, centres[0], centres[-1])[:, None] - centres)
        shares = jnp.maximum(1 - distances / self.spacing, 0)
        loss: Values = optax.softmax_cross_entropy(self.layer(features), shares)
        return loss

    def adapted(self, targets: Values) -> Self:
        return self

    def _centres(self) -> Float[Array, " buckets"]:
        count = len(self.layer.bias)
        return (jnp.arange(count) - (count - 1) / 2) * self.spacing
