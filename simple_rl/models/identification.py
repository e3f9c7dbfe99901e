"""What `NARX` takes from the data in closed form: its ARX part, and what kind of data it is."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from simple_rl.data.batches import Buffer, Table
from simple_rl.nets import predictor
from simple_rl.nets.lags import LaggedFeatures
from simple_rl.nets.layers import Linear, parameter
from simple_rl.nets.predictor import LeastSquares
from simple_rl.trainer.compiling import compiled

ROWS, STRETCHES, FOLDS, RIDGE = 8192, 16, 4, 1e-3
SLOW = 0.98  # The moving averages are used if they leave less than this share of the squared error.
LARGEST_CHANGE = 8  # In typical changes. A step with a larger one weighs less.
FEEDBACK = 0.025  # The share of an action's innovations that the readings explain under feedback.
FEWEST_MOVES = 10  # A network would memorise a log of fewer, as of a few bump tests.


def least_squares(
    features: LaggedFeatures, buffer: Buffer, history: int, members: int
) -> list[LeastSquares]:
    """Each member weighs the stretches of the data anew: the Bayesian bootstrap (Rubin, 1981)."""
    rows = buffer.training.all()
    count = min(len(rows), ROWS)
    rows = np.resize(rows[np.linspace(0, len(rows) - 1, count).astype(int)], ROWS)
    regression = compiled("regression", _regression, history)
    found = zip(*(regression(features, buffer.table, x) for x in np.split(rows, 16)), strict=True)
    inputs, is_average, changes, moves, own, seen = (
        np.concatenate(x, dtype=float)[:count] for x in found
    )
    layout = features.layouts.observation
    changes *= (predicted := ~layout.is_given[layout.dynamic])
    known = ~np.isnan(changes) & np.isfinite(changes).any(0)
    robust = known / np.maximum(np.abs(np.nan_to_num(changes)) / LARGEST_CHANGE, 1)
    is_fed_back = bool(layout.tracks) or _explained(moves, own, seen) > FEEDBACK
    lags_alone = inputs * (1 - is_average)
    errors = [_cross_validated(x, changes, robust) for x in (inputs, lags_alone)]
    # Without feedback it runs free, and averages that follow a disturbance would lead it astray.
    is_slow = is_fed_back and np.log(errors[0] / errors[1]).sum() < predicted.sum() * np.log(SLOW)
    inputs = inputs if is_slow else lags_alone
    kinds = [parameter(x) for x in (is_fed_back, _count(moves) >= FEWEST_MOVES, is_slow)]

    def fit(weights: NDArray[Any]) -> LeastSquares:
        columns = zip(np.nan_to_num(changes).T, (robust * weights[:, None]).T, strict=True)
        solution = np.column_stack([_ridge(inputs, *each) for each in columns])
        residuals = np.nan_to_num(changes - inputs @ solution)
        noise = 1.25 * np.abs(residuals).sum(0) / np.maximum(known.sum(0), 1)
        arx = Linear(parameter(solution[1:]), parameter(solution[0]))
        return LeastSquares(arx, parameter(noise), *kinds)

    stretch = np.arange(count) * STRETCHES // count
    return [fit(x[stretch]) for x in np.random.default_rng(0).gamma(2, 0.5, (members, STRETCHES))]


def _ridge(inputs: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    weighted = inputs.T * weights
    gram = weighted @ inputs + RIDGE * max(weights.sum(), 1) * np.eye(inputs.shape[1])
    return np.linalg.solve(gram, weighted @ targets)


def _cross_validated(
    inputs: NDArray[Any], changes: NDArray[Any], weights: NDArray[Any]
) -> NDArray[Any]:
    """The squared error in each reading, on stretches that were left out in turn."""
    fold, errors = np.arange(len(inputs)) * FOLDS // len(inputs), []
    for change, weight in zip(np.nan_to_num(changes).T, weights.T, strict=True):
        fits = np.array([_ridge(inputs, change, weight * (fold != n)) for n in range(FOLDS)])
        errors.append(weight @ (change - (inputs * fits[fold]).sum(1)) ** 2 + 1e-12)
    return np.array(errors)


def _explained(moves: NDArray[Any], own: NDArray[Any], seen: NDArray[Any]) -> float:
    """Granger's test: by how much the readings help to predict any action, beyond its own past."""

    def left(inputs: NDArray[Any]) -> NDArray[Any]:
        residuals = moves - inputs @ np.linalg.lstsq(inputs, moves)[0]
        return np.asarray((residuals**2).sum(0) / max(len(inputs) - inputs.shape[1], 1) + 1e-12)

    return float((1 - left(np.c_[own, seen]) / left(own)).max())


def _count(moves: NDArray[Any]) -> float:
    """The effective number of moves, of the action that has most."""
    return float((np.abs(moves).sum(0) ** 2 / ((moves**2).sum(0) + 1e-30)).max())


def _regression(
    history: int, features: LaggedFeatures, table: Table, rows: Int[Array, " rows"]
) -> tuple[Array, ...]:
    """The inputs, which of them are averages, and the changes.

    Then each move, and what came before it: the actions, and the readings.
    """
    batch, dynamic = table.batch(rows, history, masked=True), features.layouts.observation.dynamic
    state, ones = predictor.first_state(features, batch.history), jnp.ones((len(rows), 1))
    actions = predictor.actions_until(state, batch.actions[:, 0])
    levels, past = predictor.regressors(features, state, actions, 1.0)
    changes = features.changes((batch.observations[:, 0] - batch.history.observation)[:, dynamic])
    own = features.actions(actions[:, -2]), features.moves(actions[:, :-1]), ones
    seen = levels[:, : len(dynamic)], features.trends(state.readings)
    inputs = jnp.concatenate([ones, levels, past], axis=-1)
    first_average = inputs.shape[1] - state.averages[0].size
    return (
        inputs,
        jnp.broadcast_to(jnp.arange(inputs.shape[1]) >= first_average, inputs.shape),
        changes,
        (actions[:, -1] - actions[:, -2]) * features.actions.inverse,
        *(jnp.concatenate(x, axis=-1) for x in (own, seen)),
    )
