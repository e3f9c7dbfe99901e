"""The one interface of a world model. Observations and actions are flat arrays: see `Layout`."""

import abc
import dataclasses
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from simple_rl.data.batches import Batch, Buffer, History, Observations
from simple_rl.data.statistics import Statistics
from simple_rl.spaces.layouts import Layout, Layouts, with_given
from simple_rl.trainer.tasks import Terms

BAND = 1.645  # Standard deviations on either side that hold nine readings in ten.

Flat = Float[Array, "batch steps size"]


class Prediction(NamedTuple):
    """Of one step: a sample."""

    observation: Shaped[Array, "batch *observation"]
    reward: Float[Array, " batch"]
    terminated: Bool[Array, " batch"]
    # "disagreement", if present, is about 1 where the ensemble's spread is a typical step's change.
    info: dict[str, Float[Array, " batch"]]


class Forecast(NamedTuple):
    """Of several steps, open-loop: what a model expects after each action, from a history alone."""

    mean: Flat  # For a discrete dimension, its likeliest value.
    deviation: Flat
    reward: Float[Array, "batch steps"]
    ended: Float[Array, "batch steps"]  # The chance that the episode has terminated by then.
    samples: Float[Array, "batch samples steps size"]  # In an ensemble, member by member.


class WorldModel(eqx.Module):
    """The weights, and pure functions of them. Only `loss` and `step` must be defined."""

    @abc.abstractmethod
    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        """Each example's "loss", and whatever else is worth reporting. A key for each example."""

    def begin(self, history: History) -> Any:
        """The state after a real history: any pytree whose arrays begin with the batch axis."""
        return history

    @abc.abstractmethod
    def step(
        self, state: Any, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[Any, Prediction]: ...

    def observe(self, state: Any, observation: Observations) -> Any:
        """The state with another latest observation, in which the given dimensions are set."""
        return state.past.seeing(observation) if isinstance(state, History) else state

    def forecast(
        self,
        history: History,
        actions: Flat,
        given: Flat,
        layout: Layout,
        key: PRNGKeyArray,
        samples: int,
    ) -> Forecast:
        """By sampling. Of `given` it reads only the dimensions that the `layout` marks as given."""

        def step(state: Any, each: tuple[Array, Array, PRNGKeyArray]) -> tuple[Any, Any]:
            action, known = (jnp.repeat(x, samples, axis=0) for x in each[:2])
            state, (seen, *outcome, _) = self.step(state, action, each[2])
            if layout.given:
                state = self.observe(state, seen := with_given(seen, layout.given, known))
            return state, (seen, *outcome)

        def by_sample(x: Array) -> Array:
            return x.swapaxes(0, 1).reshape(-1, samples, len(x), *x.shape[2:]).astype(jnp.float32)

        first = self.begin(jax.tree.map(lambda x: jnp.repeat(x, samples, axis=0), history))
        steps = actions.swapaxes(0, 1), given.swapaxes(0, 1), jax.random.split(key, given.shape[1])
        seen, rewards, ends = jax.tree.map(by_sample, jax.lax.scan(step, first, steps)[1])
        moments = jax.tree.map(lambda x: _moments(x, layout.reals), seen)
        mean, deviation = jax.tree.transpose(jax.tree.structure(seen), None, moments)
        return Forecast(mean, deviation, rewards.mean(1), jax.lax.cummax(ends, 2).mean(1), seen)

    def adapted(self, statistics: Statistics) -> Self:
        """Called on the host before each epoch's training, to bring normalisers up to date."""
        return self

    def fitted(self, buffer: Buffer) -> Self:
        """Called on the host after `adapted`, for parts that are fitted in closed form."""
        return self

    def after(self, steps: Int[Array, ""]) -> Self:
        """Called after each gradient step with the number done, for a loss that has a schedule."""
        return self

    def calibrated(self, buffer: Buffer) -> Self:
        """Called on the host after each epoch's training, if any steps are held out."""
        return self

    def training_members(self) -> Self:
        """The model that a policy is trained in."""
        return self

    def held_out_members(self) -> Self | None:
        """A model that no policy is trained in, and that can therefore evaluate one."""
        return None


class StackedEnsemble(WorldModel):
    """The fields that `STACKED` names begin with an axis of members, the held-out ones last."""

    settings: eqx.AbstractVar[Any]  # With `members` and `held_out_members`.
    STACKED: eqx.AbstractClassVar[tuple[str, ...]]

    def training_members(self) -> Self:
        return self._subset(0, self.settings.members - self.settings.held_out_members)

    def held_out_members(self) -> Self | None:
        members, count = self.settings.members, self.settings.held_out_members
        return self._subset(members - count, members) if count else None

    def _subset(self, first: int, end: int) -> Self:
        """As an ensemble of these members alone."""
        parts = jax.tree.map(lambda x: x[first:end], {x: getattr(self, x) for x in self.STACKED})
        settings = dataclasses.replace(self.settings, members=end - first, held_out_members=0)
        return dataclasses.replace(self, **parts, settings=settings)


@runtime_checkable
class HasResiduals(Protocol):
    """A model whose chance is an additive residual, which a real step therefore reveals."""

    def residuals(self, history: History, actions: Flat, following: Flat) -> Flat: ...
    def step_with(self, state: Any, action: Array, residual: Array) -> tuple[Any, Prediction]: ...


class ModelSettings(abc.ABC):
    """What a config binds to `SimPLe.model`."""

    reads_images = False  # Whether observations come to it as frames, not as flat arrays.
    reads_mixed = False  # Whether it takes a frame with a flat array beside it.
    masks_readings = False  # Whether it takes NaN for a bad reading, or for no earlier action.
    skips_setpoints = False  # Whether it never reads `Layout.setpoints`, which hold the context.
    history: int = 1  # How many observations the model sees.
    steps: int = 1  # How many following steps a training example holds.

    @abc.abstractmethod
    def create(self, layouts: Layouts, generator: np.random.Generator) -> WorldModel:
        """Raises UsageError for spaces that it cannot model."""


@runtime_checkable
class HasMembers(Protocol):
    """The settings of an ensemble, whose model gives row `i` of a batch to member `i % members`."""

    members: int


@runtime_checkable
class HasTrunk(Protocol):
    """A model or a policy's torso with a part that the other may take over, if it is alike."""

    trunk: Any


def members_of(settings: ModelSettings | None) -> int:
    return settings.members if isinstance(settings, HasMembers) else 1


def _moments(seen: Float[Array, "batch samples steps *shape"], reals: int) -> tuple[Array, Array]:
    mean, deviation = seen.mean(1), jnp.sqrt(seen.var(1, ddof=min(seen.shape[1] - 1, 1)) + 1e-30)
    if seen.ndim == 4:  # No frames: its discrete dimensions take the mode of the samples.
        votes = (seen[:, :, None, :, reals:] == seen[:, None, :, :, reals:]).sum(1)
        likeliest = jnp.take_along_axis(seen[..., reals:], votes.argmax(1)[:, None], axis=1)[:, 0]
        mean, deviation = mean.at[..., reals:].set(likeliest), deviation.at[..., reals:].set(0)
    return mean, deviation
