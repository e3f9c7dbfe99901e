"""Model-based off-policy evaluation: the policy drives ensemble members that it never trained in.

Each window is a counterfactual dream, with the logged setpoints, disturbances and noise. So the log
shows what its controller made of the very same task.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from simple_rl.agents import counterfactual
from simple_rl.agents.rollout import ClosedLoop, rollout
from simple_rl.analysis.trained_model import TrainedModel, evenly
from simple_rl.models.simulator import Simulator
from simple_rl.policies.distributions import Noise
from simple_rl.policies.policy import Policy
from simple_rl.storage import trees
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled

# Windows, and their steps. Over long ones a model drifts; but within short ones a policy could pay
# its bill with what the plant had stored, as heat in a wall.
TRACKING, OTHERWISE = (144, 160), (48, 480)
GAINS = np.array([1.0, 0.75, 1.33], np.float32)  # The model's, and those it may be mistaken for.
# Of the expected gain. The members share an error, which grows as the policy departs from the log.
SHARED_ERROR = 0.25
EDGE = 0.05  # Of its logged range: how far a value may pass that and still count as inside.


class Estimate(NamedTuple):
    """Rewards are for each step, and shares are of the steps."""

    logged: float
    expected: float
    low: float
    high: float
    cloned: float | None  # What the logged controller's clone earns, which has no test signal.
    passed: dict[str, tuple[float, float]]  # By limited name: the policy's share, and the log's.
    outside: dict[str, tuple[float, float, float]]  # By name: a share, and the logged range.


def estimate(world: TrainedModel, policy: Policy) -> Estimate | None:
    """None if the model holds no members out."""
    model = world.simulator.model.held_out_members()
    if model is None or world.log is None:
        return None
    simulator, (seeing, acting) = dataclasses.replace(world.simulator, model=model), world.codecs
    table, steps = jax.device_get(world.data.buffer.table), world.data.buffer.steps.all()
    windows, length = TRACKING if world.settings.log.track else OTHERWISE
    starts = steps[table.age[steps] % length == 0]
    rows, ahead = np.resize(evenly(starts, min(len(starts), windows)), windows), np.arange(length)
    counts = (ahead[:, None] < table.remaining[rows]) & (np.arange(windows) < len(starts))
    at = rows + ahead[:, None] * counts
    if table.missing is not None:  # Nobody knows what a step earned whose reading failed.
        counts &= ~table.missing[at + 1][..., ~seeing.layout.is_given].all(-1)

    def driven(policy: Policy) -> list[NDArray[Any]]:
        with devices.single_precision():
            found = compiled("estimate", _drive, length)(simulator, policy, rows)
        return [np.asarray(x)[counts] for x in found]

    (rewards, seen, taken), logged = driven(policy), table.rewards[at[counts]]
    by_plant = rewards.mean(0)
    spread = 2 * by_plant[0].std() + 2 * _standard_error(rewards[:, 0].mean(-1), at[counts])
    expected, means = by_plant[0].mean(), by_plant.mean(-1)
    sides = np.array([expected - means.min(), means.max() - expected]) + spread
    below, above = np.hypot(sides, SHARED_ERROR * (expected - logged.mean()))
    cloned = None
    if world.clone_weights:
        cloned = float(driven(trees.from_arrays(policy, world.clone_weights))[0][:, 0].mean())

    def past_limits(observations: NDArray[Any], dimension: int) -> float:
        low, high = seeing.layout.limit_arrays.at(observations)
        return float(((observations < low) | (observations > high))[..., dimension].mean())

    names, real = world.log["observations"], table.observations[at[counts] + 1]
    passed = {
        names[n]: (past_limits(seen, n), past_limits(real, n)) for n, *_ in seeing.layout.limits
    }
    units, outside = acting.filter().decode, dict[str, Any]()
    ours = np.concatenate([seen, units(taken)], axis=-1)
    known = np.concatenate([table.observations[steps], units(table.actions[steps])], axis=-1)
    for n, name in enumerate([*names, *world.log["actions"]]):
        least, most = known[:, n].min(), known[:, n].max()
        excess = np.maximum(least - ours[..., n], ours[..., n] - most)
        if (beyond := np.mean(excess > EDGE * (most - least))) and n not in seeing.layout.given:
            outside[name] = float(beyond), float(least), float(most)
    figures = logged.mean(), expected, expected - below, expected + above
    return Estimate(*map(float, figures), cloned, passed, outside)  # type: ignore[arg-type, call-arg]


def _standard_error(values: NDArray[Any], rows: NDArray[Any], batches: int = 8) -> float:
    """Of the mean, by batch means, since neighbouring steps are no further evidence."""
    means = [x.mean() for x in np.array_split(values[np.argsort(rows)], batches)]
    return float(np.std(means, ddof=1) / np.sqrt(batches))


def _drive(
    length: int, simulator: Simulator, policy: Policy, rows: Int[Array, " windows"]
) -> tuple[Array, Array, Array]:
    """Rewards, [steps, windows, gains, members]; and the steps at the first gain."""
    shape = len(rows), len(GAINS), simulator.members
    rows = jnp.repeat(rows, shape[1] * shape[2])
    gain = jnp.broadcast_to(GAINS[:, None], shape).reshape(-1, 1)
    real = counterfactual.real_steps(simulator, rows, length, devices.key_at(0))
    step = functools.partial(counterfactual.replayed_step, simulator, gain=gain)
    start, noise = (
        ClosedLoop.at(simulator, policy, rows),
        Noise.none(policy.layout, length, len(rows)),
    )
    _, (decisions, steps) = rollout(policy, step, start, noise, real)
    found = steps.reward, steps.observation, decisions.action
    rewards, seen, taken = (x.reshape(length, *shape, *x.shape[2:]) for x in found)
    return rewards, seen[:, :, 0], taken[:, :, 0]
