"""The numbers and verdicts of a report."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simple_rl.pipeline.inspecting import TrainedWorld
from simple_rl.process.errors import UsageError
from simple_rl.storage.metrics import Row

RESAMPLES = 2000
HORIZON, STARTS, FRAME_STARTS, COPIES = 20, 128, 32, 5
RECENT_EPOCHS = 3
EXPLOITED_GAP = 0.25  # As a share of the range of all the run's returns.


def interquartile_mean(values: NDArray[Any]) -> NDArray[np.float64]:
    """Along the last axis, without the lowest and the highest quarter, rounded down."""
    count = values.shape[-1]
    return np.asarray(np.sort(values)[..., count // 4 : count - count // 4].mean(-1))


def with_interval(values: list[float]) -> tuple[float, float, float]:
    """The interquartile mean, and the ends of its 95% percentile bootstrap interval."""
    resampled = np.random.default_rng(0).choice(values, (RESAMPLES, len(values)))
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return float(interquartile_mean(np.array(values))), float(low), float(high)


def series(rows: list[Row], mode: str, name: str, against: str = "epoch") -> dict[int, float]:
    return {row[against]: row[name] for row in rows if row["mode"] == mode and name in row}


def real_returns(rows: list[Row], name: str = "return") -> dict[int, float]:
    """Of each epoch's policy: the next collection samples as dreams do; else its evaluation.

    Where the epoch's end cut a long episode, those that did end are no fair sample.
    """
    collected = {
        row["epoch"] - 1: row[name]
        for row in rows
        if row["mode"] == "collect" and row["epoch"] and name in row
        if row["steps_in_cut_episodes"] <= row["steps"] / (row["episodes"] + 1)
    }
    return dict(sorted((series(rows, "eval", name) | collected).items()))


class Verdict(NamedTuple):
    exploiting: bool
    text: str


def verdict(rows: list[Row], name: str = "return") -> Verdict:
    """`name` is that of the real returns that are in the dreams' units."""
    dreamed, real = series(rows, "policy", "dreamed_return"), real_returns(rows, name)
    epochs = [epoch for epoch in sorted(dreamed)[-RECENT_EPOCHS:] if epoch in real]
    if not epochs:
        return Verdict(False, "There are no recent dreamed and real returns to compare.")
    believed, got = (float(np.mean([x[epoch] for epoch in epochs])) for x in (dreamed, real))
    seen = [*dreamed.values(), *real.values(), *series(rows, "collect", name).values()]
    margin = max(EXPLOITED_GAP * (max(seen) - min(seen)), 0.1 * abs(got))
    figures = f"lately it has scored {believed:.4g} in dreams and {got:.4g} in the real env"
    if believed - got > margin:
        return Verdict(
            True,
            f"The policy is exploiting the model: {figures}. It relies on something that the "
            "model gets wrong. Collect more real steps, or raise Dreams.penalty.",
        )
    if got - believed > margin:
        return Verdict(False, f"The model underrates the policy: {figures}.")
    return Verdict(False, f"Dreams and the real env agree on the policy: {figures}.")


def error_by_horizon(world: TrainedWorld) -> tuple[NDArray[Any], NDArray[Any]]:
    """Root mean square error of the mean dream, and of saying that nothing changes: [horizon].

    Real entries count in standard deviations of the data, and pixels in their full range. A wrong
    class counts 1. Only held-out steps count, so the curves end where a held-out block does.
    """
    pool = world.buffer.held_out
    if not pool.size:
        raise UsageError("no step is held out yet")
    rows = np.asarray(pool.rows[: int(pool.size)])
    frame = world.codecs.observation.layout.frame
    starts, copies = (FRAME_STARTS, 1) if frame else (STARTS, COPIES)
    replayed = world.replayed(rows[:: -(-len(rows) // starts)], HORIZON, copies)
    deviation = world.replay.statistics().observations.deviation
    if frame:
        deviation = np.full(np.prod(frame[:3]), frame.levels - 1.0)
        flat = {
            name: x.reshape(*x.shape[:-3], -1).astype(np.float32)
            for name in ("start", "observations", "dreamed_observations")
            for x in [getattr(replayed, name)]
        }
        replayed = replayed._replace(**flat)
    reals, truth, counts = len(deviation), replayed.observations, replayed.held_out.sum(0)

    def error(guesses: NDArray[Any]) -> NDArray[Any]:
        distance = (guesses.mean(1) - truth)[..., :reals] / np.where(deviation > 0, deviation, 1)
        wrong = (guesses != truth[:, None])[..., reals:].mean(1)
        squares = np.concatenate([distance**2, wrong], axis=-1).mean(-1) * replayed.held_out
        return np.asarray(np.sqrt(squares.sum(0)[counts > 0] / counts[counts > 0]))

    return error(replayed.dreamed_observations), error(replayed.start[:, None, None])
