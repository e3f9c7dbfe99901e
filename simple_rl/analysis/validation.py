"""The numbers of a report."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from simple_rl.analysis.trained_model import Replayed, TrainedModel
from simple_rl.core.errors import UsageError
from simple_rl.spaces.layouts import frame_of, vector_of

RESAMPLES = 2000
HORIZON, STARTS, FRAME_STARTS, COPIES = 20, 128, 32, 5

Curves = tuple[NDArray[Any], NDArray[Any]]  # Each is [horizon].


def interquartile_mean(values: NDArray[Any]) -> NDArray[np.float64]:
    """Along the last axis, without the lowest and the highest quarter, rounded down."""
    count = values.shape[-1]
    return np.asarray(np.sort(values)[..., count // 4 : count - count // 4].mean(-1))


def with_interval(values: list[float]) -> tuple[float, float, float]:
    """The interquartile mean, and the ends of its 95% percentile bootstrap interval."""
    resampled = np.random.default_rng(0).choice(values, (RESAMPLES, len(values)))
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return float(interquartile_mean(np.array(values))), float(low), float(high)


def error_by_horizon(world: TrainedModel) -> dict[str, Curves]:
    """Root mean square error of the mean dream, and of saying that nothing changes.

    The curves are of the "images" and of the "numbers", as far as an observation has them.

    Real entries count in standard deviations of the data, and pixels in their full range. A wrong
    class counts 1. Only held-out steps count, so the curves end where a held-out block does.
    """
    pool = world.buffer.held_out
    if not pool.size:
        raise UsageError("no step is held out yet")
    rows = np.asarray(pool.rows[: int(pool.size)])
    layout = world.codecs.observation.layout
    starts, copies = (FRAME_STARTS, 1) if layout.frame else (STARTS, COPIES)
    rows = rows[:: -(-len(rows) // starts)]
    # Always as many, so that runs of one kind share the compiled code.
    replayed = world.replayed(np.resize(rows, starts), HORIZON, copies)
    replayed, curves = jax.tree.map(lambda x: x[: len(rows)], replayed), {}
    if frame := layout.frame:
        pixels = replayed.part(frame_of).part(lambda x: x.reshape(*x.shape[:-3], -1).astype("f"))
        curves["images"] = _errors(pixels, np.full(np.prod(frame[:3]), frame.levels - 1.0))
    if layout.size:
        deviation = world.replay.statistics().observations.deviation
        curves["numbers"] = _errors(replayed.part(vector_of), deviation)
    return curves


def _errors(replayed: Replayed, deviation: NDArray[Any]) -> Curves:
    reals, truth, counts = len(deviation), replayed.observations, replayed.held_out.sum(0)

    def error(guesses: NDArray[Any]) -> NDArray[Any]:
        distance = (guesses.mean(1) - truth)[..., :reals] / np.where(deviation > 0, deviation, 1)
        wrong = (guesses != truth[:, None])[..., reals:].mean(1)
        squares = np.concatenate([distance**2, wrong], axis=-1).mean(-1) * replayed.held_out
        return np.asarray(np.sqrt(squares.sum(0)[counts > 0] / counts[counts > 0]))

    return error(replayed.dreamed_observations), error(replayed.start[:, None, None])
