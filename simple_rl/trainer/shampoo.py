"""One-sided Shampoo (Gupta et al., 2018; Xie et al., 2025), as an optax optimiser.

A layer's inputs are correlated, so Adam learns along a few of their directions far sooner than
along the rest. Here a weight matrix moves by `(E[G G^T])^(-1/2) M`, where `M` is the momentum of
its gradient `G`, scaled to the size of a typical step of Adam. Other weights get Adam.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

MOMENTUM, DECAY = 0.9, 0.95
STATISTICS_PERIOD, ROOT_PERIOD = 5, 100  # In steps. Each would cost more than a step does.
DAMPING = 1e-3  # As a share of the mean eigenvalue.
ROOT_ITERATIONS = 20  # Enough for the least eigenvalue that the damping and `MOST_INPUTS` allow.
STEP_SIZE = 0.25  # The root mean square of Adam's steps on noisy gradients, over its rate.
MOST_INPUTS = 512


class ShampooState(NamedTuple):
    step: Int[Array, ""]
    momentum: Any
    statistics: Any
    roots: Any


def shampoo(learning_rate: ArrayLike, weight_decay: float = 0.0) -> optax.GradientTransformation:
    directions = optax.partition(
        {True: optax.GradientTransformation(_start, _update), False: optax.scale_by_adam()},
        lambda weights: jax.tree.map_with_path(_is_preconditioned, weights),
    )
    return optax.chain(
        directions,
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def _is_preconditioned(path: jax.tree_util.KeyPath[Any], weight: Array) -> bool:
    """With few outputs, a gradient says too little about the inputs' covariance. An ensemble's
    biases look like a matrix, but its rows must not be mixed.
    """
    if weight.ndim not in (2, 3) or jax.tree_util.keystr(path).endswith("bias"):
        return False
    inputs, outputs = weight.shape[-2:]
    return outputs >= 16 and 0 < inputs <= min(4 * outputs, MOST_INPUTS)


def _start(weights: Any) -> ShampooState:
    squares = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], x.shape[-2])), weights)
    return ShampooState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(weights), squares, squares)


def _update(gradients: Any, state: ShampooState, weights: Any = None) -> tuple[Any, ShampooState]:
    count = state.step
    momentum = optax.incremental_update(gradients, state.momentum, 1 - MOMENTUM)

    def refreshed() -> tuple[Any, Any]:
        statistics = jax.tree.map(
            lambda x, g: DECAY * x + _product(g, g.mT), state.statistics, gradients
        )
        due = count % jnp.where(count < ROOT_PERIOD, 2 * STATISTICS_PERIOD, ROOT_PERIOD) == 0
        return statistics, jax.lax.cond(
            due, lambda: jax.tree.map(_inverse_root, statistics), lambda: state.roots
        )

    statistics, roots = jax.lax.cond(
        count % STATISTICS_PERIOD == 0, refreshed, lambda: (state.statistics, state.roots)
    )
    steps = jax.tree.map(lambda root, x: STEP_SIZE * _normalized(root @ x), roots, momentum)
    return steps, ShampooState(count + 1, momentum, statistics, roots)


def _inverse_root(statistics: Float[Array, "*members n n"]) -> Float[Array, "*members n n"]:
    """Up to a factor, by the coupled Newton-Schulz iteration (Higham, 1997).

    Not by `eigh`: on a CPU, as many batched calls at once as there are threads wait for ever.
    """
    size = statistics.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(size), statistics.shape)
    trace = jnp.trace(statistics, axis1=-2, axis2=-1)[..., None, None]
    damped = statistics / (trace + 1e-36) + DAMPING / size * identity

    def refine(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        root, inverse = pair
        correction = (3 * identity - _product(inverse, root)) / 2
        return _product(root, correction), _product(correction, inverse)

    pair: tuple[Array, Array] = jax.lax.fori_loop(0, ROOT_ITERATIONS, refine, (damped, identity))
    return pair[1]


def _product(x: Array, y: Array) -> Array:
    """A GPU's usual rounding would be larger than the damping."""
    return jnp.matmul(x, y, precision="highest")


def _normalized(x: Float[Array, "*members n m"]) -> Float[Array, "*members n m"]:
    return x * jax.lax.rsqrt((x**2).mean((-2, -1), keepdims=True) + 1e-36)
