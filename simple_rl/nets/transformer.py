"""A causal Transformer over the symbols of observations and actions."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Interval
from jaxtyping import Array, ArrayLike, Float, Int
from numpy.typing import NDArray

from simple_rl.config.types import Depth, Width
from simple_rl.core.errors import UsageError
from simple_rl.core.machine import check_memory
from simple_rl.nets.layers import Linear, parameter, rms_norm
from simple_rl.nets.serializers import Serializers
from simple_rl.spaces.layouts import Layouts
from simple_rl.trainer.remat import recomputed

MAX_SYMBOLS = 2048
Hidden = Float[Array, "batch symbols width"]


@dataclass(frozen=True)
class Transformer:
    """The serialized model and the Transformer policy read these alike, so their trunks match."""

    vocabulary: Annotated[int, Interval(ge=2, le=4096)] = 64
    precision: Annotated[int, Interval(ge=1, le=16)] = 2
    max_range: tuple[float, float] = (-10.0, 10.0)
    history: Depth = 1
    width: Width = 32
    depth: Depth = 2
    heads: Depth = 2

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is no multiple of heads {self.heads}")

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "Trunk":
        serializers = Serializers.of(layouts, self.vocabulary, self.precision, self.max_range)
        length = serializers.observation.length + self.history * serializers.step_length
        if length > MAX_SYMBOLS:
            raise UsageError(f"a window has {length:,} symbols; the limit is {MAX_SYMBOLS:,}")
        count = 8 * self.depth * self.width**2
        check_memory(16 * count, f"{count:,} weights, their gradients and their optimiser")
        return Trunk(
            embedding=parameter(generator.normal(0, 0.3, (self.vocabulary, self.width))),
            slopes=parameter(generator.normal(0, 1, (length, self.width))),
            positions=parameter(generator.normal(0, 0.5, (length, self.width))),
            blocks=tuple(
                Block.create(generator, self.width, self.heads) for _ in range(self.depth)
            ),
            serializers=serializers,
        )


def smooth_basis(vocabulary: int) -> NDArray[np.float32]:
    """Cosines, the slower the stronger: [waves, symbols].

    Tables that are learned in this basis can be anything, but neighbouring digits begin alike
    and learn from each other's examples.
    """
    index = np.arange(vocabulary)
    waves = np.cos(np.pi * np.outer(index, index + 0.5) / vocabulary)
    return np.asarray(waves / (1 + (8 * index[:, None] / vocabulary) ** 2), np.float32)


class KVCache(NamedTuple):
    """One block's cache."""

    keys: Float[Array, "batch heads length size"]
    values: Float[Array, "batch heads length size"]


class Block(eqx.Module):
    attend: Linear
    merge: Linear
    expand: Linear
    shrink: Linear
    heads: int = eqx.field(static=True)

    @classmethod
    def create(cls, generator: np.random.Generator, width: int, heads: int) -> "Block":
        sizes = [(width, 3 * width), (width, width), (width, 2 * width), (2 * width, width)]
        attend, merge, expand, shrink = (Linear.create(generator, *pair) for pair in sizes)
        return cls(attend, merge, expand, shrink, heads)

    def __call__(
        self, x: Hidden, cached: KVCache | None, start: ArrayLike
    ) -> tuple[Hidden, KVCache]:
        batch, count, _ = x.shape
        projected = self.attend(rms_norm(x)).reshape(batch, count, 3, self.heads, -1)
        queries, keys, values = projected.transpose(2, 0, 3, 1, 4)
        if cached is not None:
            keys = jax.lax.dynamic_update_slice_in_dim(cached.keys, keys, start, axis=2)
            values = jax.lax.dynamic_update_slice_in_dim(cached.values, values, start, axis=2)
        scores = queries @ keys.swapaxes(-1, -2) / queries.shape[-1] ** 0.5
        visible = jnp.arange(keys.shape[2]) <= start + jnp.arange(count)[:, None]
        read = jax.nn.softmax(jnp.where(visible, scores, -1e30)) @ values
        x += self.merge(read.swapaxes(1, 2).reshape(x.shape))
        return x + self.shrink(jax.nn.relu(self.expand(rms_norm(x)))), KVCache(keys, values)


class Trunk(eqx.Module):
    embedding: Float[Array, "waves width"]
    slopes: Float[Array, "length width"]  # Each position also reads its symbol as a number.
    positions: Float[Array, "length width"]
    blocks: tuple[Block, ...]
    serializers: Serializers = eqx.field(static=True)

    def __call__(self, symbols: Int[Array, "batch symbols"]) -> Hidden:
        return self.resume(symbols, [None] * len(self.blocks), 0)[0]

    def empty_cache(self, batch: int) -> list[KVCache]:
        (length, width), heads = self.positions.shape, self.blocks[0].heads
        zeros = jnp.zeros((batch, heads, length, width // heads))
        return [KVCache(zeros, zeros)] * len(self.blocks)

    def resume(
        self,
        symbols: Int[Array, "batch symbols"],
        cache: list[KVCache] | list[None],
        start: ArrayLike,
    ) -> tuple[Hidden, list[KVCache]]:
        """Reads symbols from position `start` on, after those that the cache holds."""
        vocabulary, at = len(self.embedding), start + jnp.arange(symbols.shape[1])
        table = smooth_basis(vocabulary).T @ self.embedding
        number = (4 * symbols / (vocabulary - 1) - 2)[..., None]
        x = jnp.asarray(table)[symbols] + number * jnp.take(self.slopes, at, 0)
        x += jnp.take(self.positions, at, 0)
        updated = []
        for block, cached in zip(self.blocks, cache, strict=True):
            x, cached = recomputed(block, x, cached, start)
            updated.append(cached)
        return rms_norm(x), updated
