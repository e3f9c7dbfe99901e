"""Twin action-value networks (Fujimoto et al., 2018), for any action space."""

import dataclasses
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from simple_rl.nets import layers
from simple_rl.nets.layers import MLP, Linear, parameter
from simple_rl.policies.convolutional import ConvolutionalTorso
from simple_rl.policies.policy import Decision
from simple_rl.spaces.layouts import Layout
from simple_rl.trainer.tasks import Frozen

# Discrete actions differ by far less than states do. At full size, the optimiser's
# jitter would rank them.
CLASS_SCALE = 0.1
N = 2

Pair = Float[Array, "2 batch"]


class Moments(Frozen):
    """Of the TD targets. The heads put out values in these units."""

    mean: Float[Array, ""]
    deviation: Float[Array, ""]


class Critics(eqx.Module):
    """`Q(s, a) = v(s, continuous a) + sum_i A_i(s, continuous a)[a_i]` over discrete dimensions.

    So the mean over a policy's discrete actions is exact, and takes one pass.
    """

    bodies: tuple[MLP, MLP]
    heads: tuple[Linear, Linear]
    moments: Moments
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

        return cls(
            tuple(body() for _ in range(N)),
            tuple(head() for _ in range(N)),
            Moments(*map(parameter, (0, 1))),
            layout,
        )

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
        is_value = np.arange(outputs.shape[-1]) == 0
        outputs *= self.moments.deviation * np.where(is_value, 1, CLASS_SCALE).astype(np.float32)
        return outputs + self.moments.mean * is_value

    def renormalized(self, new: Moments) -> Self:
        """With the same values, as in Pop-Art (van Hasselt et al., 2016)."""
        old = self.moments
        ratio, shift = old.deviation / new.deviation, (old.mean - new.mean) / new.deviation
        heads = (Linear(ratio * x.weight, (ratio * x.bias).at[0].add(shift)) for x in self.heads)
        return dataclasses.replace(self, heads=tuple(heads), moments=new)

    def _taken(
        self, outputs: Float[Array, "2 batch outputs"], action: Float[Array, "batch action"]
    ) -> Pair:
        chosen = layers.features(self.layout, action)[:, self.layout.reals :]
        return outputs[..., 0] + (outputs[..., 1:] * chosen).sum(-1)


def blended(pair: Pair, pessimism: ArrayLike) -> Float[Array, " batch"]:
    """Their mean at a pessimism of 0, and the lesser at 1."""
    return pair.mean(0) - pessimism * jnp.abs(pair[0] - pair[-1]) / 2
