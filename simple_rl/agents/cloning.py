"""Behavioural cloning: the policy imitates recorded actions."""

from dataclasses import dataclass

from jaxtyping import PRNGKeyArray

from simple_rl.config.binding import part
from simple_rl.config.ranges import Count, Share, Size
from simple_rl.data.batches import Batch, Windows
from simple_rl.policies.bounding import unpaced
from simple_rl.policies.policy import ActorCritic
from simple_rl.trainer.tasks import Optimizer, Task, Terms


@dataclass(frozen=True)
class Cloning:
    steps: Count = 0
    batch_size: Size = 256
    optimizer: Optimizer = part("cloning/Optimizer", Optimizer())
    final_rate: Share = 0.2  # The rate falls linearly to this share of itself.

    def task(self, frames: int) -> Task:
        return Task(_loss, Windows("training", self.batch_size, frames), self.optimizer)


def _loss(policy: ActorCritic, batch: Batch, keys: PRNGKeyArray) -> Terms:
    actions, _ = policy(batch.history)
    taken = unpaced(policy.layout, batch.actions[:, 0], batch.history)
    return {"loss": -actions.log_probability(taken), "entropy": actions.entropy()}
