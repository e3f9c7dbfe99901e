"""A log's policy on trial: it drives members that it never trained in, through the log's own days.

Each window has the logged setpoints and given columns, so the log shows what its controller made
of the very same task.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from simple_rl.agents.backprop import ClosedLoop, Mismatch, close_loop
from simple_rl.analysis.step_response import evenly
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.models.recurrent import RecurrentModel
from simple_rl.policies.controller import ControllerNetwork
from simple_rl.run.imagination import Learned, World
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled

WINDOWS, STEPS = 48, 240
# The gain, and whether it acts a step late: the model, and two plants that it may be mistaken for.
VARIANTS = np.array([(1.0, False), (0.8, False), (1.25, True)], np.float32)
EDGE = 0.05  # Of its logged range: how far a value may pass that and still count as inside.


class Trial(NamedTuple):
    """Rewards are for each step, and shares are of the steps."""

    logged: float
    expected: float
    low: float
    high: float
    passed: dict[str, tuple[float, float]]  # By limited name: the policy's share, and the log's.
    outside: dict[str, tuple[float, float, float]]  # By name: a share, and the logged range.


def tried(world: TrainedModel, policy: ControllerNetwork) -> Trial:
    table, (seeing, acting) = world.buffer.table, world.codecs
    steps = world.replay.step_rows()
    remaining = np.asarray(table.remaining)[steps]
    rows = evenly(steps[remaining >= min(STEPS, np.median(remaining))], WINDOWS)
    with devices.single_precision():
        found = compiled("trial", _driven, world.recipe)(world.arrays, policy, rows)
    rewards, seen, taken = map(np.asarray, found)
    ahead = np.arange(STEPS)[:, None]
    counts = ahead < np.asarray(table.remaining)[rows]
    at = rows + ahead * counts

    def mean(values: NDArray[Any]) -> Any:
        """[steps, windows, ...] to [windows, ...]."""
        weights = counts.reshape(*counts.shape, *[1] * (values.ndim - 2))
        return (values * weights).sum(0) / weights.sum(0)

    logged, ours = mean(np.asarray(table.rewards)[at]), mean(rewards)
    by_plant, gains = ours.mean(0), ours[:, 0].mean(-1) - logged
    # Windows that overlap are no further evidence.
    chance = 2 * gains.std() / np.sqrt(min(WINDOWS, max(len(steps) / counts.sum(0).mean(), 1)))
    spread = 2 * by_plant[0].std() + chance
    low, high = by_plant.mean(-1).min() - spread, by_plant.mean(-1).max() + spread

    def share(values: NDArray[Any], low: float, high: float) -> float:
        return float(mean((values < low) | (values > high)).mean())

    observations, names = np.asarray(table.observations), [x.path[0] for x in seeing.fields]
    passed = {
        names[entry]: (share(seen[..., entry], *ends), share(observations[at + 1, entry], *ends))
        for entry, *ends in seeing.layout.limits
    }
    outside: dict[str, Any] = {}
    for codec, values, known in ((seeing, seen, observations), (acting, taken, table.actions)):
        for entry, field in enumerate(codec.fields):
            ends = np.array([f(np.asarray(known)[steps, entry]) for f in (np.min, np.max)])
            beyond = share(values[..., entry], *(ends + EDGE * np.ptp(ends) * np.array([-1, 1])))
            if beyond and entry not in codec.layout.given:
                outside[field.path[0]] = beyond, *(ends * field.scale + field.offset).tolist()
    return Trial(float(logged.mean()), float(by_plant[0].mean()), low, high, passed, outside)


def _driven(
    world: World, learned: Learned, policy: ControllerNetwork, rows: Int[Array, " windows"]
) -> tuple[Array, Array, Array]:
    """Rewards, [steps, windows, variants, held_out_members]; and the first variant's rows."""
    model = learned.model
    assert isinstance(model, RecurrentModel)
    members, held_out_members = model.settings.members, model.settings.held_out_members
    simulator = world.simulator(
        learned._replace(model=model.among(range(members - held_out_members, members)))
    )
    shape = len(rows), len(VARIANTS), held_out_members
    rows = jnp.repeat(rows, shape[1] * shape[2])
    gain, late = np.broadcast_to(VARIANTS.T[:, None, :, None], (2, *shape)).reshape(2, -1, 1)
    plant = Mismatch(jnp.asarray(gain), jnp.zeros_like(gain), jnp.asarray(late > 0))

    def step(loop: ClosedLoop, number: Array) -> tuple[ClosedLoop, Any]:
        loop, stepped = close_loop(policy, simulator, loop, plant, devices.key_at(0, number))
        found = stepped.reward, loop.dream.observation, loop.carry.previous
        reward, seen, taken = (x.reshape(*shape, *x.shape[1:]) for x in found)
        return loop, (reward, seen[:, 0], taken[:, 0])

    history = learned.buffer.table.history(rows, policy.frames)
    first = ClosedLoop(simulator.at(rows), policy.begin(history))
    found: tuple[Array, Array, Array] = jax.lax.scan(step, first, jnp.arange(STEPS))[1]
    return found
