"""The actor-critic network that PPO, DQN, REINFORCE and AWR train."""

import abc
import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics
from simple_rl.nets.layers import Linear, by_dimension, parameter
from simple_rl.policies.distributions import Actions, Noise
from simple_rl.policies.policy import Decision, Policy, PolicySettings
from simple_rl.policies.values import BucketHead, ValueHead
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.tasks import Terms


class Sampled(NamedTuple):
    """The details of an actor-critic's decision."""

    history: History
    action: Float[Array, "batch action"]  # Before clipping and rate limiting.
    log_probability: Float[Array, " batch"]
    value: Float[Array, " batch"]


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
        return Decision(self.rate_limited(actions.clip(action), history), details)

    def __call__(self, history: History) -> tuple[Actions, Float[Array, "batch width"]]:
        """The actions, and the input of the value head. What is not used is compiled away."""
        features = self.actor(history)
        mean, logits = jnp.split(self.action_head(features), [self.layout.reals], axis=-1)
        logits = self.masked(logits, history)
        actions = Actions(mean, self.log_deviation, by_dimension(self.layout, logits))
        return actions, features if self.critic is None else self.critic(history)

    def cloning_loss(self, history: History, action: Float[Array, "batch action"]) -> Terms:
        actions, _ = self(history)
        nll = -actions.log_probability(self.choice(action, history))
        return {"loss": nll, "entropy": actions.entropy()}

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
