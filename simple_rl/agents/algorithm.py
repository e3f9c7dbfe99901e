"""What a learner offers, and the passes over a rollout that the learners share."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from simple_rl.agents.returns import Series
from simple_rl.agents.rollout import Rollout
from simple_rl.data.batches import Buffer, History
from simple_rl.models.simulator import Simulator
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.policy import ActorCritic
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Loss, Optimizer, Scalars, Task, batch_size
from simple_rl.trainer.update import train_step


class Agent(NamedTuple):
    policy: Any  # A `Policy`, of the kind that the learner trains.
    memory: Any  # The learner's own, such as its critics and its optimiser's state.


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


@dataclass(frozen=True)
class Experience:
    """All that an iteration may ask for. What it does not ask for costs nothing."""

    real: Buffer  # Every real step so far.
    world: Simulator | None  # The model, whose step can be differentiated.
    # Fresh dreams of this policy, or without a model the real steps that it has just taken.
    rollout: Callable[[ActorCritic, PRNGKeyArray], Rollout]


class Algorithm(abc.ABC):
    """What a config binds to `SimPLe.learner`."""

    @property
    def sampling(self) -> Sampling:
        """How the steps that it learns from are chosen."""
        return Sampling()

    def check(self, actions: Layout) -> None:  # noqa: B027
        """Raises UsageError for actions that it cannot learn."""

    def replays(self, new_steps: int, earlier_steps: int) -> int | None:
        """Off-policy, its iterations in an epoch of so many real steps, with a model or without.

        None leaves them to the loop: `Dreams.iterations` in a model, or one on the new steps.
        """
        return None

    def explorer(self, agent: Agent) -> Any:
        """The policy that collects. `agent.policy` is the one that is evaluated and exported."""
        return agent.policy

    def first_networks(self, policy: Any, layouts: Layouts, generator: np.random.Generator) -> Any:
        """The first weights of networks of its own, such as critics. Called on the host."""
        return None

    @abc.abstractmethod
    def first_memory(self, policy: Any, networks: Any) -> Any:
        """The memory of an agent that has learned nothing yet."""

    @abc.abstractmethod
    def learn_from(
        self, agent: Agent, experience: Experience, clock: Clock
    ) -> tuple[Agent, Scalars]:
        """One iteration, as a pure function."""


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
