"""What the on-policy algorithms share: their steps, and minibatch passes over those."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.agents.algorithm import Agent, Algorithm, Experience
from simple_rl.agents.returns import Outcomes, Series
from simple_rl.agents.rollout import Transitions
from simple_rl.data.batches import History, Table
from simple_rl.policies.actor_critic import ActorCritic
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Loss, Optimizer, Scalars, Task, batch_size
from simple_rl.trainer.update import train_step


class Rollout(NamedTuple):
    """Every array begins with [time, batch]. What follows a termination means nothing."""

    histories: History
    actions: Float[Array, "time batch action"]
    log_probabilities: Series
    values: Series
    outcomes: Outcomes
    next_histories: History
    next_values: Series

    @classmethod
    def of(cls, policy: ActorCritic, steps: Transitions) -> "Rollout":
        """Of a policy's dreams."""
        (action, sampled), (observation, reward, terminated, _) = steps
        following = jax.vmap(History.then)(sampled.history, action, observation)
        last_value = policy.value(jax.tree.map(lambda x: x[-1], following))
        next_values = jnp.concatenate([sampled.value[1:], last_value[None]])
        outcomes = Outcomes(reward, terminated, jnp.zeros_like(terminated))
        return cls._make([*sampled, outcomes, following, next_values])


def recorded(
    table: Table, rows: Int[Array, " time"], policy: ActorCritic, key: PRNGKeyArray
) -> Rollout:
    """Consecutive real steps that this very policy took, as a batch of one."""
    histories, following = (table.history(each, policy.frames) for each in (rows, rows + 1))
    actions, features = policy(histories)
    action = actions.unclip(policy.choice(table.actions[rows], histories), key)
    outcomes = Outcomes(table.rewards[rows], table.terminated[rows], table.remaining[rows] == 1)
    choice = histories, action, actions.log_probability(action), policy.value_head(features)
    rollout = Rollout(*choice, outcomes, following, policy.value(following))
    batched: Rollout = jax.tree.map(lambda x: x[:, None], rollout)
    return batched


class Examples(NamedTuple):
    histories: History
    actions: Float[Array, "*batch action"]
    log_probabilities: Float[Array, "*batch"]
    advantages: Float[Array, "*batch"]
    targets: Float[Array, "*batch"]

    @classmethod
    def of(cls, rollout: Rollout, advantages: Series, targets: Series) -> "Examples":
        taken = rollout.histories, rollout.actions, rollout.log_probabilities
        return cls(*taken, advantages, targets)


class Learner(Algorithm):
    """An algorithm that asks for one rollout in each iteration, and trains an actor-critic."""

    @abc.abstractmethod
    def start(self, policy: ActorCritic) -> Any:
        """The memory of an agent that has learned nothing yet."""

    @abc.abstractmethod
    def update(self, agent: Agent, rollout: Rollout, clock: Clock) -> tuple[Agent, Scalars]:
        """One iteration, as a pure function."""

    def first_memory(self, policy: ActorCritic, networks: Any) -> Any:
        return self.start(policy)

    def learn_from(
        self, agent: Agent, experience: Experience, clock: Clock
    ) -> tuple[Agent, Scalars]:
        rollout_key, key = jax.random.split(clock.key)
        rollout = experience.rollout(agent.policy, rollout_key)
        agent, report = self.update(agent, rollout, clock._replace(key=key))
        dreamed = {"reward_per_step": rollout.outcomes.rewards.mean()} if experience.world else {}
        return agent, report | dreamed


def optimistic(policy: ActorCritic, rollout: Rollout) -> Rollout:
    """With the values that advantages go by under `ConvolutionalPolicy.threshold`.

    They are not for the value's own targets, where optimism would compound.
    """
    if not policy.value_head.threshold:
        return rollout
    both = rollout.histories, rollout.next_histories
    values, next_values = (jax.lax.map(policy.optimistic_value, each) for each in both)
    return rollout._replace(values=values, next_values=next_values)


def minibatch_task(loss: Loss, optimizer: Optimizer) -> Task:
    """A task for `descend`."""

    def chosen(data: tuple[Any, Array], key: PRNGKeyArray, step: Array) -> Any:
        return jax.tree.map(lambda x: x[data[1]], data[0])

    return Task(loss, chosen, optimizer)


def descend(
    task: Task, agent: Agent, steps: Any, clock: Clock, passes: int = 1, minibatches: int = 1
) -> tuple[Agent, Scalars]:
    """Passes over `steps`, whose arrays begin with [time, batch], in shuffled minibatches.

    The agent's memory is the optimiser's state. A schedule counts iterations.
    """
    examples = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps)
    count = batch_size(examples)
    minibatches = min(minibatches, count)
    size = count // minibatches
    shuffle_key, key = jax.random.split(clock.key)
    # Fixed shuffles under a random shift: sorting random keys would cost a tenth of the update.
    shuffles = np.random.default_rng(0).permuted(np.tile(np.arange(count), (passes, 1)), axis=1)
    orders = (shuffles + jax.random.randint(shuffle_key, (passes, 1), 0, count)) % count
    picks = orders[:, : size * minibatches].reshape(-1, size)

    def step(agent: Agent, each: tuple[Array, PRNGKeyArray]) -> tuple[Agent, Scalars]:
        pick, key = each
        policy, memory, report = train_step(
            task, *agent, (examples, pick), key, clock.iteration, clock.rate_factor
        )
        return Agent(policy, memory), report

    agent, reports = jax.lax.scan(step, agent, (picks, jax.random.split(key, len(picks))))
    return agent, jax.tree.map(jnp.mean, reports)
