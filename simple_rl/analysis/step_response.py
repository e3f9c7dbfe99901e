"""A log's model, checked as a control engineer would: on held-out rows, and by step responses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.data.replay import LONGEST_BLOCK
from simple_rl.models.model import BAND
from simple_rl.models.recurrent import RecurrentModel
from simple_rl.nets.state_space import median
from simple_rl.run.imagination import Learned
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled

STRETCHES, STARTS, OPERATING_POINTS = 4, 60, 8
RESPONSE_STEPS = 400

Readings = NDArray[Any]  # The last axis is that of `Log.measured`.


class HeldOutRuns(NamedTuple):
    """[runs, steps, measured]. The first few are whole stretches. NaN where nothing is known."""

    rows: NDArray[np.int32]  # At which each begins.
    logged: Readings
    mean: Readings
    margin: Readings
    linear: Readings
    unchanged: Readings

    def by_horizon(self, guesses: Readings) -> Readings:
        """Root mean square errors, as far as a quarter of the runs go: [steps, measured]."""
        squares = (guesses - self.logged) ** 2
        counts = np.isfinite(squares).sum(0)
        steps = max(int((counts.max(-1) >= counts.max() / 4).sum()), 1)
        return np.asarray(np.sqrt(np.nansum(squares, 0) / np.maximum(counts, 1))[:steps])

    def error(self, guesses: Readings) -> Readings:
        return np.asarray(np.sqrt((self.by_horizon(guesses) ** 2).mean(0)))

    @property
    def coverage(self) -> Readings:
        inside = np.abs(self.mean - self.logged) <= self.margin
        return np.asarray(inside.sum((0, 1)) / np.maximum(np.isfinite(self.logged).sum((0, 1)), 1))


class FOPDT(NamedTuple):
    """A first-order lag with dead time, in rows."""

    gain: float
    dead_time: float
    time_constant: float

    @classmethod
    def fitted(cls, response: NDArray[Any]) -> "FOPDT":
        """By least squares. `response[0]` is one row after the step."""
        time = np.arange(1, len(response) + 1)
        delays = np.r_[np.arange(0, 20, 0.5), np.arange(20, len(response) / 2, 2)]
        constants = np.geomspace(0.2, 20 * len(response), 240)
        shapes = 1 - np.exp(-np.maximum(time - delays[:, None, None], 0) / constants[:, None])
        along, sizes = shapes @ response, (shapes**2).sum(-1)
        best = np.unravel_index(np.argmax(along**2 / sizes), sizes.shape)
        return cls(float((along / sizes)[best]), float(delays[best[0]]), float(constants[best[1]]))

    @property
    def settles(self) -> bool:
        return self.time_constant < RESPONSE_STEPS / 2


class Checks(NamedTuple):
    held_out: HeldOutRuns | None
    # To a step of one unit: [actions, members, steps, measured]. Zero for one that never moved.
    responses: NDArray[Any]
    spreads: tuple[NDArray[Any], Readings]  # The deviations of the logged actions and readings.


def checked(world: TrainedModel) -> Checks:
    (seeing, acting), log = world.codecs, world.settings.log
    measured = [seeing.entries([name])[0] for name in log.measured]
    actions = [acting.entries([name])[0] for name in log.actions]
    units, statistics = (
        np.array([field.scale for field in acting.fields]),
        world.replay.statistics(),
    )
    assert statistics.actions is not None
    rows = evenly(world.replay.step_rows(), OPERATING_POINTS)
    with devices.single_precision():
        responses = np.asarray(compiled("responses", _responses)(world.arrays, rows))
        held_out = _held_out(world, measured)
    responses = responses / np.where(units > 0, units, 1)[:, None, None, None]
    spreads = (
        (statistics.actions.deviation * units)[actions],
        statistics.observations.deviation[measured],
    )
    return Checks(held_out, responses[actions][..., measured], spreads)


def evenly(rows: NDArray[np.int32], count: int) -> NDArray[np.int32]:
    return np.asarray(rows[np.linspace(0, len(rows) - 1, count).astype(int)])


def _held_out(world: TrainedModel, measured: list[int]) -> HeldOutRuns | None:
    rows = np.asarray(world.buffer.held_out.rows)[: int(world.buffer.held_out.size)]
    if not len(rows):
        return None
    stretches = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    longest = sorted(stretches, key=len, reverse=True)[:STRETCHES]
    starts = np.r_[sorted(each[0] for each in longest), evenly(rows, STARTS)].astype(np.int32)
    run = compiled("held_out_runs", _held_out_runs, min(len(longest[0]), LONGEST_BLOCK))
    found = (np.asarray(x)[..., measured] for x in run(world.arrays, starts))
    return HeldOutRuns(starts[: len(longest)], *found)


def _held_out_runs(steps: int, learned: Learned, rows: Int[Array, " runs"]) -> Any:
    model, table = learned.model, learned.buffer.table
    assert isinstance(model, RecurrentModel)
    batch = table.batch(rows, model.settings.history, steps, masked=True)
    asked = batch.history, batch.actions, batch.observations
    run, linear = model.free_run(*asked), median(model.members_runs(*asked)[1])
    logged = jnp.where(jnp.cumprod(batch.mask, axis=1)[..., None], batch.observations, jnp.nan)
    return logged, run.mean, BAND * run.deviation, linear, table.observed(rows)[:, None]


def _responses(learned: Learned, rows: Int[Array, " points"]) -> Array:
    """From real states: a step toward the middle of the log, less what holding still would do."""
    model, table = learned.model, learned.buffer.table
    assert isinstance(model, RecurrentModel)
    history, held = table.history(rows, model.settings.history, masked=True), table.actions[rows]
    held = model.actions.restore(jnp.clip(model.actions(held), -1, 1))
    sizes = jnp.where(held > model.actions.mean, -0.5, 0.5) * model.actions.scale
    unknown = jnp.full((len(rows), RESPONSE_STEPS, table.observations.shape[1]), jnp.nan)

    def run(action: Array) -> Array:
        return model.members_runs(history, jnp.repeat(action[:, None], RESPONSE_STEPS, 1), unknown)[
            0
        ]

    runs = jax.lax.map(run, held + sizes * jnp.eye(held.shape[1] + 1, held.shape[1], -1)[:, None])
    inverse = jnp.where(sizes == 0, 0, 1 / sizes).T[:, None, :, None, None]
    return jnp.mean((runs[1:] - runs[0]) * inverse, axis=2)
