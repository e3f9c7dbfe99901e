"""Real steps as arrays of a fixed size, and the windows that compiled code draws from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped
from numpy.typing import NDArray

from simple_rl.spaces.layouts import LimitArrays, vector_of

# One array, [*batch, *observation]. Where images come with other parts, a dict of such arrays.
Observations = Any


class History(NamedTuple):
    """The latest observations, and the actions between them.

    Before an episode's start, its first observation repeats and the actions are blank.
    """

    observations: Observations  # [batch, frames, *observation]
    actions: Float[Array, "batch frames-1 action"]

    @classmethod
    def first(cls, observation: Observations, blank: Any, frames: int) -> "History":
        """At an episode's start. `observation` is a batch, and `blank` one action."""
        observations = jax.tree.map(lambda x: jnp.repeat(x[:, None], frames, axis=1), observation)
        count = len(jax.tree.leaves(observation)[0])
        return cls(observations, jnp.broadcast_to(blank, (count, frames - 1, len(blank))))

    @property
    def observation(self) -> Observations:
        """The latest."""
        return jax.tree.map(lambda x: x[:, -1], self.observations)

    @property
    def past(self) -> "Past":
        return Past(jax.tree.map(lambda x: x[:, :-1], self.observations), self.actions)

    def after(self, action: Float[Array, "batch action"]) -> "Past":
        longer = self.observations, _appended(self.actions, action)
        return Past(*jax.tree.map(lambda x: x[:, 1:], longer))

    def then(self, action: Float[Array, "batch action"], observation: Observations) -> "History":
        return self.after(action).seeing(observation)

    def part(self, select: Callable[[Observations], Array]) -> "History":
        return History(select(self.observations), self.actions)

    def completed(self, usual: Float[Array, " size"]) -> "History":
        """A NaN takes the nearest known value, as if the plant had stood still, or else `usual`."""
        seen, actions = (
            jnp.flip(forward_filled(jnp.flip(forward_filled(x), -2)), -2) for x in self
        )
        return History(jnp.where(jnp.isnan(seen), usual, seen), jnp.nan_to_num(actions))

    def latest(self, frames: int) -> "History":
        skip = self.actions.shape[1] + 1 - frames
        return History(*jax.tree.map(lambda x: x[:, skip:], tuple(self)))


class Past(NamedTuple):
    """A history that still lacks its latest observation."""

    observations: Observations  # [batch, frames-1, *observation]
    actions: Float[Array, "batch frames-1 action"]

    def seeing(self, observation: Observations) -> History:
        return History(jax.tree.map(_appended, self.observations, observation), self.actions)


def forward_filled(values: Float[Array, "*batch rows size"]) -> Float[Array, "*batch rows size"]:
    """Each NaN takes the number in the row before it."""
    places = jnp.where(jnp.isnan(values), 0, jnp.arange(values.shape[-2])[:, None])
    return jnp.take_along_axis(values, jax.lax.cummax(places, values.ndim - 2), axis=-2)


def _appended(
    earlier: Shaped[Array, "batch frames *shape"], latest: Shaped[Array, "batch *shape"]
) -> Shaped[Array, "batch frames+1 *shape"]:
    return jnp.concatenate([earlier, latest[:, None]], axis=1)


class Batch(NamedTuple):
    """A history, and the steps that followed it. No window joins two episodes."""

    history: History
    actions: Float[Array, "batch steps action"]
    observations: Observations  # [batch, steps, *observation], after each action.
    rewards: Float[Array, "batch steps"]
    terminated: Bool[Array, "batch steps"]
    mask: Bool[Array, "batch steps"]  # False past the episode's end, or across the held-out line.
    history_mask: Bool[Array, "batch frames-1"]  # The same for the steps within the history.


class Sampler(NamedTuple):
    """Rows to draw from, in the order of arrival, and so with the initial episodes first."""

    rows: Int[Array, " capacity"]
    size: Int[Array, ""]
    initial_size: Int[Array, ""]
    initial_share: Float[Array, ""]
    recency: Float[Array, ""]  # The chance of one of the run's own rows is its place to this power.

    def all(self) -> NDArray[np.int32]:
        """On the host."""
        return np.asarray(self.rows)[: int(self.size)]

    def draw(self, key: PRNGKeyArray, count: int) -> Int[Array, " count"]:
        side, place = jax.random.uniform(key, (2, count))
        initial = side < self.initial_share
        place = jnp.where(initial, place, place ** (1 / (1 + self.recency)))
        first = jnp.where(initial, 0, self.initial_size)
        end = jnp.where(initial, self.initial_size, self.size)
        index = first + (place * (end - first)).astype(jnp.int32)
        return self.rows[jnp.minimum(index, end - 1)]


class Table(NamedTuple):
    """A row for each observation, with the step that began there. The next row has what it led to.

    A segment's last row has a blank action. Where streams take turns, the segments of an episode
    lie apart, so any other move in time goes through `shifted`.
    """

    observations: Observations  # [capacity, *observation]
    actions: Float[Array, "capacity action"]
    rewards: Float[Array, " capacity"]
    terminated: Bool[Array, " capacity"]
    age: Int[Array, " capacity"]  # Steps since the episode began.
    held_out: Bool[Array, " capacity"]
    # Where a log has bad readings. `observations` holds the last good one, as a controller would.
    missing: Bool[Array, "capacity size"] | None
    expert: Bool[Array, " capacity"]  # Whether the action is a demonstration's, or the baseline's.
    # The index, which each buffer gets afresh.
    remaining: Int[Array, " capacity"] = None  # type: ignore[assignment] # Steps to the end.
    position: Int[Array, " capacity"] = None  # type: ignore[assignment] # In `order`.
    order: Int[Array, " capacity"] = None  # type: ignore[assignment] # Episode by episode.

    def shifted(self, rows: Int[Array, "*batch"], steps: Any) -> Int[Array, "*batch"]:
        """So many steps later or earlier, but no further than the episode goes."""
        return self.order[
            self.position[rows] + jnp.clip(steps, -self.age[rows], self.remaining[rows])
        ]

    def observed(self, rows: Int[Array, "*batch"], masked: bool = False) -> Observations:
        """With `masked`, here and below, what is not known is NaN."""
        seen = jax.tree.map(lambda x: x[rows], self.observations)
        return (
            jnp.where(self.missing[rows], jnp.nan, seen)
            if masked and self.missing is not None
            else seen
        )

    def history(self, rows: Int[Array, " batch"], frames: int, masked: bool = False) -> History:
        back, now = jnp.arange(frames - 1, 0, -1), rows[:, None]
        past, exists = self.shifted(now, -back), back <= self.age[now]
        actions = self.actions[jnp.where(exists, past, self.shifted(now, self.remaining[now]))]
        return History(
            self.observed(jnp.concatenate([past, now], axis=1), masked),
            jnp.where(exists[..., None], actions, jnp.nan) if masked else actions,
        )

    def batch(
        self, rows: Int[Array, " batch"], frames: int, steps: int = 1, masked: bool = False
    ) -> Batch:
        ahead, back, now = jnp.arange(steps), jnp.arange(frames - 1, 0, -1), rows[:, None]
        at = self.shifted(now, jnp.minimum(ahead, self.remaining[now] - 1))
        side = self.held_out[now]
        return Batch(
            history=self.history(rows, frames, masked),
            actions=self.actions[at],
            observations=self.observed(at + 1, masked),
            rewards=self.rewards[at],
            terminated=self.terminated[at],
            mask=(ahead < self.remaining[now]) & (self.held_out[at] == side),
            history_mask=(back <= self.age[now])
            & (self.held_out[self.shifted(now, -back)] == side),
        )


class ConstraintPenalty(NamedTuple):
    """`Limits.observations`, as a cost that a learner pays and that the model never sees."""

    limits: LimitArrays
    inverse: Float[Array, " size"]  # Of each dimension's standard deviation.
    weight: Float[Array, ""]
    rewards: Float[Array, " capacity"]  # The table's, less their cost.

    def cost(self, observation: Any) -> Any:
        """`weight * (3 e / (e + 0.05) + 15 e)`, where `e` is the excess in standard deviations.

        It is steepest at the limit, so that no reward pays for going even a little past it.
        """
        flat = vector_of(observation)
        low, high = self.limits.at(flat)
        excess = (((flat - high).clip(0) + (low - flat).clip(0)) * self.inverse).clip(0, 5)
        return self.weight * (3 * excess / (excess + 0.05) + 15 * excess).sum(-1)


class Buffer(NamedTuple):
    """A snapshot of all real steps so far. Its shapes are fixed, so no later one recompiles."""

    table: Table
    training: Sampler
    held_out: Sampler
    beginnings: Sampler
    steps: Sampler  # Training and held-out alike, for a learner that is not judged by either.
    reward_scale: Float[Array, ""]  # Root mean square, or 1 while all rewards are 0.
    has_signal: Bool[Array, ""]  # Whether rewards have varied, or an ending has cut some short.
    rewarded_steps: Int[Array, ""]  # The training steps whose reward is not 0.
    informative_steps: Int[Array, ""]  # See `reward_signal`.
    guidance: Float[Array, ""]  # Likewise.
    has_endings: Bool[Array, ""]  # Whether an episode has terminated.
    episode_length: Float[Array, ""]  # The time limit, or a guess at what one would be.
    reward_spread: Float[Array, ""]  # How much a step's reward can be expected to vary.
    penalty: ConstraintPenalty | None = None
    # In a run that imitates: the expert's steps, and the range of the readings that they had.
    expert: Sampler | None = None
    expert_range: Float[Array, "2 reals"] | None = None

    def penalized(self) -> "Buffer":
        """With the rewards that a learner is to go by."""
        if self.penalty is None:
            return self
        table = self.table._replace(rewards=self.penalty.rewards)
        return self._replace(table=table)


@dataclass(frozen=True)
class WindowSampler:
    """A source of batches for the trainer, whose data is a `Buffer`."""

    split: Literal["training", "held_out", "expert"]
    size: int
    frames: int
    steps: int = 1
    masked: bool = False

    def __call__(self, buffer: Buffer, key: PRNGKeyArray, step: Int[Array, ""]) -> Batch:
        rows = getattr(buffer, self.split).draw(key, self.size)
        return buffer.table.batch(rows, self.frames, self.steps, self.masked)
