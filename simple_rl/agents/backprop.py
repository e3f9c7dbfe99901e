"""Trains a policy by backpropagation through time in the model, on randomised plants.

It is the analytic policy gradient, or SVG(infinity) (Heess et al., 2015). The loss is the mean over
the dreamed steps of `smoothness |move| + caution disagreement - reward / spread`.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from simple_rl.agents.algorithm import Agent, Algorithm, Experience
from simple_rl.agents.randomization import Events, RandomizedPlant
from simple_rl.agents.rollout import ClosedLoop, alive, rollout
from simple_rl.config.binding import part
from simple_rl.config.types import Share, Size, Weight
from simple_rl.policies.distributions import Noise
from simple_rl.policies.policy import Policy
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer, Scalars, Task
from simple_rl.trainer.update import apply_gradients

SATURATION_COST = 0.003  # Of proposing an action past its limits, where the clip has no gradient.
OUTSIDE_COST = 10.0  # Of a reading that lies a whole range outside the expert's.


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

    def first_memory(self, policy: Policy, networks: Any) -> optax.OptState:
        return Task.of(self.optimizer).start(policy)

    def learn_from(
        self, agent: Agent, experience: Experience, clock: Clock
    ) -> tuple[Agent, Scalars]:
        world = experience.world
        assert world is not None
        plant, task = RandomizedPlant(world, agent.policy.actions), Task.of(self.optimizer)
        dreams = plant.dreams(agent.policy, clock.key, (self.horizon, self.dreams), self.mismatch)
        gradients, report = jax.grad(self._loss, has_aux=True)(agent.policy, plant, *dreams)
        steps = self.horizon * self.dreams
        # A known reward may have no slope somewhere.
        gradients = jax.tree.map(lambda x: jnp.nan_to_num(x / steps), task.partition(gradients)[0])
        policy, memory, norms = apply_gradients(task, *agent, gradients, *clock[1:])
        return Agent(policy, memory), report | norms

    def _loss(
        self, policy: Policy, plant: RandomizedPlant, start: ClosedLoop, events: Events
    ) -> tuple[Float[Array, ""], Scalars]:
        noise = Noise.none(policy.layout, self.horizon, self.dreams)
        _, (decisions, steps) = rollout(policy, plant.step, start, noise, events)
        _, reward, terminated, info = steps
        moves = jnp.sqrt(info["move"] ** 2 + 1e-6).mean(-1)
        saturation = ((plant.actions.inverse * decisions.details) ** 2).mean(-1)
        disagreement, outside = (info.get(x, 0 * reward) for x in ("disagreement", "outside"))
        costs = self.smoothness * moves + self.caution * disagreement
        costs += SATURATION_COST * saturation + OUTSIDE_COST * outside
        counts = alive(terminated)
        losses = counts * (costs - reward / plant.simulator.buffer.reward_spread)
        means = {"reward_per_step": reward, "move": moves, "disagreement": disagreement}
        means |= {"outside": outside} if "outside" in info else {}
        report = {name: x.mean(where=counts) for name, x in means.items()}
        return losses.sum(), {"loss": losses.mean()} | report
