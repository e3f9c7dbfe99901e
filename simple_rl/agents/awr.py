"""Advantage-weighted regression (Peng et al., 2019), on real steps.

In turn it regresses `V` on TD(lambda) returns `G`, and minimises
`-exp((G - V(s)) / temperature) log pi(a | s)`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import optax

from simple_rl.agents.algorithm import Agent, Algorithm, Experience
from simple_rl.agents.value_tasks import Targets, WithTarget, policy_task, value_task
from simple_rl.config.binding import part
from simple_rl.config.types import Depth, Positive, Share, Size
from simple_rl.policies.actor_critic import ActorCritic
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer, Scalars, Task
from simple_rl.trainer.update import train_step


class AWRState(NamedTuple):
    optimizers: dict[str, optax.OptState]
    target: ActorCritic


@dataclass(frozen=True)
class AWR(Algorithm):
    """It only imitates what was done, so it suits a log that is too poor to model."""

    optimizer: Optimizer = part("policy/Optimizer", Optimizer())
    iterations: Size = 1000  # In each epoch.
    discount: Share = 0.99
    steps: Depth = 5  # Of real rewards in a target.
    gae_lambda: Share = 0.95
    batch_size: Size = 128
    target_period: Size = 20
    temperature: Positive = 1.0  # In units of a typical reward.

    def replays(self, new_steps: int, earlier_steps: int) -> int:
        return self.iterations

    def first_memory(self, policy: ActorCritic, networks: Any) -> AWRState:
        weights, tasks = WithTarget(policy, policy), self._tasks(policy)
        return AWRState({name: task.start(weights) for name, task in tasks.items()}, policy)

    def learn_from(
        self, agent: Agent, experience: Experience, clock: Clock
    ) -> tuple[Agent, Scalars]:
        real, weights = experience.real, WithTarget(agent.policy, agent.memory.target)
        real = real._replace(
            table=real.table._replace(rewards=real.table.rewards / real.reward_scale)
        )
        report: Scalars = {}
        optimizers, tasks = {}, self._tasks(agent.policy)
        for (name, task), key in zip(tasks.items(), jax.random.split(clock.key), strict=True):
            weights, optimizers[name], terms = train_step(
                task, weights, agent.memory.optimizers[name], real, *clock._replace(key=key)
            )
            report |= {f"{name}_{term}": value for term, value in terms.items()}
        return Agent(weights.online, AWRState(optimizers, weights.target)), report

    def _tasks(self, policy: ActorCritic) -> dict[str, Task]:
        returns = self.discount, self.steps, self.gae_lambda
        targets = Targets(*returns, self.batch_size, policy.frames)
        return {
            "value": value_task(targets, self.optimizer, lambda n: n % self.target_period == 0),
            "policy": policy_task(targets, self.optimizer, self.temperature),
        }
