"""Tasks for a `Loop` that train the two heads of one policy on recorded steps.

The weights are a `WithTarget`, and the data is a `Buffer`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from simple_rl.agents import returns
from simple_rl.data.batches import Batch, Buffer, History
from simple_rl.policies.actor_critic import ActorCritic
from simple_rl.trainer.tasks import Optimizer, Task, Terms

LARGEST_EXPONENT = 3.0


class WithTarget(NamedTuple):
    online: ActorCritic
    target: ActorCritic


@dataclass(frozen=True)
class Targets:
    """From windows of `k` steps: k-step TD at a `gae_lambda` of 1, and GAE below that."""

    discount: float = 0.99
    k: int = 1
    gae_lambda: float = 1.0
    batch_size: int = 64
    frames: int = 1

    def batches(self, buffer: Buffer, key: PRNGKeyArray, step: Int[Array, ""]) -> Batch:
        return buffer.table.batch(buffer.training.draw(key, self.batch_size), self.frames, self.k)

    def __call__(self, target: ActorCritic, batch: Batch) -> Float[Array, " batch"]:
        """For the value of each window's first state."""

        def follow(history: History, step: tuple[Array, Array]) -> tuple[History, Array]:
            history = history.then(*step)
            return history, target.value(history)

        steps = batch.actions.swapaxes(0, 1), batch.observations.swapaxes(0, 1)
        next_values = jax.lax.scan(follow, batch.history, steps)[1]
        # The first value cancels out of the target, so zero serves.
        values = jnp.concatenate([jnp.zeros_like(next_values[:1]), next_values[:-1]])
        last = ~jnp.roll(batch.mask.T, -1, axis=0)
        outcomes = returns.Outcomes(batch.rewards.T, batch.terminated.T, last)
        return returns.advantages(outcomes, values, next_values, self.discount, self.gae_lambda)[0]


def value_task(
    targets: Targets, optimizer: Optimizer, sync_at: Callable[[Int[Array, ""]], ArrayLike]
) -> Task:
    """`sync_at` is given the number of steps done after each of this task's, and is traced."""

    def loss(weights: WithTarget, batch: Batch, keys: PRNGKeyArray) -> Terms:
        values = weights.online.value(batch.history)
        return {"loss": 0.5 * (values - targets(weights.target, batch)) ** 2, "value": values}

    def after(weights: WithTarget, steps: Int[Array, ""]) -> WithTarget:
        rate = jnp.asarray(sync_at(steps), jnp.float32)
        return weights._replace(
            target=optax.incremental_update(weights.online, weights.target, rate)
        )

    return Task(loss, targets.batches, optimizer, trainable=_online, after=after)


def policy_task(targets: Targets, optimizer: Optimizer, temperature: float = 1.0) -> Task:
    """Imitates recorded actions, the more the better they turned out (advantage-weighted)."""

    def loss(weights: WithTarget, batch: Batch, keys: PRNGKeyArray) -> Terms:
        advantages = targets(weights.target, batch) - weights.target.value(batch.history)
        weight = jnp.exp(jnp.minimum(advantages / temperature, LARGEST_EXPONENT))
        actions, _ = weights.online(batch.history)
        taken = weights.online.choice(batch.actions[:, 0], batch.history)
        return {"loss": -weight * actions.log_probability(taken)}

    return Task(loss, targets.batches, optimizer, trainable=_online)


def _online(weights: WithTarget) -> tuple[bool, bool]:
    return WithTarget._make([True, False])  # type: ignore[return-value]
