"""Dense layers and normalisers. NumPy draws their first weights, which compiles nothing."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from simple_rl.core.machine import check_memory
from simple_rl.data.batches import History
from simple_rl.data.statistics import Summary
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.remat import recomputed
from simple_rl.trainer.tasks import Frozen

Generator = np.random.Generator
Activation = Callable[[Array], Array]


def parameter(values: Any) -> Array:
    """A host array, which moves to the device with its first use."""
    array: Any = np.asarray(values, np.float32)
    return array  # type: ignore[no-any-return]


class Linear(eqx.Module):
    """With `members`, a stack of layers: [members, batch, inputs] to [members, batch, outputs]."""

    weight: Float[Array, "*members inputs outputs"]
    bias: Float[Array, "*members outputs"]

    @classmethod
    def create(
        cls,
        generator: Generator,
        inputs: int,
        outputs: int,
        gain: float = 1.0,
        members: tuple[int, ...] = (),
    ) -> "Linear":
        weight = generator.normal(0, gain / np.sqrt(max(inputs, 1)), (*members, inputs, outputs))
        return cls(parameter(weight), parameter(np.zeros((*members, outputs))))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        weight, bias = self.weight.astype(x.dtype), self.bias.astype(x.dtype)
        if weight.ndim == 3:
            return x @ weight + bias[:, None]
        # As one matrix, because the gradient of a product with more axes is slower.
        rows = x.reshape(-1, x.shape[-1]) @ weight + bias
        return rows.reshape(*x.shape[:-1], len(self.bias))


class MLP(eqx.Module):
    """Hidden layers only: the activation follows each."""

    layers: tuple[Linear, ...]
    activation: Activation = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        generator: Generator,
        widths: Sequence[int],
        activation: Activation,
        members: tuple[int, ...] = (),
    ) -> "MLP":
        pairs = list(itertools.pairwise(widths))
        count = math.prod(members) * sum(map(math.prod, pairs))
        check_memory(16 * count, f"{count:,} weights, their gradients and their optimiser")
        return cls(
            tuple(Linear.create(generator, *pair, 1.0, members) for pair in pairs), activation
        )

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        for layer in self.layers:
            x = recomputed(lambda layer, x: self.activation(layer(x)), layer, x)
        return x


class SkipMLP(eqx.Module):
    """A linear map, plus an MLP of two layers that begins near zero."""

    linear: Linear
    body: MLP
    head: Linear

    @classmethod
    def create(
        cls, generator: Generator, sizes: tuple[int, int, int], members: tuple[int, ...] = ()
    ) -> "SkipMLP":
        inputs, width, outputs = sizes
        return cls(
            Linear.create(generator, inputs, outputs, 0.0, members),
            MLP.create(generator, [inputs, width, width], jax.nn.silu, members),
            Linear.create(generator, width, outputs, 0.03, members),
        )

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return self.linear(x) + self.head(self.body(x))


class Normalizer(Frozen):
    """A dimension that never varied has a scale of 0: it reads as 0, and comes back as itself."""

    mean: Float[Array, " size"]
    scale: Float[Array, " size"]
    inverse: Float[Array, " size"]

    @classmethod
    def identity(cls, size: int) -> "Normalizer":
        return cls(parameter(np.zeros(size)), parameter(np.ones(size)), parameter(np.ones(size)))

    @classmethod
    def of(cls, summary: Summary) -> "Normalizer":
        # Below this, what varies is float32's rounding.
        varies = summary.deviation > np.maximum(2e-7 * np.abs(summary.mean), 1e-30)
        scale = np.where(varies, summary.deviation, 0)
        inverse = varies / np.where(varies, scale, 1)
        return cls(parameter(summary.mean), parameter(scale), parameter(inverse))

    def following(self, summary: Summary) -> "Normalizer":
        """As `of`, but a dimension that still fits stays, so that what was learned on it holds."""
        new = Normalizer.of(summary)
        alike = (self.scale < 1.5 * new.scale) & (new.scale < 1.5 * self.scale)
        fits = alike & (np.abs(new.mean - self.mean) < new.scale / 2)
        chosen: Normalizer = jax.tree.map(lambda x, y: np.where(fits, x, y), self, new)
        return chosen

    def of_part(self, dimensions: NDArray[np.int64]) -> "Normalizer":
        return Normalizer(self.mean[dimensions], self.scale[dimensions], self.inverse[dimensions])

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return (x - self.mean) * self.inverse

    def restore(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return x * self.scale + self.mean


@jax.custom_vjp
def clipped_gradient(x: Array, limit: Array | float) -> Array:
    """The identity, whose gradient is clipped elementwise."""
    return x


clipped_gradient.defvjp(
    lambda x, limit: (x, limit), lambda limit, slope: (slope.clip(-limit, limit), None)
)


def rms_norm(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """To a root mean square of 1. The layer that follows supplies the gain."""
    squares = (x.astype(jnp.float32) ** 2).mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(squares + 1e-6).astype(x.dtype)


def normalized_relu(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    return jax.nn.relu(rms_norm(x))


def features(
    layout: Layout, flat: Float[Array, "*batch size"], normalizer: Normalizer | None = None
) -> Float[Array, "*batch features"]:
    """Continuous dimensions, normalised, then a one-hot code for each discrete dimension."""
    reals = flat[..., : layout.reals]
    if normalizer is not None:
        reals = jnp.clip(normalizer(reals), -20, 20)
    if not layout.classes:
        return reals
    dimension = feature_dimensions(layout)[layout.reals :]
    classes = np.concatenate([np.arange(count) for count in layout.classes])
    return jnp.concatenate([reals, (flat[..., dimension] == classes).astype(reals.dtype)], axis=-1)


def feature_dimensions(layout: Layout) -> NDArray[np.int64]:
    """The dimension that each of `features` comes from."""
    return np.repeat(np.arange(layout.size), [1] * layout.reals + list(layout.classes))


def history_features(
    layouts: Layouts, history: History, normalizer: Normalizer
) -> Float[Array, "batch width"]:
    parts = (
        features(layouts.observation, history.observations, normalizer),
        features(layouts.action, history.actions),
    )
    return jnp.concatenate([jax.lax.collapse(part, 1) for part in parts], axis=-1)


def history_width(layouts: Layouts, frames: int) -> int:
    return frames * layouts.observation.features + (frames - 1) * layouts.action.features


def by_dimension(
    layout: Layout, logits: Float[Array, "*batch classes"]
) -> Float[Array, "*batch dimensions most"]:
    """A row of logits for each discrete dimension, padded with classes that are never chosen."""
    counts = np.array(layout.classes, int)
    most = counts.max(initial=1)
    if (counts == most).all():
        return logits.reshape(*logits.shape[:-1], len(counts), most)
    exists = np.arange(most) < counts[:, None]
    index = (np.cumsum(counts) - counts)[:, None] + np.arange(most) * exists
    return jnp.where(exists, logits[..., index], -1e30)


def log_likelihood(
    logits: Float[Array, "*batch classes"], chosen: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    is_chosen = chosen[..., None] == jnp.arange(logits.shape[-1])
    return jnp.where(is_chosen, jax.nn.log_softmax(logits), 0).sum(-1)
