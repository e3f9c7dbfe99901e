"""Twin action-value networks (Fujimoto et al., 2018), for any action space."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from simple_rl.nets import layers
from simple_rl.nets.layers import MLP, Linear
from simple_rl.policies.convolutional import ConvolutionalTorso
from simple_rl.policies.policy import Decision
from simple_rl.spaces.layouts import Layout

# Discrete actions differ by far less than states do. At full size, the optimiser's
# jitter would rank them.
CLASS_SCALE = 0.1

Pair = Float[Array, "2 batch"]


class Critics(eqx.Module):
    """`Q(s, a) = v(s, continuous a) + sum_i A_i(s, continuous a)[a_i]` over discrete dimensions.

    So the mean over a policy's discrete actions is exact, and takes one pass.
    """

    bodies: tuple[MLP, MLP]
    heads: tuple[Linear, Linear]
    layout: Layout = eqx.field(static=True)
    encoder: ConvolutionalTorso | None = None  # Trained here, and shared with the actor.

    @classmethod
    def create(
        cls, generator: np.random.Generator, inputs: int, hidden: list[int], layout: Layout
    ) -> Self:
        def body() -> MLP:
            return MLP.create(generator, [inputs + layout.reals, *hidden], layers.normalized_relu)

        def head() -> Linear:
            return Linear.create(generator, hidden[-1], 1 + sum(layout.classes), gain=0.1)

        return cls((body(), body()), (head(), head()), layout)

    def __call__(
        self, inputs: Float[Array, "batch inputs"], action: Float[Array, "batch action"]
    ) -> Pair:
        return self._taken(self._outputs(inputs, action), action)

    def of(self, decision: Decision) -> tuple[Pair, Pair]:
        """The value of the action, and its mean over the classes that might have been drawn."""
        outputs = self._outputs(decision.details.inputs, decision.action)
        mean = outputs[..., 0] + (outputs[..., 1:] * decision.details.probabilities).sum(-1)
        return self._taken(outputs, decision.action), mean

    def _outputs(
        self, inputs: Float[Array, "batch inputs"], action: Float[Array, "batch action"]
    ) -> Float[Array, "2 batch outputs"]:
        x = jnp.concatenate([inputs, action[:, : self.layout.reals]], axis=-1)
        outputs = jnp.stack(
            [head(body(x)) for body, head in zip(self.bodies, self.heads, strict=True)]
        )
        return outputs * jnp.array([1.0] + [CLASS_SCALE] * sum(self.layout.classes))

    def _taken(
        self, outputs: Float[Array, "2 batch outputs"], action: Float[Array, "batch action"]
    ) -> Pair:
        chosen = layers.features(self.layout, action)[:, self.layout.reals :]
        return outputs[..., 0] + (outputs[..., 1:] * chosen).sum(-1)


def blended(pair: Pair, pessimism: ArrayLike) -> Float[Array, " batch"]:
    """Their mean at a pessimism of 0, and the lesser at 1. But pessimism takes no value below 0,
    that of an ending: its bias adds up over the horizon, and would make a crash look best.
    """
    mean, margin = pair.mean(0), pessimism * jnp.abs(pair[0] - pair[1]) / 2
    return jnp.where(mean > 0, jnp.maximum(mean - margin, 0), mean)
