"""SimPLe's discrete latent: bits from a straight-through posterior, and an autoregressive prior."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.models.multistep import uniform
from simple_rl.nets import layers
from simple_rl.nets.convolutions import Convolution, Grid
from simple_rl.nets.layers import Linear, parameter

BYTE = 8
NOISE, FLIPS = 0.2, 0.1

Bits = Float[Array, "batch bits"]  # Each -1 or 1.


class Posterior(eqx.Module):
    """Sees the real next frame, so it runs only in training."""

    convolutions: tuple[Convolution, ...]
    actions: Linear
    output: Linear

    @classmethod
    def create(
        cls, generator: np.random.Generator, channels: int, width: int, actions: int, bits: int
    ) -> Self:
        convolutions = (
            Convolution.create(generator, channels, width, size=8, stride=4, gain=1.4),
            Convolution.create(generator, width, 4 * width, size=8, stride=4, gain=1.4),
        )
        joined = Linear.create(generator, 10 * width, bits)
        return cls(convolutions, Linear.create(generator, actions, width, 0.1), joined)

    def __call__(self, both_frames: Grid, action: Float[Array, "batch features"]) -> Bits:
        """Real numbers, whose signs are the bits."""
        fine = self.convolutions[0](both_frames) + self.actions(action)[:, None, None]
        coarse = self.convolutions[1](jax.nn.relu(fine))
        pooled = [pool(x, axis=(1, 2)) for x in (fine, coarse) for pool in (jnp.mean, jnp.max)]
        return self.output(layers.rms_norm(jnp.concatenate(pooled, -1))).astype(jnp.float32)


def noisy_bits(values: Bits, hard_share: Float[Array, ""], keys: PRNGKeyArray) -> Bits:
    """Hard bits pass on the gradient of the soft ones."""
    count = values.shape[-1]
    noise = jax.vmap(lambda key: jax.random.truncated_normal(key, -2, 2, (count,)))(keys)
    soft = jnp.tanh(values + NOISE * noise)
    hard = soft + jax.lax.stop_gradient(jnp.where(soft > 0, 1, -1) - soft)
    bits = jnp.where(uniform(keys, 1, count) < hard_share, hard, soft)
    return jnp.where(uniform(keys, 2, count) < FLIPS, -bits, bits)


class Prior(eqx.Module):
    """An LSTM that tells the bits a byte at a time."""

    beginning: Linear  # Of the first input and both states.
    embedding: Float[Array, "256 width"]
    gates: Linear
    output: Linear
    length: int = eqx.field(static=True)

    @classmethod
    def create(cls, generator: np.random.Generator, inputs: int, width: int, bits: int) -> Self:
        return cls(
            Linear.create(generator, inputs, 3 * width),
            parameter(generator.normal(0, 1, (2**BYTE, width))),
            Linear.create(generator, 2 * width, 4 * width),
            Linear.create(generator, width, 2**BYTE),
            bits // BYTE,
        )

    def loss(self, context: Float[Array, "batch inputs"], values: Bits) -> Float[Array, " batch"]:
        def step(state: Any, byte: Int[Array, " batch"]) -> Any:
            memory, logits = self._next(*state)
            return (self.embedding[byte], *memory), -layers.log_likelihood(logits, byte)

        codes = (values > 0).reshape(len(values), -1, BYTE) @ 2 ** jnp.arange(BYTE)
        return jax.lax.scan(step, self._begin(context), codes.T)[1].mean(0)  # type: ignore[no-any-return]

    def sample(self, context: Float[Array, "batch inputs"], keys: PRNGKeyArray) -> Bits:
        def step(state: Any, chance: Float[Array, " batch"]) -> Any:
            memory, logits = self._next(*state)
            byte = (jax.nn.softmax(logits).cumsum(-1)[:, :-1] < chance[:, None]).sum(-1)
            return (self.embedding[byte], *memory), byte

        codes = jax.lax.scan(step, self._begin(context), uniform(keys, 3, self.length).T)[1].T
        return (codes[..., None] >> jnp.arange(BYTE) & 1).reshape(len(codes), -1) * 2.0 - 1  # type: ignore[no-any-return]

    def _begin(self, context: Float[Array, "batch inputs"]) -> tuple[Array, ...]:
        return tuple(jnp.split(self.beginning(context.astype(jnp.float32)), 3, axis=-1))

    def _next(self, x: Array, hidden: Array, cell: Array) -> tuple[tuple[Array, Array], Array]:
        keep, take, show, new = jnp.split(self.gates(jnp.concatenate([x, hidden], -1)), 4, axis=-1)
        cell = jax.nn.sigmoid(keep + 1) * cell + jax.nn.sigmoid(take) * jnp.tanh(new)
        hidden = jax.nn.sigmoid(show) * jnp.tanh(cell)
        return (hidden, cell), self.output(hidden)
