"""What a learner offers, and the passes over a rollout that the learners share."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.data.batches import History
from simple_rl.envs.codec import Layout
from simple_rl.learners.rollouts import Rollout
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.policy import Policy
from simple_rl.training.tasks import Loss, Optimizer, Scalars, Task, batch_size
from simple_rl.training.update import train_step


class Agent(NamedTuple):
    policy: Policy
    memory: Any  # The learner's own, such as its optimiser's state.


class Clock(NamedTuple):
    """Where an iteration stands in the run."""

    key: PRNGKeyArray
    iteration: Int[Array, ""]
    rate_factor: Float[Array, ""]


class Examples(NamedTuple):
    histories: History
    actions: Float[Array, "*batch action"]
    log_probabilities: Float[Array, "*batch"]
    advantages: Float[Array, "*batch"]
    targets: Float[Array, "*batch"]


class Learner(abc.ABC):
    """What a config binds to `SimPLe.learner`."""

    @property
    def sampling(self) -> Sampling:
        """How the steps that it learns from are chosen."""
        return Sampling()

    def check(self, actions: Layout) -> None:  # noqa: B027
        """Raises UsageError for actions that it cannot learn."""

    @abc.abstractmethod
    def start(self, policy: Policy) -> Any:
        """The memory of an agent that has learned nothing yet."""

    @abc.abstractmethod
    def update(self, agent: Agent, rollout: Rollout, clock: Clock) -> tuple[Agent, Scalars]:
        """One iteration, as a pure function."""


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
        policy, memory, report = train_step(task, *agent, (examples, each[0]), each[1], *clock[1:])
        return Agent(policy, memory), report

    agent, reports = jax.lax.scan(step, agent, (picks, jax.random.split(key, len(picks))))
    return agent, jax.tree.map(jnp.mean, reports)
