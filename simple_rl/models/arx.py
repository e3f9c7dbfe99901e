"""An ARX model, `y[t] = sum_k A_k y[t-k] + B_k u[t-k] + c`, fitted by least squares.

A log's model is validated against it, and `Recurrent` falls back on it where a log is poor.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from simple_rl.nets.layers import parameter
from simple_rl.trainer.tasks import Frozen

ORDERS = (1, 2, 3, 5, 7, 10, 15, 20)
# For a slow plant and noisy sensors: means over stretches of the past, which end so many rows back.
AVERAGED_LAGS = (((3, 20), (6, 20)), ((2, 8, 20), (4, 10, 20)))
MOST_WEIGHTS = 600  # For one reading.
REACH = 10.0  # In standard deviations. It keeps an integrating or unstable fit bounded.

Lags = tuple[tuple[int, ...], tuple[int, ...]]  # Of the readings, and of the inputs.
Outputs = Float[Array, "*batch rows outputs"]
Inputs = Float[Array, "*batch rows inputs"]


class Regressors(NamedTuple):
    """Normalised rows on the host, in the order of time. A NaN is unknown, and never counts."""

    past: NDArray[Any]  # [windows, rows, outputs]
    inputs: NDArray[Any]  # [windows, rows + steps - 1, inputs]
    following: NDArray[Any]  # [windows, steps, outputs]

    def where(self, chosen: NDArray[np.bool_]) -> "Regressors":
        return Regressors(*(x[chosen] for x in self))


class ARX(Frozen):
    """The weights of the oldest rows are zero where the order is lower. Under `vmap`, a stack."""

    own: Float[Array, "rows outputs outputs"]
    driven: Float[Array, "rows inputs outputs"]
    constant: Float[Array, " outputs"]

    @classmethod
    def blank(cls, members: int, rows: int, outputs: int, inputs: int) -> Self:
        shapes = (rows, outputs, outputs), (rows, inputs, outputs), (outputs,)
        return cls(*(parameter(np.zeros((members, *shape))) for shape in shapes))

    @classmethod
    def fitted(cls, steps: Regressors, lags: Lags) -> Self:
        count, rows, width = steps.past.shape
        means = [_means(ends, rows) for ends in lags]
        parts = []
        for mean, values in zip(means, steps, strict=False):
            used = np.flatnonzero(mean.any(0))  # An unknown value in another row does no harm.
            parts.append((mean[:, used] @ values[:, used]).reshape(count, -1))
        regressors = np.c_[*parts, np.ones(count)]
        known = np.isfinite(regressors).all(1) & np.isfinite(steps.following[:, 0]).all(1)
        weights = np.linalg.lstsq(regressors[known], steps.following[known, 0], rcond=1e-5)[0]
        *both, [constant] = np.split(weights, np.cumsum([part.shape[1] for part in parts]))
        own, driven = (
            np.tensordot(x, y.reshape(len(x), -1, width), (0, 0))
            for x, y in zip(means, both, strict=True)
        )
        return cls(*map(parameter, (own, driven, constant)))

    def run(self, past: Outputs, inputs: Inputs) -> Outputs:
        """A free run, as far as the inputs go: those of the past's rows, and later ones."""
        (rows, width), steps = past.shape[-2:], inputs.shape[-2] + 1 - past.shape[-2]
        lagged = jnp.concatenate([inputs[..., lag : lag + steps, :] for lag in range(rows)], -1)
        forced = lagged @ jax.lax.collapse(self.driven, 0, 2) + self.constant

        def step(window: Array, forcing: Array) -> tuple[Array, Array]:
            new = jnp.clip(window @ jax.lax.collapse(self.own, 0, 2) + forcing, -REACH, REACH)
            return jnp.concatenate([window[..., width:], new], axis=-1), new

        first = jax.lax.collapse(past, past.ndim - 2)
        return jnp.moveaxis(jax.lax.scan(step, first, jnp.moveaxis(forced, -2, 0))[1], 0, -2)

    @property
    def is_stable(self) -> bool:
        """By the eigenvalues of its companion matrix. An integrator counts as stable."""
        rows, width = self.own.shape[:2]
        shift = np.eye(rows * width, (rows - 1) * width, -width)
        companion = np.c_[shift, self.own.reshape(-1, width)]
        return bool(np.abs(np.linalg.eigvals(companion)).max() <= 1 + 1e-4)

    def errors(self, windows: Regressors) -> NDArray[Any]:
        """Of its free runs: [windows, steps, outputs]."""
        return np.asarray(_run(self, windows.past, windows.inputs) - windows.following)


_run = jax.jit(ARX.run)


def _means(ends: tuple[int, ...], rows: int) -> NDArray[np.float64]:
    """[stretches, rows]: the weights that take the mean of each."""
    back, edges = np.arange(rows, 0, -1), np.array([0, *ends])[:, None]
    within = (edges[:-1] < back) & (back <= edges[1:])
    return np.asarray(within / np.maximum(within.sum(1, keepdims=True), 1))


def orders(steps: Regressors) -> Iterator[Lags]:
    """Those that so many examples can bear."""
    (count, rows, outputs), inputs = steps.past.shape, steps.inputs.shape[2]
    bearable = min(count / 4, MOST_WEIGHTS) / (outputs + inputs)
    for order in (order for order in ORDERS if order == 1 or order <= min(rows, bearable)):
        yield (each := tuple(range(1, order + 1))), each


def rms(errors: NDArray[Any]) -> NDArray[np.float64]:
    """The root mean square of each output's known errors."""
    known = np.isfinite(errors)
    return np.asarray(
        np.sqrt((np.where(known, errors, 0) ** 2).sum((0, 1)) / np.maximum(known.sum((0, 1)), 1))
    )


def cross_validated(steps: Regressors, windows: Regressors, folds: int) -> tuple[ARX, Any, Any]:
    """A stack of models, each blind to one stretch of the log, of the order that runs best there.

    Also gives their errors where they were not blind, and the generalisation gap: how many times
    larger those are where they were.
    """

    def fold(of: Regressors) -> NDArray[np.int64]:
        return np.arange(len(of.past)) * folds // len(of.past)

    tried = []
    for lags in [*orders(steps), *AVERAGED_LAGS]:
        blind = (steps.where((fold(steps) != n) | (folds == 1)) for n in range(folds))
        models = [ARX.fitted(each, lags) for each in blind]
        errors = np.array([model.errors(windows) for model in models])
        unseen, seen = (
            rms(errors[(fold(windows) + n) % folds, np.arange(len(windows.past))])
            for n in (0, folds // 2)
        )
        tried.append((np.log(unseen + 1e-9).sum(), models, seen, unseen))
    _, models, seen, unseen = min(tried, key=lambda each: each[0])
    generalization_gap = np.maximum(unseen / (seen + 1e-9), 1)
    return jax.tree.map(lambda *x: np.stack(x), *models), seen, generalization_gap
