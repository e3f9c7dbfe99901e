"""Flat values as symbols of one vocabulary, and back."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.data.batches import History
from simple_rl.spaces.layouts import Layout, Layouts

MAX_BINS = 2**22  # As fine as float32 can tell apart.


@dataclass(frozen=True)
class Serializer:
    """A number becomes `precision` digits, most significant first. A class is one symbol."""

    layout: Layout
    vocabulary: int
    precision: int = 2
    max_range: tuple[float, float] = (-10.0, 10.0)  # Stands in for infinite bounds.

    def __post_init__(self) -> None:
        if max(self.layout.classes, default=0) > self.vocabulary:
            raise UsageError(
                f"a vocabulary of {self.vocabulary} symbols cannot hold a discrete dimension "
                f"of {max(self.layout.classes)} classes"
            )
        if self.vocabulary**self.precision > MAX_BINS:
            raise UsageError(f"vocabulary ** precision must be at most {MAX_BINS:,}")
        if self.max_range[0] >= self.max_range[1] or (self._span()[1] < 0).any():
            raise UsageError(
                f"the range {self.max_range} leaves no room for an unbounded dimension"
            )

    @property
    def significance(self) -> NDArray[np.int32]:
        """Of each symbol: 0 for the most significant."""
        digits = np.tile(np.arange(self.precision), self.layout.reals)
        return np.append(digits, [0] * len(self.layout.classes)).astype(np.int32)

    @property
    def choices(self) -> NDArray[np.int32]:
        """How many of the vocabulary's symbols can stand at each place."""
        digits = [self.vocabulary] * (self.layout.reals * self.precision)
        return np.array([*digits, *self.layout.classes], np.int32)

    @property
    def length(self) -> int:
        return len(self.choices)

    def encode(self, flat: Float[Array, "*batch size"]) -> Int[Array, "*batch length"]:
        reals, classes = jnp.split(flat, [self.layout.reals], axis=-1)
        (low, width), bins = self._span(), self.vocabulary**self.precision
        share = (reals - low) / np.where(width > 0, width, 1)
        index = jnp.clip(jnp.floor(share * bins), 0, bins - 1).astype(jnp.int32)
        digits = jax.lax.collapse(index[..., None] // self._places() % self.vocabulary, -2)
        return jnp.concatenate([digits, jnp.maximum(classes, 0).astype(jnp.int32)], axis=-1)

    def decode(self, symbols: Int[Array, "*batch length"]) -> Float[Array, "*batch size"]:
        """To the centre of each bin."""
        digits, classes = jnp.split(symbols, [self.layout.reals * self.precision], axis=-1)
        digits = digits.reshape(*symbols.shape[:-1], self.layout.reals, self.precision)
        share = ((digits * self._places()).sum(-1) + 0.5) / self.vocabulary**self.precision
        low, width = self._span()
        return jnp.concatenate([low + width * share, classes.astype(jnp.float32)], axis=-1)

    def _span(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        low = np.nan_to_num(np.array(self.layout.low, np.float32), neginf=self.max_range[0])
        high = np.nan_to_num(np.array(self.layout.high, np.float32), posinf=self.max_range[1])
        return low, high - low

    def _places(self) -> NDArray[np.int32]:
        return self.vocabulary ** np.arange(self.precision - 1, -1, -1, dtype=np.int32)


@dataclass(frozen=True)
class Serializers:
    observation: Serializer
    action: Serializer

    @classmethod
    def of(
        cls, layouts: Layouts, vocabulary: int, precision: int, max_range: tuple[float, float]
    ) -> "Serializers":
        return cls(*(Serializer(layout, vocabulary, precision, max_range) for layout in layouts))

    @property
    def step_length(self) -> int:
        return self.observation.length + self.action.length

    def encode(self, history: History) -> Int[Array, "batch symbols"]:
        """Interleaved: observation, action, observation, ..., observation."""
        observations = self.observation.encode(history.observations)
        steps = jnp.concatenate([self.action.encode(history.actions), observations[:, 1:]], axis=-1)
        return jnp.concatenate([observations[:, 0], jax.lax.collapse(steps, 1)], axis=-1)
