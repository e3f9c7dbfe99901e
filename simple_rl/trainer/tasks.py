"""What to train: a loss, an optimiser, a schedule and a source of batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from simple_rl.config.binding import function
from simple_rl.config.types import Positive, Size


class Frozen(eqx.Module):
    """Arrays that live among the weights and are never trained, such as a normaliser's."""


class Weighted(NamedTuple):
    """Reduces to the weighted mean. A weight of zero masks its value."""

    values: Float[Array, "batch ..."]
    weights: Float[Array, "batch ..."]


Terms = Mapping[str, Float[Array, "batch ..."] | Weighted]
Scalars = dict[str, Float[Array, ""]]
Schedule = Callable[[Int[Array, ""]], ArrayLike]
# (weights, batch, a key for each example) to each example's terms, by name.
Loss = Callable[[Any, Any, PRNGKeyArray], Terms]
# (data, key, step) to a batch. It keeps no state, so the step is its place in the data.
Batches = Callable[[Any, PRNGKeyArray, Int[Array, ""]], Any]


def mask_id(values: Float[Array, "*shape"], targets: Int[Array, "*shape"], id: int) -> Weighted:
    """Leaves out the values whose target is `id`, such as padding."""
    return Weighted(values, (targets != id).astype(values.dtype))


@dataclass(frozen=True)
class Optimizer:
    """Any optax optimiser, as a function of the learning rate, with a rate or a schedule."""

    learning_rate: Positive | Schedule = 3e-3
    optimizer: Callable[..., Any] = function("optax.adam", optax.adam)
    max_gradient_norm: Positive | None = 1.0
    micro_batches: Size = 1  # Or the next divisor of the batch. They give the same update.
    rematerialize: bool = False  # Saves memory in the blocks that a model marks as `recomputed`.
    summaries: bool = False  # As `Task.summaries`, for every task that it serves.

    def __post_init__(self) -> None:
        """Tries out what a config has put together, before any real step is spent on it."""

        def attempt(weights: Array) -> Any:
            optimizer = self.at(jnp.int32(0))
            return optimizer.update(weights, optimizer.init(weights), weights)

        try:
            if self.optimizer is not optax.adam or callable(self.learning_rate):
                jax.eval_shape(attempt, jax.ShapeDtypeStruct((2, 2), jnp.float32))
        except (TypeError, AttributeError) as error:
            raise ValueError(
                "optimizer must be a function of the rate, like @optax.adam, and learning_rate "
                f"a number or a schedule, like @optax.linear_schedule(): {error}".splitlines()[0]
            ) from error

    def at(self, step: Int[Array, ""], factor: ArrayLike = 1.0) -> optax.GradientTransformation:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        return self.optimizer(jnp.float32(rate) * factor)


@dataclass(frozen=True)
class Task:
    loss: Loss
    batches: Batches
    optimizer: Optimizer = Optimizer()
    objective: str = "loss"  # The term to minimise. The others are only reported.
    trainable: Callable[[Any], PyTree[bool]] | None = None  # Weights to a prefix of them.
    after: Callable[[Any, Int[Array, ""]], Any] | None = None  # (weights, steps done) to weights.
    summaries: bool = False  # Report the norm of each weight and of its gradient.

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Task":
        """For gradients that are found elsewhere, and go to `apply_gradients`."""
        return cls(lambda *_: {}, lambda *_: None, optimizer)

    def partition(self, weights: Any) -> tuple[Any, Any]:
        """The weights that this task trains, and the rest."""
        chosen = jax.tree.broadcast(self.trainable(weights) if self.trainable else True, weights)
        mask = jax.tree.map(lambda x: not _frozen(x) and x, chosen, is_leaf=_frozen)
        return eqx.partition(weights, mask)

    def start(self, weights: Any) -> optax.OptState:
        return self.optimizer.at(jnp.int32(0)).init(self.partition(weights)[0])


@dataclass(frozen=True)
class EvalTask:
    """The same batches each time, so that two evaluations differ only by weights and data."""

    loss: Loss
    batches: Batches
    n_batches: int = 1
    name: str = "held_out"


def _frozen(node: object) -> bool:
    return isinstance(node, Frozen)


def batch_size(batch: Any) -> int:
    return int(jax.tree.leaves(batch)[0].shape[0])
