"""Model-based off-policy evaluation: the policy drives ensemble members that it never trained in.

Each window has the logged setpoints and given columns, so the log shows what its controller made
of the very same task.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from simple_rl.agents.randomization import PlantState, RandomizedPlant
from simple_rl.agents.rollout import ClosedLoop, rollout
from simple_rl.analysis.trained_model import TrainedModel, evenly
from simple_rl.models.model import members_of
from simple_rl.models.simulator import Simulator
from simple_rl.nets.layers import Normalizer
from simple_rl.policies.distributions import Noise
from simple_rl.policies.policy import Policy
from simple_rl.spaces.action_filter import FREE
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled

WINDOWS, STEPS = 48, 240
# The gain, and whether it acts a step late: the model, and two plants that it may be mistaken for.
VARIANTS = np.array([(1.0, False), (0.8, False), (1.25, True)], np.float32)
EDGE = 0.05  # Of its logged range: how far a value may pass that and still count as inside.


class Estimate(NamedTuple):
    """Rewards are for each step, and shares are of the steps."""

    logged: float
    expected: float
    low: float
    high: float
    passed: dict[str, tuple[float, float]]  # By limited name: the policy's share, and the log's.
    outside: dict[str, tuple[float, float, float]]  # By name: a share, and the logged range.


def estimate(world: TrainedModel, policy: Policy) -> Estimate | None:
    """None if the model holds no members out."""
    model = world.simulator.model.held_out_members()
    if model is None or world.log is None:
        return None
    table, steps = jax.device_get(world.data.buffer.table), world.data.buffer.steps.all()
    remaining = table.remaining[steps]
    rows = evenly(steps[remaining >= min(STEPS, np.median(remaining))], WINDOWS)
    members = members_of(getattr(model, "settings", world.settings.model))
    plant = world.data.simulator(model), Normalizer.of(world.data.replay.statistics().actions)
    with devices.single_precision():
        rewards, seen, taken = map(
            np.asarray, compiled("estimate", _drive, members)(*plant, policy, rows)
        )
    ahead = np.arange(STEPS)[:, None]
    counts = ahead < table.remaining[rows]
    at = rows + ahead * counts

    def mean(values: NDArray[Any]) -> Any:
        """[steps, windows, ...] to [windows, ...]."""
        weights = counts.reshape(*counts.shape, *[1] * (values.ndim - 2))
        return (values * weights).sum(0) / weights.sum(0)

    logged, ours = mean(table.rewards[at]), mean(rewards)
    by_plant, gains = ours.mean(0), ours[:, 0].mean(-1) - logged
    # Windows that overlap are no further evidence.
    chance = 2 * gains.std() / np.sqrt(min(WINDOWS, max(len(steps) / counts.sum(0).mean(), 1)))
    spread = 2 * by_plant[0].std() + chance
    low, high = by_plant.mean(-1).min() - spread, by_plant.mean(-1).max() + spread

    def share(values: NDArray[Any], low: float, high: float) -> float:
        return float(mean((values < low) | (values > high)).mean())

    (seeing, acting), names = world.codecs, world.log["observations"]
    passed = {
        names[n]: (share(seen[..., n], *ends), share(table.observations[at + 1, n], *ends))
        for n, *ends in seeing.layout.limits
    }
    units, outside = acting.filter().decode, dict[str, Any]()
    ours = np.concatenate([seen, units(taken)], axis=-1)
    known = np.concatenate([table.observations[steps], units(table.actions[steps])], axis=-1)
    for n, name in enumerate([*names, *world.log["actions"]]):
        ends = np.array([known[:, n].min(), known[:, n].max()])
        beyond = share(ours[..., n], *(ends + EDGE * np.ptp(ends) * np.array([-1, 1])))
        if beyond and n not in seeing.layout.given:
            outside[name] = beyond, *ends.tolist()
    return Estimate(float(logged.mean()), float(by_plant[0].mean()), low, high, passed, outside)


def _drive(
    members: int,
    simulator: Simulator,
    scale: Normalizer,
    policy: Policy,
    rows: Int[Array, " windows"],
) -> tuple[Array, Array, Array]:
    """Rewards, [steps, windows, variants, members]; and the first variant's steps."""
    shape = len(rows), len(VARIANTS), members
    rows = jnp.repeat(rows, shape[1] * shape[2])
    gain, late = jnp.broadcast_to(VARIANTS.T[:, None, :, None], (2, *shape)).reshape(2, -1, 1)
    dream, carry = ClosedLoop.at(simulator, policy, rows)
    previous = simulator.buffer.table.history(rows, 2, masked=True).actions[:, 0]
    plant = PlantState(dream, jnp.nan_to_num(previous, nan=FREE), gain, 0 * gain, late > 0)
    noise = Noise.none(policy.layout, STEPS, len(rows))
    keys = jax.random.split(devices.key_at(0), STEPS)
    step = RandomizedPlant(simulator, scale).step
    _, (decisions, steps) = rollout(policy, step, ClosedLoop(plant, carry), noise, keys)
    found = steps.reward, steps.observation, decisions.action
    rewards, seen, taken = (x.reshape(STEPS, *shape, *x.shape[2:]) for x in found)
    return rewards, seen[:, :, 0], taken[:, :, 0]
