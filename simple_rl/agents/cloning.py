"""Behavioural cloning: supervised learning of the expert's actions, by `Policy.cloning_loss`."""

from dataclasses import dataclass

from jaxtyping import PRNGKeyArray

from simple_rl.config.binding import part
from simple_rl.config.types import Count, Share, Size
from simple_rl.data.batches import Batch, WindowSampler
from simple_rl.policies.policy import Policy
from simple_rl.trainer.tasks import Optimizer, Task, Terms


@dataclass(frozen=True)
class Cloning:
    steps: Count = 0
    batch_size: Size = 256
    optimizer: Optimizer = part("cloning/Optimizer", Optimizer())
    final_rate: Share = 0.2  # The rate falls linearly to this share of itself.

    def task(self, frames: int) -> Task:
        return Task(_loss, WindowSampler("expert", self.batch_size, frames), self.optimizer)


def _loss(policy: Policy, batch: Batch, keys: PRNGKeyArray) -> Terms:
    return policy.cloning_loss(batch.history, batch.actions[:, 0])
