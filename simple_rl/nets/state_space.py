"""The parts of a state-space model, each a stack of members. Arrays begin with [members, batch]."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from simple_rl.nets.layers import Generator, Linear, parameter

FASTEST, SLOWEST = 0.5, 0.01  # The shares of the way that untrained states move in a step.
LOGIT_SCALE = 4.0  # A factor on the few weights of the noise and gates, which have far to go.
LEAST_NOISE = 1e-3

Stack = Float[Array, "members batch *rest"]


def to_members(x: Shaped[Array, "rows *rest"], members: int, shift: int = 0) -> Stack:
    """Row `i` goes to member `(i + shift) % members`. Zeros make up the last round."""
    x = jnp.pad(x, [(0, -len(x) % members), *[(0, 0)] * (x.ndim - 1)])
    rounds = x.reshape(len(x) // members, members, *x.shape[1:])
    return jnp.roll(rounds, shift, axis=1).swapaxes(0, 1)


def from_members(x: Stack, rows: int, shift: int = 0) -> Shaped[Array, "rows *rest"]:
    return jax.lax.collapse(jnp.roll(x.swapaxes(0, 1), -shift, axis=1), 0, 2)[:rows]


def median(x: Stack) -> Float[Array, "batch *rest"]:
    """Over the members, by swaps of neighbours: for so few, XLA's sort is many times slower."""
    rows: list[Array] = list(x)
    for turn in range(len(rows)):
        for n in range(turn % 2, len(rows) - 1, 2):
            rows[n : n + 2] = jnp.minimum(*rows[n : n + 2]), jnp.maximum(*rows[n : n + 2])
    return (rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]) / 2


def _applied(layer: Linear, x: Stack) -> Stack:
    return layer(jax.lax.collapse(x, 1, -1)).reshape(*x.shape[:-1], layer.bias.shape[-1])


class ResidualMLP(eqx.Module):
    """A linear map, and one hidden layer that begins near zero beside it."""

    linear: Linear
    hidden: Linear
    output: Linear

    @classmethod
    def create(
        cls,
        generator: Generator,
        inputs: int,
        width: int,
        outputs: int,
        members: int,
        gain: float = 0.1,
    ) -> Self:
        return cls(
            Linear.create(generator, inputs, outputs, gain, (members,)),
            Linear.create(generator, inputs, width, 1.0, (members,)),
            Linear.create(generator, width, outputs, 0.05, (members,)),
        )

    def __call__(self, x: Stack) -> Stack:
        return _applied(self.linear, x) + _applied(self.output, jnp.tanh(_applied(self.hidden, x)))


class StateSpace(eqx.Module):
    encoder: ResidualMLP
    input_layer: Linear  # Of the inputs: to the hidden layer, and direct to the targets.
    feedback: Linear  # The same, of the state.
    output_layer: Linear  # From the hidden layer to the targets and the gates.
    rates: Float[Array, "members state"]  # The gates' biases, which span many time scales.
    head: ResidualMLP

    @classmethod
    def create(
        cls,
        generator: Generator,
        past: int,
        drive: int,
        outputs: int,
        members: int,
        state: int,
        width: int,
    ) -> Self:
        shares = np.tile(np.geomspace(FASTEST, SLOWEST, state), (members, 1))
        return cls(
            encoder=ResidualMLP.create(generator, past, width, state, members),
            input_layer=Linear.create(generator, drive, width + state, 0.3, (members,)),
            feedback=Linear.create(generator, state, width + state, 0.5, (members,)),
            output_layer=Linear.create(generator, width, 2 * state, 0.1, (members,)),
            rates=parameter(np.log(shares / (1 - shares)) / LOGIT_SCALE),
            head=ResidualMLP.create(generator, state, width, outputs, members, gain=1.0),
        )

    def encode(self, past: Stack) -> Stack:
        return jnp.tanh(self.encoder(past))

    def drives(self, drive: Stack) -> Stack:
        return _applied(self.input_layer, drive)

    def transition(self, state: Stack, drives: Stack) -> Stack:
        """A gated update, as in a GRU: `x + g * (tanh(f(x, u)) - x)`. It stays within [-1, 1]."""
        hidden, direct = jnp.split(
            self.feedback(state) + drives, [self.output_layer.weight.shape[1]], -1
        )
        nonlinear, gate = jnp.split(self.output_layer(jnp.tanh(hidden)), 2, axis=-1)
        share = jax.nn.sigmoid(gate + LOGIT_SCALE * self.rates[:, None])
        return state + share * (jnp.tanh(direct + nonlinear) - state)

    def run(self, first: Stack, drive: Stack) -> Float[Array, "members batch steps+1 state"]:
        def step(state: Stack, drives: Stack) -> tuple[Stack, Stack]:
            return (following := self.transition(state, drives)), following

        _, states = jax.lax.scan(step, first, self.drives(jnp.moveaxis(drive, 2, 1)).swapaxes(0, 1))
        return jnp.moveaxis(jnp.concatenate([first[None], states]), 0, 2)

    def output(self, state: Stack) -> Stack:
        return 3 * self.head(state)  # So that the data's whole range lies where tanh is not flat.


class NoiseModel(eqx.Module):
    """What the state leaves unexplained: an AR(1) disturbance, and white sensor noise."""

    sensor: Float[Array, "members reals"]  # Log deviations and logits, over LOGIT_SCALE.
    drift: Float[Array, "members reals"]
    persistence: Float[Array, "members reals"]
    gain: Float[Array, "members reals"]  # The share of the last innovation that is disturbance.

    @classmethod
    def create(cls, members: int, reals: int) -> Self:
        return cls(*(parameter(np.full((members, reals), x / LOGIT_SCALE)) for x in (-2, -1, 3, 0)))

    def initial(self, innovation: Stack) -> Stack:
        return jax.nn.sigmoid(LOGIT_SCALE * self.gain)[:, None] * innovation

    def decayed(self, offset: Stack, steps: int) -> Float[Array, "members batch steps reals"]:
        return offset[:, :, None] * self._decay(steps)[:, None]

    def variances(self, steps: int) -> Float[Array, "members steps reals"]:
        sensor, drift = self._deviations()
        return sensor**2 + drift**2 * (1 - self._decay(steps) ** 2)

    def step(self, offset: Stack, drift_noise: Stack, sensor_noise: Stack) -> tuple[Stack, Stack]:
        """The next offset, and what the sensor adds to it."""
        (sensor, drift), decay = self._deviations(), self._decay(1)
        return decay * offset + drift * jnp.sqrt(1 - decay**2) * drift_noise, sensor * sensor_noise

    def _deviations(self) -> tuple[Stack, Stack]:
        return LEAST_NOISE + jnp.exp(LOGIT_SCALE * self.sensor)[:, None], jnp.exp(
            LOGIT_SCALE * self.drift
        )[:, None]

    def _decay(self, steps: int) -> Float[Array, "members steps reals"]:
        rate = jax.nn.log_sigmoid(LOGIT_SCALE * self.persistence)[:, None] - 1e-4
        return jnp.exp(rate * jnp.arange(1, steps + 1)[:, None])
