"""What an RL algorithm offers, and what it may learn from."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import NDArray

from simple_rl.data.batches import Buffer
from simple_rl.models.simulator import Simulator
from simple_rl.policies.actor_critic import ActorCritic
from simple_rl.policies.distributions import Sampling
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Scalars


class Agent(NamedTuple):
    policy: Any  # A `Policy`, of the kind that the learner trains.
    memory: Any  # The learner state: its critics, say, and its optimisers' states.


@dataclass(frozen=True)
class Experience:
    """All that an iteration may ask for. What it does not ask for costs nothing."""

    real: Buffer  # Every real step so far.
    world: Simulator | None  # The model, whose step can be differentiated.
    # Fresh dreams of this policy, or without a model the real steps that it has just taken.
    rollout: Callable[[ActorCritic, PRNGKeyArray], Any]  # A `Rollout`.


class Algorithm(abc.ABC):
    """What a config binds to `SimPLe.learner`."""

    final_rate: float = 1.0  # Off-policy, the learning rate falls to this share in each epoch.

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

    def after_cloning(self, agent: Agent) -> Agent:
        """For a learner whose own networks share a part with the policy."""
        return agent

    def adapted(self, agent: Agent, policy: Any, real: Buffer) -> Agent:
        """Called before each epoch's iterations. `policy` is the agent's, with new normalisers."""
        return agent._replace(policy=policy)

    def evaluated(
        self, agent: Agent, world: Simulator, rows: NDArray[np.int32], seed: int
    ) -> Agent:
        """Called once in each epoch, with real steps that the model has not trained on."""
        return agent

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
