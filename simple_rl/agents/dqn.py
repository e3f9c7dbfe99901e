"""Double DQN (Mnih et al., 2015; van Hasselt et al., 2016), with epsilon-greedy dreams.

The target is `r + discount * Q_target(s', argmax_a Q(s', a))`. The policy's action head is `Q`, so
its likeliest action is the greedy one.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from simple_rl.agents.algorithm import Agent
from simple_rl.agents.on_policy import Learner, Rollout, descend, minibatch_task
from simple_rl.config.binding import part
from simple_rl.config.types import Depth, Positive, Share, Size
from simple_rl.core.errors import UsageError
from simple_rl.data.batches import History
from simple_rl.policies.actor_critic import ActorCritic
from simple_rl.policies.distributions import Sampling
from simple_rl.spaces.layouts import Layout
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer, Scalars, Terms

TD_LOSSES = {"huber": optax.huber_loss, "squared": optax.l2_loss}


class DQNState(NamedTuple):
    optimizer: optax.OptState
    target: ActorCritic


@dataclass(frozen=True)
class DQN(Learner):
    """It keeps no replay buffer, as fresh dreams cost little."""

    optimizer: Optimizer = part("policy/Optimizer", Optimizer())
    discount: Share = 0.99
    epsilon: Share = 0.2
    reward_scale: Positive = 0.1
    td_loss: Literal["huber", "squared"] = "huber"
    target_period: Size = 1  # Iterations between updates of the target network.
    target_rate: Share = 1.0  # How far it then moves: 1 is a hard update.
    passes: Depth = 1
    minibatches: Depth = 16

    @property
    def sampling(self) -> Sampling:
        return Sampling(temperature=0.0, epsilon=self.epsilon)

    def check(self, actions: Layout) -> None:
        if actions.reals or len(actions.classes) > 1:
            raise UsageError(
                "DQN compares the values of all actions, so it needs one Discrete action; "
                "for Box or multi-part actions use PPO or REINFORCE"
            )

    def start(self, policy: ActorCritic) -> DQNState:
        return DQNState(minibatch_task(self.loss, self.optimizer).start(policy), policy)

    def update(self, agent: Agent, rollout: Rollout, clock: Clock) -> tuple[Agent, Scalars]:
        optimizer, target = agent.memory
        examples = rollout.histories, rollout.actions, self.targets(agent.policy, target, rollout)
        task, agent = minibatch_task(self.loss, self.optimizer), Agent(agent.policy, optimizer)
        agent, report = descend(task, agent, examples, clock, self.passes, self.minibatches)
        due = (clock.iteration + 1) % self.target_period == 0
        target = optax.incremental_update(agent.policy, target, due * self.target_rate)
        return agent._replace(memory=DQNState(agent.memory, target)), report

    def targets(
        self, policy: ActorCritic, target: ActorCritic, rollout: Rollout
    ) -> Float[Array, "time batch"]:
        rewards, terminated, _ = rollout.outcomes
        following = History(*(jax.lax.collapse(x, 0, 2) for x in rollout.next_histories))
        allowed = policy.masked(action_values(policy, following), following)
        best = jnp.argmax(allowed, axis=-1, keepdims=True)
        later = _value(target, following, best).reshape(rewards.shape)
        return self.reward_scale * rewards + self.discount * jnp.where(terminated, 0, later)

    def loss(self, policy: ActorCritic, batch: Any, keys: PRNGKeyArray) -> Terms:
        histories, actions, targets = batch
        values = _value(policy, histories, actions)
        return {
            "loss": TD_LOSSES[self.td_loss](values, targets),
            "value": values / self.reward_scale,
        }


def action_values(policy: ActorCritic, history: History) -> Float[Array, "batch actions"]:
    return policy.action_head(policy.actor(history))


def _value(
    policy: ActorCritic, history: History, action: Float[Array, "batch 1"]
) -> Float[Array, " batch"]:
    values = action_values(policy, history)
    return jnp.where(action == jnp.arange(values.shape[-1]), values, 0).sum(-1)
