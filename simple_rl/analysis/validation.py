"""The one validation of a model: open-loop forecasts of held-out steps, beside simple baselines."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from simple_rl.analysis.linear_baseline import stable_linear
from simple_rl.analysis.trained_model import TrainedModel, evenly
from simple_rl.data.split import LONGEST_BLOCK, HeldOut
from simple_rl.models.model import BAND
from simple_rl.spaces.layouts import frame_of, vector_of

STRETCHES = 4  # The longest held-out ones, which are run whole.
STARTS, FRAME_STARTS, SAMPLES, LONGEST_OF_FRAMES = 124, 28, 5, 20

Runs = Float[np.ndarray, "runs steps size"]
Curve = Float[np.ndarray, " steps"]


class Validation(NamedTuple):
    """Of the flat observation, in its own units. What is not known or not held out is NaN."""

    stretches: int  # So many runs come first that each cover a whole stretch.
    real: Runs
    mean: Runs
    margin: Runs  # From the mean to either edge of the 90% band.
    linear: Runs | None
    unchanged: Runs  # The persistence forecast, "nothing changes".
    # By horizon, of the "numbers" and the "images": the model's error, and that of `unchanged`.
    curves: dict[str, tuple[Curve, Curve]]

    def by_horizon(self, guesses: Runs) -> Float[np.ndarray, "steps size"]:
        return _rms((guesses - self.real[..., : guesses.shape[-1]]) ** 2)

    def error(self, guesses: Runs) -> Float[np.ndarray, " size"]:
        return np.asarray(np.sqrt((self.by_horizon(guesses) ** 2).mean(0)))


def validate(world: TrainedModel) -> Validation | None:
    """None while no step is held out.

    In the curves, a continuous dimension counts in the data's standard deviations, and a pixel in
    its full range. A wrong discrete value counts 1, and what is given does not count.
    """
    rows, layout = world.data.buffer.held_out.all(), world.simulator.layout
    if not len(rows):
        return None
    stretches = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    longest = sorted(stretches, key=len, reverse=True)[:STRETCHES]
    count, samples, steps = (
        (FRAME_STARTS, 1, LONGEST_OF_FRAMES) if layout.frame else (STARTS, SAMPLES, LONGEST_BLOCK)
    )
    starts = np.r_[sorted(x[0] for x in longest), evenly(rows, count + STRETCHES - len(longest))]
    steps = min(max(len(longest[0]), HeldOut.block or 0), steps)
    real, found = world.replayed(starts, steps, samples)
    table = jax.device_get(world.data.buffer.table._replace(observations=None))
    path = table.order[table.position[starts, None] + np.arange(steps) * real.mask]
    counts = np.where(np.cumprod(real.mask & table.held_out[path], axis=1), 1, np.nan)[..., None]
    first = jax.tree.map(
        lambda x: np.asarray(x)[starts, None], world.data.buffer.table.observations
    )
    runs = real.observations, found.mean, first, found.deviation
    curves: dict[str, Any] = {}

    if layout.frame:
        truth, *guesses = (frame_of(x) / (layout.frame.levels - 1.0) for x in runs[:3])
        errors = (((x - truth) ** 2).mean((2, 3, 4))[..., None] * counts for x in guesses)
        curves["images"] = tuple(_rms(x)[:, 0] for x in errors)
    truth, mean, unchanged, deviation = (vector_of(x) if layout.size else counts for x in runs)
    if layout.size and not layout.is_given.all():
        spread = world.data.replay.statistics().observations.deviation
        scale = np.pad(np.where(spread > 0, spread, 1), (0, len(layout.classes)), constant_values=1)
        most = np.where(np.arange(layout.size) < layout.reals, np.inf, 1)
        errors = (np.minimum(((x - truth) / scale) ** 2, most) * counts for x in (mean, unchanged))
        curves["numbers"] = tuple(
            np.sqrt((_rms(x)[:, ~layout.is_given] ** 2).mean(1)) for x in errors
        )
    linear = stable_linear(world, real) if world.log and not layout.classes else None
    return Validation(
        len(longest), truth * counts, mean, BAND * deviation, linear, unchanged, curves
    )


def _rms(squares: Runs) -> Float[np.ndarray, "steps size"]:
    """Over the runs, as far ahead as a tenth of them go."""
    counts = np.isfinite(squares).sum(0)
    steps = max(int((counts.max(-1) >= max(counts.max() / 10, 1)).sum()), 1)
    return np.asarray(np.sqrt(np.nansum(squares, 0) / np.maximum(counts, 1))[:steps])
