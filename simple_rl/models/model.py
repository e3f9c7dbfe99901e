"""What a world model offers. Observations and actions are flat arrays: see `Layout`."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from simple_rl.data.batches import Batch, History
from simple_rl.data.replay import Statistics
from simple_rl.spaces.layouts import Layouts
from simple_rl.trainer.tasks import Terms


class Prediction(NamedTuple):
    observation: Shaped[Array, "batch *observation"]
    reward: Float[Array, " batch"]
    terminated: Bool[Array, " batch"]
    # "disagreement", if present, is about 1 where doubt is as large as a typical step's change.
    info: dict[str, Float[Array, " batch"]]


BAND = 1.645  # Standard deviations on either side that hold nine readings in ten.


class Forecast(NamedTuple):
    """What a model expects after each of some actions, from a history alone."""

    mean: Float[Array, "batch steps size"]  # For a discrete entry, its likeliest class.
    deviation: Float[Array, "batch steps size"]
    reward: Float[Array, "batch steps"]
    ended: Float[Array, "batch steps"]  # The chance that the episode has terminated by then.


class WorldModel(eqx.Module):
    """The weights, and three pure functions of them."""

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

    def step_given(
        self,
        state: Any,
        action: Float[Array, "batch action"],
        key: PRNGKeyArray,
        given: Callable[[Float[Array, "batch size"]], Float[Array, "batch size"]],
    ) -> tuple[Any, Prediction]:
        """`step` under `Env.given`: `given` puts the known entries into a predicted observation.

        A model whose state is no history, or whose reward reads that observation, overrides this.
        """
        following, prediction = self.step(state, action, key)
        prediction = prediction._replace(observation=given(prediction.observation))
        if isinstance(state, History):
            following = state.then(action, prediction.observation)
        return following, prediction

    def adapted(self, statistics: Statistics) -> Self:
        """Called on the host before each epoch's training, to bring normalisers up to date."""
        return self

    def after(self, steps: Int[Array, ""]) -> Self:
        """Called after each gradient step with the number done, for a loss that has a schedule."""
        return self


class ModelSettings(abc.ABC):
    """What a config binds to `SimPLe.model`."""

    reads_images = False  # Whether observations come to it as frames, not as flat arrays.
    reads_mixed = False  # Whether it takes a frame with a flat array beside it.
    masks_readings = False  # Whether it takes NaN for a bad reading, or for no earlier action.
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
