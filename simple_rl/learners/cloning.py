"""Behavioural cloning: the policy imitates recorded actions."""

from dataclasses import dataclass

from jaxtyping import Array, PRNGKeyArray

from simple_rl.config.binding import part
from simple_rl.config.kinds import Count, Size
from simple_rl.data.batches import Batch, Buffer
from simple_rl.policies.policy import Policy
from simple_rl.training.tasks import Optimizer, Task, Terms


@dataclass(frozen=True)
class Cloning:
    steps: Count = 0
    batch_size: Size = 256
    optimizer: Optimizer = part("cloning/Optimizer", Optimizer())

    def task(self, frames: int) -> Task:
        def batches(buffer: Buffer, key: PRNGKeyArray, step: Array) -> Batch:
            return buffer.table.batch(buffer.training.draw(key, self.batch_size), frames)

        return Task(_loss, batches, self.optimizer)


def _loss(policy: Policy, batch: Batch, keys: PRNGKeyArray) -> Terms:
    actions, _ = policy(batch.history)
    return {"loss": -actions.log_probability(batch.actions[:, 0]), "entropy": actions.entropy()}
