"""What a policy offers."""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.data.batches import History, Observations, Past
from simple_rl.data.statistics import Statistics
from simple_rl.policies.distributions import Noise
from simple_rl.spaces.layouts import Layout, Layouts, vector_of
from simple_rl.trainer.tasks import Terms


class Decision(NamedTuple):
    action: Float[Array, "batch action"]  # What the env gets.
    details: Any = None  # Whatever else the policy's learner wants to know of it.


class Policy(eqx.Module):
    """`begin` and `act` are pure, and all that dreams, collection and evaluation call.

    As they stand here they stack frames. A policy with another kind of memory overrides both.
    """

    layout: eqx.AbstractVar[Layout]  # Of its actions.
    frames: eqx.AbstractVar[int]  # How long a history `begin` gets.

    @abc.abstractmethod
    def decide(self, history: History, noise: Noise) -> Decision: ...

    def begin(self, history: History) -> Any:
        """The carry with which to act on the history's latest observation."""
        return history.past

    def act(self, carry: Any, observation: Observations, noise: Noise) -> tuple[Any, Decision]:
        history = carry.seeing(observation)
        decision = self.decide(history, noise)
        if noise.instead is not None:
            decision = Decision(jnp.broadcast_to(noise.instead, decision.action.shape))
        return history.after(decision.action), decision

    def overridden(self, carry: Any, action: Float[Array, "batch action"]) -> Any:
        """The carry, if this was applied in the place of the policy's last action."""
        if not isinstance(carry, Past) or self.frames == 1:
            return carry
        latest = jnp.broadcast_to(action, carry.actions[:, -1].shape)[:, None]
        return carry._replace(actions=jnp.concatenate([carry.actions[:, :-1], latest], axis=1))

    def cloning_loss(self, history: History, action: Float[Array, "batch action"]) -> Terms:
        """Each example's "loss", for imitating this action."""
        chosen = self.decide(history, Noise.none(self.layout, len(action))).action
        return {"loss": jnp.abs(chosen - action).mean(-1)}

    def masked(self, logits: Float[Array, "batch classes"], history: History) -> Array:
        return self.layout.filter.masked(logits, vector_of(history.observation))  # type: ignore[no-any-return]

    def rate_limited(self, choice: Float[Array, "batch action"], history: History) -> Array:
        """Under a rate limit, a network's output says where to go in the window that is open."""
        limits = self.layout.filter
        return limits.squash(choice, history.actions[:, -1]) if self.layout.rates else choice

    def choice(self, action: Float[Array, "batch action"], history: History) -> Array:
        """The inverse of `rate_limited`, for recorded actions."""
        limits = self.layout.filter
        return limits.unsquash(action, history.actions[:, -1]) if self.layout.rates else action

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        """Called on the host before each epoch's training, to bring normalisers up to date."""
        return self


class PolicySettings(abc.ABC):
    """What a config binds to `SimPLe.policy`."""

    reads_images = reads_mixed = False  # As for a model.
    frames: int

    @abc.abstractmethod
    def create(self, layouts: Layouts, generator: np.random.Generator) -> Policy: ...

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        return cls(**record)
