"""A policy: one or two towers that read a history, under an action head and a value head."""

import abc
import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.data.batches import History
from simple_rl.data.replay import Statistics
from simple_rl.envs.codec import Layout, Layouts
from simple_rl.networks.layers import Linear, by_entry, parameter
from simple_rl.policies.distributions import Actions
from simple_rl.policies.values import BucketHead, ValueHead


class Tower(eqx.Module):
    @abc.abstractmethod
    def __call__(self, history: History) -> Float[Array, "batch width"]: ...

    def adapted(self, statistics: Statistics, trained: bool) -> Self:
        """With its normalisers up to date. Once `trained`, it must compute what it did before."""
        return self


class Policy(eqx.Module):
    actor: Tower
    critic: Tower | None  # None where the value head reads the actor's tower.
    action_head: Linear
    log_deviation: Float[Array, " reals"]
    value_head: ValueHead | BucketHead
    layout: Layout = eqx.field(static=True)

    def __call__(self, history: History) -> tuple[Actions, Float[Array, "batch width"]]:
        """The actions, and the input of the value head. What is not used is compiled away."""
        features = self.actor(history)
        mean, logits = jnp.split(self.action_head(features), [self.layout.reals], axis=-1)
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

    reads_images = False
    frames: int
    width: int
    towers: int

    @abc.abstractmethod
    def tower(self, layouts: Layouts, generator: np.random.Generator) -> Tower: ...

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        return cls(**record)

    def value_head(self) -> ValueHead | BucketHead:
        return ValueHead.create(self.width)

    def create(self, layouts: Layouts, generator: np.random.Generator) -> Policy:
        return Policy(
            actor=self.tower(layouts, generator),
            critic=self.tower(layouts, generator) if self.towers == 2 else None,
            action_head=Linear.create(generator, self.width, layouts.action.features, gain=0.01),
            log_deviation=parameter(np.full(layouts.action.reals, -0.5)),
            value_head=self.value_head(),
            layout=layouts.action,
        )
