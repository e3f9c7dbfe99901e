"""Proximal policy optimisation (Schulman et al., 2017), with generalised advantage estimation.

It minimises `-min(r A, clip(r, 1 - clip, 1 + clip) A)`, where `r` is the ratio of an action's new
probability to its old one, plus a value loss and less an entropy bonus.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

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
from simple_rl.config.types import Depth, Positive, Share, Weight
from simple_rl.policies.actor_critic import ActorCritic
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer, Scalars, Terms


def clipped_loss(
    ratio: Float[Array, " batch"], advantages: Float[Array, " batch"], clip: float
) -> Float[Array, " batch"]:
    return -jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages)


@dataclass(frozen=True)
class PPO(Learner):
    optimizer: Optimizer = part("policy/Optimizer", Optimizer())
    discount: Share = 0.99
    gae_lambda: Share = 0.95
    clip: Positive = 0.2
    entropy_weight: Weight = 0.003
    barrier_weight: Weight = 0.05  # Keeps every discrete action in use, so the model learns of it.
    deviation: Positive | None = None  # Holds continuous actions' noise, which would shrink.
    value_weight: Weight = 0.5
    passes: Depth = 2
    minibatches: Depth = 8

    def start(self, policy: ActorCritic) -> optax.OptState:
        return minibatch_task(self.loss, self.optimizer).start(policy)

    def update(self, agent: Agent, rollout: Rollout, clock: Clock) -> tuple[Agent, Scalars]:
        def estimated(x: Rollout) -> returns.Series:
            decays = self.discount, self.gae_lambda
            return returns.advantages(x.outcomes, x.values, x.next_values, *decays)

        targets = rollout.values + estimated(rollout)
        advantages = estimated(optimistic(agent.policy, rollout))
        examples = Examples.of(rollout, returns.standardize(advantages), targets)
        agent = agent._replace(policy=agent.policy.ready_for(targets))
        task = minibatch_task(self.loss, self.optimizer)
        agent, report = descend(task, agent, examples, clock, self.passes, self.minibatches)
        report["explained_variance"] = returns.explained_variance(rollout.values, targets)
        return agent, report

    def loss(self, policy: ActorCritic, batch: Examples, keys: PRNGKeyArray) -> Terms:
        actions, features = policy(batch.histories)
        log_ratio = actions.log_probability(batch.actions) - batch.log_probabilities
        ratio = jnp.exp(jnp.minimum(log_ratio, 20))
        value_loss, entropy = policy.value_head.loss(features, batch.targets), actions.entropy()
        loss = clipped_loss(ratio, batch.advantages, self.clip)
        loss += self.barrier_weight * actions.barrier()
        if self.deviation:
            loss += actions.noise_penalty(self.deviation)
        return {
            "loss": loss + self.value_weight * value_loss - self.entropy_weight * entropy,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": ratio - 1 - log_ratio,
        }
