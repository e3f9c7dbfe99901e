"""Trains a `Controller` by the gradient of its dreamed rewards, back through the model.

Each dream is a different plant: another member, a stronger or weaker or later actuator, and loads
that come and go. Its setpoints jump about the range that the log covers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from simple_rl.agents.algorithm import Agent, Algorithm, Experience
from simple_rl.agents.rollout import where
from simple_rl.config.binding import part
from simple_rl.config.ranges import Share, Size, Weight
from simple_rl.data.batches import History
from simple_rl.models.simulator import Dream, Simulator
from simple_rl.policies.controller import Carry, ControllerNetwork
from simple_rl.policies.distributions import Noise
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer, Scalars, Task
from simple_rl.trainer.update import apply_gradients

BEYOND = 0.6  # In standard deviations: how far a setpoint may lie from a logged reading.
LIMIT_REACH = 2.0  # The same, for a limit that is to be tried as a setpoint.

Actions = Float[Array, "batch action"]


class Mismatch(NamedTuple):
    """How a dreamed plant differs from the model, as seen from its actuators."""

    gain: Actions
    load: Actions  # In standard deviations of the logged actions.
    late: Bool[Array, "batch 1"]  # By one step.


class ClosedLoop(NamedTuple):
    dream: Dream
    carry: Carry


class Stepped(NamedTuple):
    reward: Float[Array, " batch"]
    terminated: Bool[Array, " batch"]
    move: Actions  # In standard deviations of the logged actions, as is the next.
    overreach: Actions
    disagreement: Float[Array, " batch"]


def close_loop(
    policy: ControllerNetwork,
    world: Simulator,
    loop: ClosedLoop,
    plant: Mismatch,
    key: PRNGKeyArray,
) -> tuple[ClosedLoop, Stepped]:
    """One step of a controller on a dreamed plant."""
    dream, before = loop
    calm = Noise(jnp.zeros_like(before.previous), jnp.zeros((len(before.previous), 0, 1)))
    carry, (action, overreach) = policy.act(before, dream.observation, calm)
    previous, scale = jnp.where(before.previous > 1.5, action, before.previous), policy.actions
    felt = scale.restore(plant.gain * scale(jnp.where(plant.late, previous, action)) + plant.load)
    dream, (_, reward, terminated, info) = world.step(dream, felt, key)
    move, overreach = scale.inverse * (action - previous), scale.inverse * overreach
    doubt = info.get("disagreement", jnp.zeros_like(reward))
    return ClosedLoop(dream, carry), Stepped(reward, terminated, move, overreach, doubt)


@dataclass(frozen=True)
class Backprop(Algorithm):
    optimizer: Optimizer = part("policy/Optimizer", Optimizer())
    iterations: Size = 1000  # In each epoch.
    dreams: Size = 40
    horizon: Size = 100
    mismatch: Weight = 0.2  # The deviation of the plants' gains, and of their loads.
    smoothness: Weight = 0.1  # The cost of a move of one deviation, in spreads of the reward.
    caution: Weight = 0.05  # The cost of the members' disagreement, in the same.
    final_rate: Share = 0.02

    def replays(self, new_steps: int, earlier_steps: int) -> int:
        return self.iterations

    def first_memory(self, policy: ControllerNetwork, networks: Any) -> optax.OptState:
        return Task.of(self.optimizer).start(policy)

    def learn_from(
        self, agent: Agent, experience: Experience, clock: Clock
    ) -> tuple[Agent, Scalars]:
        world, task = experience.world, Task.of(self.optimizer)
        assert world is not None
        start_key, key = jax.random.split(clock.key)
        start = self._under_way(agent.policy, world, start_key)
        gradients, report = jax.grad(self._loss, has_aux=True)(agent.policy, world, start, key)
        # A known reward may have no slope somewhere.
        gradients = jax.tree.map(jnp.nan_to_num, task.partition(gradients)[0])
        policy, memory, norms = apply_gradients(task, *agent, gradients, *clock[1:])
        return Agent(policy, memory), report | norms

    def _loss(
        self,
        policy: ControllerNetwork,
        world: Simulator,
        start: tuple[ClosedLoop, Mismatch],
        key: PRNGKeyArray,
    ) -> tuple[Float[Array, ""], Scalars]:
        _, steps = self._run(policy, world, start, key)
        moves, overreach = jnp.sqrt(steps.move**2 + 1e-6).mean(-1), (steps.overreach**2).mean(-1)
        costs = self.smoothness * moves + self.caution * steps.disagreement + 0.003 * overreach
        alive = jnp.cumsum(steps.terminated, axis=0) == steps.terminated
        loss = jnp.mean(alive * (costs - steps.reward / world.buffer.reward_spread))
        means = {"reward_per_step": steps.reward, "move": moves, "disagreement": steps.disagreement}
        return loss, {"loss": loss} | {name: x.mean() for name, x in means.items()}

    def _under_way(
        self, policy: ControllerNetwork, world: Simulator, key: PRNGKeyArray
    ) -> tuple[ClosedLoop, Mismatch]:
        """Half the loops have run for a while, or the policy could count on a fresh memory."""
        keys, count = iter(jax.random.split(key, 6)), self.dreams
        rows = world.starts(next(keys), count)
        history = world.buffer.table.history(rows, policy.frames)
        known = jax.random.bernoulli(next(keys), 0.5, (count, 1, 1))
        actions = jnp.where(known, history.actions, policy.layout.blank)
        fresh = ClosedLoop(world.at(rows), policy.begin(History(history.observations, actions)))
        gain, load = self.mismatch * jax.random.normal(next(keys), (2, *actions[:, 0].shape))
        plant = Mismatch(jnp.exp(gain), load, jax.random.bernoulli(next(keys), 0.3, (count, 1)))
        later, _ = self._run(policy, world, (fresh, plant), next(keys))
        return where(jax.random.bernoulli(next(keys), 0.5, (count,)), later, (fresh, plant))  # type: ignore[no-any-return]

    def _run(
        self,
        policy: ControllerNetwork,
        world: Simulator,
        start: tuple[ClosedLoop, Mismatch],
        key: PRNGKeyArray,
    ) -> tuple[tuple[ClosedLoop, Mismatch], Stepped]:
        """A setpoint or a load that has not jumped yet stays as it began."""
        setpoint_key, load_key, jump_key, step_key = jax.random.split(key, 4)
        (loop, plant), shape = start, (self.horizon, self.dreams)
        layout = policy.layouts.observation
        is_setpoint = np.isin(np.arange(layout.size), layout.setpoints)
        chances = jax.random.uniform(jump_key, (2, *shape, 1)) * self.horizon
        jumps = chances[0] < jnp.where(jnp.arange(shape[0]) == 0, shape[0] / 2, 1.3)[:, None, None]
        setpoints = _draw_setpoints(policy, world, setpoint_key, shape)
        loads = self.mismatch * jax.random.normal(load_key, (*shape, policy.layout.reals))

        def step(now: Any, each: Any) -> tuple[Any, Stepped]:
            loop, load, held = now
            jumps, setpoints, shifts, loads, key = each
            held, load = jnp.where(jumps, setpoints, held), jnp.where(shifts, loads, load)
            seen = jnp.where(is_setpoint, held, loop.dream.observation)
            loop = loop._replace(dream=loop.dream._replace(observation=seen))
            loop, stepped = close_loop(policy, world, loop, plant._replace(load=load), key)
            return (loop, load, held), stepped

        script = jumps, setpoints, chances[1] < 0.7, loads, jax.random.split(step_key, shape[0])
        first = loop, plant.load, loop.dream.observation
        (loop, load, held), steps = jax.lax.scan(step, first, script)
        seen = jnp.where(is_setpoint, held, loop.dream.observation)
        loop = loop._replace(dream=loop.dream._replace(observation=seen))
        return (loop, plant._replace(load=load)), steps


def _draw_setpoints(
    policy: ControllerNetwork, world: Simulator, key: PRNGKeyArray, shape: tuple[int, int]
) -> Float[Array, "steps batch size"]:
    """Near readings that the plant has had together, and so can have again; or near a limit."""
    rows_key, shift_key, side_key = jax.random.split(key, 3)
    rows = world.buffer.steps.draw(rows_key, shape[0] * shape[1]).reshape(shape)
    layout = policy.layouts.observation
    readings: Array = world.buffer.table.observations[rows][..., layout.readings]
    scale = jnp.pad(policy.observations.scale, (0, len(layout.classes)))
    shifts = scale * jax.random.uniform(shift_key, readings.shape, None, -BEYOND, BEYOND)
    if fence := world.buffer.fence:
        # Large steps toward a limit are where it gets passed, and a log has few of them.
        low, high = fence.low[layout.readings], fence.high[layout.readings]
        limit = jnp.where(jax.random.bernoulli(side_key, 0.5, readings.shape), low, high)
        in_reach = jnp.abs(limit - readings) < LIMIT_REACH * scale
        return jnp.where(in_reach, limit + shifts / 2, readings + shifts)
    return readings + shifts
