"""What a policy offers, and the actor-critic that PPO, DQN and REINFORCE train."""

import abc
import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.data.batches import History, Observations
from simple_rl.data.replay import Statistics
from simple_rl.nets.layers import Linear, by_entry, parameter
from simple_rl.policies import bounding
from simple_rl.policies.distributions import Actions, Noise
from simple_rl.policies.values import BucketHead, ValueHead
from simple_rl.spaces.layouts import Layout, Layouts


class Decision(NamedTuple):
    action: Float[Array, "batch action"]  # What the env gets.
    details: Any = None  # Whatever else the policy's learner wants to know of it.


class Sampled(NamedTuple):
    """The details of an actor-critic's decision."""

    history: History
    action: Float[Array, "batch action"]  # Before clipping and pacing.
    log_probability: Float[Array, " batch"]
    value: Float[Array, " batch"]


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

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        """Called on the host before each epoch's training, to bring normalisers up to date."""
        return self


class Torso(eqx.Module):
    @abc.abstractmethod
    def __call__(self, history: History) -> Float[Array, "batch width"]: ...

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        """With its normalisers up to date. Once `trained`, it must compute what it did before."""
        return self


class ActorCritic(Policy):
    """One or two torsos that read a history, under an action head and a value head."""

    actor: Torso
    critic: Torso | None  # None where the value head reads the actor's torso.
    action_head: Linear
    log_deviation: Float[Array, " reals"]
    value_head: ValueHead | BucketHead
    layout: Layout = eqx.field(static=True)
    frames: int = eqx.field(static=True)

    def decide(self, history: History, noise: Noise) -> Decision:
        actions, features = self(history)
        action = actions.given(noise)
        details = Sampled(
            history, action, actions.log_probability(action), self.value_head(features)
        )
        return Decision(bounding.paced(self.layout, actions.clip(action), history), details)

    def __call__(self, history: History) -> tuple[Actions, Float[Array, "batch width"]]:
        """The actions, and the input of the value head. What is not used is compiled away."""
        features = self.actor(history)
        mean, logits = jnp.split(self.action_head(features), [self.layout.reals], axis=-1)
        logits = bounding.masked(self.layout, logits, history)
        actions = Actions(mean, self.log_deviation, by_entry(self.layout, logits))
        return actions, features if self.critic is None else self.critic(history)

    def value(self, history: History) -> Float[Array, " batch"]:
        return self.value_head((self.critic or self.actor)(history))

    def optimistic_value(self, history: History) -> Float[Array, " batch"]:
        assert isinstance(self.value_head, BucketHead)
        return self.value_head.optimistic((self.critic or self.actor)(history))

    def ready_for(self, targets: Float[Array, "*batch"]) -> Self:
        """With its value head scaled to these targets, and the same values as before."""
        return dataclasses.replace(self, value_head=self.value_head.adapted(targets))

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        return dataclasses.replace(
            self,
            actor=self.actor.adapted(statistics, trained),
            critic=self.critic and self.critic.adapted(statistics, trained),
        )


class PolicySettings(abc.ABC):
    """What a config binds to `SimPLe.policy`."""

    reads_images = reads_mixed = False  # As for a model.
    frames: int

    @abc.abstractmethod
    def create(self, layouts: Layouts, generator: np.random.Generator) -> Policy: ...

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        return cls(**record)


class ActorCriticSettings(PolicySettings):
    width: int
    torsos: int

    @abc.abstractmethod
    def torso(self, layouts: Layouts, generator: np.random.Generator) -> Torso: ...

    def value_head(self) -> ValueHead | BucketHead:
        return ValueHead.create(self.width)

    def create(self, layouts: Layouts, generator: np.random.Generator) -> ActorCritic:
        return ActorCritic(
            actor=self.torso(layouts, generator),
            critic=self.torso(layouts, generator) if self.torsos == 2 else None,
            action_head=Linear.create(generator, self.width, layouts.action.features, gain=0.01),
            log_deviation=parameter(np.full(layouts.action.reals, -0.5)),
            value_head=self.value_head(),
            layout=layouts.action,
            frames=self.frames,
        )
