"""Fills the buffer from episodes, on the host, and measures what is in it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simple_rl.data.batches import Buffer, Pool, Table
from simple_rl.data.episodes import Episode
from simple_rl.envs.codec import Codecs
from simple_rl.run.errors import check_memory
from simple_rl.run.kinds import Range, Size


@dataclass(frozen=True)
class HeldOut:
    """Whole blocks of steps are held out by their position alone, so none ever changes sides."""

    share: Annotated[float, Range(0, 0.5)] = 0.125
    block: Size = 8

    def covers(self, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
        block = steps // self.block
        return np.asarray(np.floor((block + 1) * self.share) > np.floor(block * self.share))


class Summary(NamedTuple):
    """Of each column of some data."""

    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Summary":
        values = values.astype(np.float64)
        low, high = values.min(0), values.max(0)
        return cls(values.mean(0), np.where(low < high, values.std(0), 0), low, high)


class Statistics(NamedTuple):
    """Of the real-valued entries of observations, of their change in one step, and of rewards."""

    observations: Summary
    changes: Summary
    rewards: Summary


class Replay:
    def __init__(
        self, codecs: Codecs, steps: int, held_out: HeldOut, initial_share: float | None = None
    ) -> None:
        """Makes room for `steps` steps, even if each is an episode of its own."""
        self._codecs, self._held_out, self._initial_share = codecs, held_out, initial_share
        self.rows = self.steps = self._initial_rows = 0
        observation, action = codecs.layouts
        # A power of two, so that runs of about the same length share compiled code.
        capacity = 1 << (2 * max(steps, 1) - 1).bit_length()
        check_memory(2 * capacity * (4 * (observation.size + action.size) + 26), f"{steps:,} steps")
        zeros: Any = np.zeros  # The host's arrays stand where the device's will.
        self._table: Any = Table(
            observations=zeros((capacity, observation.size), np.float32),
            actions=zeros((capacity, action.size), np.float32),
            rewards=zeros(capacity, np.float32),
            terminated=zeros(capacity, bool),
            age=zeros(capacity, np.int32),
            remaining=zeros(capacity, np.int32),
            held_out=zeros(capacity, bool),
        )

    def extend(self, episodes: Iterable[Episode], initial: bool = False) -> None:
        table = self._table
        for episode in episodes:
            steps = np.arange(episode.steps)
            first, last = self.rows, self.rows + episode.steps
            table.observations[first : last + 1] = self._codecs.observation.encode(episode.arrays)
            table.actions[first:last] = self._codecs.action.encode(episode.arrays)
            table.actions[last] = self._codecs.action.layout.blank
            table.rewards[first:last] = episode.arrays["rewards"]
            table.terminated[last - 1] = episode.terminated
            table.age[first : last + 1] = np.arange(episode.steps + 1)
            table.remaining[first:last] = episode.steps - steps
            table.held_out[first:last] = self._held_out.covers(self.steps + steps)
            self.rows, self.steps = last + 1, self.steps + episode.steps
        if initial:
            self._initial_rows = self.rows

    def buffer(self) -> Buffer:
        table = self._table
        is_step = table.remaining > 0
        rewards = table.rewards[is_step].astype(np.float64)
        scale: Any = np.float32(np.sqrt((rewards**2).sum() / max(self.steps, 1)) or 1)
        return Buffer(
            table,
            training=self._pool(is_step & ~table.held_out),
            held_out=self._pool(is_step & table.held_out),
            beginnings=self._pool(is_step & (table.age == 0)),
            reward_scale=scale,
            has_signal=(rewards != rewards[:1]).any() | (rewards.any() & table.terminated.any()),
        )

    def step_rows(self) -> NDArray[np.int32]:
        """The row of each step, in order."""
        return np.flatnonzero(self._table.remaining[: self.rows]).astype(np.int32)

    @property
    def longest_episode(self) -> int:
        return int(self._table.age.max())

    def statistics(self) -> Statistics:
        reals = self._table.observations[: self.rows, : self._codecs.observation.layout.reals]
        rows = self.step_rows()
        return Statistics(
            observations=Summary.of(reals),
            changes=Summary.of(reals[rows + 1] - reals[rows]),
            rewards=Summary.of(self._table.rewards[rows, None]),
        )

    def _pool(self, chosen: NDArray[np.bool_]) -> Pool:
        found = np.flatnonzero(chosen)
        rows = np.zeros(len(chosen), np.int32)
        rows[: len(found)] = found
        initial = np.searchsorted(found, self._initial_rows)
        share = self._initial_share
        if share is None or initial in (0, len(found)):
            share = float(initial / max(len(found), 1))
        pool: Any = (rows, np.int32(len(found)), np.int32(initial), np.float32(share))
        return Pool(*pool)
