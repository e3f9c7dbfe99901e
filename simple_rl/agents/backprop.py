"""Trains a `Controller` by backpropagation through time in the model, on randomised plants.

It is the analytic policy gradient, or SVG(infinity) (Heess et al., 2015). The loss is the mean over
the dreamed steps of `smoothness |move| + caution disagreement - reward / spread`.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from simple_rl.agents.algorithm import Agent, Algorithm, Experience
from simple_rl.agents.randomization import PlantState, RandomizedPlant
from simple_rl.agents.rollout import ClosedLoop, Transitions, alive, rollout, where
from simple_rl.config.binding import part
from simple_rl.config.types import Share, Size, Weight
from simple_rl.data.batches import History
from simple_rl.policies.controller import ControllerNetwork
from simple_rl.policies.distributions import Noise
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer, Scalars, Task
from simple_rl.trainer.update import apply_gradients

SATURATION_COST = 0.003  # Of proposing an action past its limits, where the clip has no gradient.
LATE_SHARE = 0.3  # Of the plants, those whose actuators act a step late.


@dataclass(frozen=True)
class Backprop(Algorithm):
    optimizer: Optimizer = part("policy/Optimizer", Optimizer())
    iterations: Size = 1000  # In each epoch.
    dreams: Size = 40
    horizon: Size = 100
    mismatch: Weight = 0.2  # The deviation of the plants' log gains, and of their loads.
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
        assert experience.world is not None
        plant = RandomizedPlant(experience.world, agent.policy.actions)
        task = Task.of(self.optimizer)
        start_key, key = jax.random.split(clock.key)
        start = self._start(agent.policy, plant, start_key)
        gradients, report = jax.grad(self._loss, has_aux=True)(agent.policy, plant, start, key)
        # A known reward may have no slope somewhere.
        gradients = jax.tree.map(jnp.nan_to_num, task.partition(gradients)[0])
        policy, memory, norms = apply_gradients(task, *agent, gradients, *clock[1:])
        return Agent(policy, memory), report | norms

    def _loss(
        self,
        policy: ControllerNetwork,
        plant: RandomizedPlant,
        start: ClosedLoop,
        key: PRNGKeyArray,
    ) -> tuple[Float[Array, ""], Scalars]:
        _, (decisions, (_, reward, terminated, info)) = self._dream(policy, plant, start, key)
        moves = jnp.sqrt(info["move"] ** 2 + 1e-6).mean(-1)
        saturation = ((plant.actions.inverse * decisions.details) ** 2).mean(-1)
        disagreement = info.get("disagreement", jnp.zeros_like(reward))
        costs = self.smoothness * moves + self.caution * disagreement + SATURATION_COST * saturation
        loss = jnp.mean(alive(terminated) * (costs - reward / plant.simulator.buffer.reward_spread))
        means = {"reward_per_step": reward, "move": moves, "disagreement": disagreement}
        return loss, {"loss": loss} | {name: x.mean() for name, x in means.items()}

    def _start(
        self, policy: ControllerNetwork, plant: RandomizedPlant, key: PRNGKeyArray
    ) -> ClosedLoop:
        """Half the loops get a burn-in, or the policy could count on a fresh memory."""
        keys, count, world = iter(jax.random.split(key, 6)), self.dreams, plant.simulator
        rows = world.starts(next(keys), count)
        history = world.buffer.table.history(rows, policy.frames)
        known = jax.random.bernoulli(next(keys), 0.5, (count, 1, 1))
        actions = jnp.where(known, history.actions, policy.layout.blank)
        carry = policy.begin(History(history.observations, actions))
        gain, load = self.mismatch * jax.random.normal(next(keys), (2, *carry.previous.shape))
        late = jax.random.bernoulli(next(keys), LATE_SHARE, (count, 1))
        state = PlantState(world.at(rows), carry.previous, jnp.exp(gain), load, late)
        fresh = ClosedLoop(state, carry)
        later, _ = self._dream(policy, plant, fresh, next(keys))
        return where(jax.random.bernoulli(next(keys), 0.5, (count,)), later, fresh)  # type: ignore[no-any-return]

    def _dream(
        self,
        policy: ControllerNetwork,
        plant: RandomizedPlant,
        start: ClosedLoop,
        key: PRNGKeyArray,
    ) -> tuple[ClosedLoop, Transitions]:
        shape = self.horizon, self.dreams
        events = plant.events(key, shape, self.mismatch, policy.observations)
        return rollout(
            policy, plant.eventful_step, start, Noise.none(policy.layout, *shape), events
        )
