"""REINFORCE (Williams, 1992): one gradient step on `-(G - V(s)) log pi(a | s)`.

`G` is the discounted return that followed, and `V` an optional learned baseline.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from simple_rl.agents import returns
from simple_rl.agents.algorithm import Agent
from simple_rl.agents.on_policy import (
    Examples,
    Learner,
    Rollout,
    descend,
    minibatch_task,
    optimistic,
)
from simple_rl.config.binding import part
from simple_rl.config.types import Share, Weight
from simple_rl.policies.actor_critic import ActorCritic
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer, Scalars, Terms


@dataclass(frozen=True)
class REINFORCE(Learner):
    optimizer: Optimizer = part("policy/Optimizer", Optimizer())
    discount: Share = 0.99
    normalize_returns: bool = True
    baseline: bool = True  # A learned value, which also stands for what follows a dream's end.
    entropy_weight: Weight = 0.003

    def start(self, policy: ActorCritic) -> optax.OptState:
        return minibatch_task(self.loss, self.optimizer).start(policy)

    def update(self, agent: Agent, rollout: Rollout, clock: Clock) -> tuple[Agent, Scalars]:
        def estimated(x: Rollout) -> returns.Series:
            return returns.advantages(x.outcomes, x.values, x.next_values, self.discount, 1.0)

        if not self.baseline:
            zeros = jnp.zeros_like(rollout.values)
            rollout = rollout._replace(values=zeros, next_values=zeros)
        gains = estimated(optimistic(agent.policy, rollout) if self.baseline else rollout)
        weights = returns.standardize(gains) if self.normalize_returns else gains
        examples = Examples.of(rollout, weights, rollout.values + estimated(rollout))
        agent = agent._replace(policy=agent.policy.ready_for(examples.targets))
        return descend(minibatch_task(self.loss, self.optimizer), agent, examples, clock)

    def loss(self, policy: ActorCritic, batch: Examples, keys: PRNGKeyArray) -> Terms:
        actions, features = policy(batch.histories)
        entropy = actions.entropy()
        loss = -batch.advantages * actions.log_probability(batch.actions)
        if self.baseline:
            loss += policy.value_head.loss(features, batch.targets)
        return {"loss": loss - self.entropy_weight * entropy, "entropy": entropy}
