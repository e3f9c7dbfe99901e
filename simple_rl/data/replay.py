"""The replay buffer: the store's steps as flat arrays, which compiled code can draw from."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import NDArray

from simple_rl.core.machine import check_memory
from simple_rl.data.batches import Buffer, ConstraintPenalty, Sampler, Table
from simple_rl.data.episodes import BASELINE, INTERVENED, LATE, EpisodeBatch
from simple_rl.data.reward_signal import guidance, informative_steps
from simple_rl.data.split import HELD_OUT, HeldOut
from simple_rl.data.statistics import Statistics, Summary
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.layouts import frame_of, vector_of

EARLY_ROWS, SAMPLED_OUTCOMES = 2000, 2000
MOST_MEASURED = 200_000  # Steps of a log, from which its statistics are taken.
USUAL_LENGTH = 500  # Episodes that terminate, under no time limit, may well grow this long.


class Replay:
    """Rows are only appended, so a row's number is its id, and a `buffer` stays valid for good.

    A segment takes a row for each of its observations. One that continues an episode repeats the
    observation that the last one ended on.
    """

    def __init__(
        self,
        codecs: Codecs,
        steps: int,
        held_out: HeldOut,
        initial_share: float | None = None,
        reward_clip: float | None = None,
        recency: float = 0.0,
        time_limit: int | None = None,
        bad_readings: Literal["none", "masked", "avoided"] = "none",
        imitates: bool = False,
    ) -> None:
        """Makes room for `steps` steps."""
        self._imitates = imitates
        self._codecs, self._held_out, self._initial_share = codecs, held_out, initial_share
        self.rows = self.steps = self._initial_rows = self._episodes = 0
        self._reward_clip, self._recency, self._time_limit = reward_clip, recency, time_limit
        self._bad_readings = bad_readings  # A model that cannot mask them avoids their steps.
        self._last_rows: dict[int, int] = {}  # Of each stream's latest episode.
        # Vectors get the most that they could need, as a power of two, so that runs of about the
        # same length share compiled code. Frames are dear, and get more room only if they must.
        ample = 1 << (2 * max(steps, 1) - 1).bit_length()
        capacity = steps * 5 // 4 + 64 if codecs.observation.images else ample
        self._table, self._episode, self._is_step, self._is_late = self._empty(capacity, steps)

    def extend(
        self,
        batches: Iterable[EpisodeBatch],
        initial: bool = False,
        relabel: Callable[[EpisodeBatch], Iterable[EpisodeBatch]] | None = None,
    ) -> None:
        for batch in self._held_out.split(batches, self.steps):
            self._append(batch, initial)
            self.steps += batch.steps
            self._last_rows[batch.stream] = self.rows - 1
            for copy in relabel(batch) if relabel else ():
                self._append(copy, expert=False)
        if initial:
            self._initial_rows = self.rows

    def _append(self, batch: EpisodeBatch, expert: bool) -> None:
        (steps, ages), lengths, first = batch.positions(), batch.lengths, self.rows
        steps, lasts = first + steps, first + np.cumsum(lengths + 1) - 1
        self._make_room(end := int(lasts[-1]) + 1)
        table, seen = self._table, self._codecs.observation.encode(batch.arrays)
        if table.missing is not None:
            table.missing[first:end] = np.isnan(seen)
            for column in seen.T:
                column[:] = filled(column)
        for column, values in zip(*map(jax.tree.leaves, (table.observations, seen)), strict=True):
            column[first:end] = values
        episode, age, limit = self._episodes, 0, self._reward_clip or np.inf
        if batch.continues:
            episode, age = (x[self._last_rows[batch.stream]] for x in (self._episode, table.age))
        table.actions[steps] = self._codecs.action.layout.not_blank(
            self._codecs.action.encode(batch.arrays)
        )
        table.actions[lasts] = self._codecs.action.layout.blank
        table.rewards[steps] = np.clip(batch.arrays["rewards"], -limit, limit)
        table.terminated[lasts - 1] = batch.terminated
        table.age[steps], table.age[lasts] = age + ages, age + lengths
        table.held_out[steps], self._is_step[steps] = batch.arrays[HELD_OUT], True
        table.expert[steps] = expert | (batch.note(BASELINE) == 1) | (batch.note(INTERVENED) == 1)
        self._is_late[steps] = batch.note(LATE) == 1
        self._episode[first:end] = episode + np.repeat(np.arange(len(lengths)), lengths + 1)
        self.rows, self._episodes = end, max(self._episodes, int(episode) + len(lengths))

    def _empty(self, capacity: int, steps: int) -> Any:
        """The host's arrays stand where the device's will."""
        observation, action = self._codecs.layouts
        check_memory(capacity * (observation.bytes + action.bytes + 64), f"{steps:,} steps")

        def column(shape: tuple[int, ...], dtype: Any) -> Any:
            return _aligned_zeros((capacity, *shape), dtype)

        table = Table(
            observations=observation.make(column),
            actions=action.make(column),
            rewards=column((), np.float32),
            terminated=column((), bool),
            age=column((), np.int32),
            held_out=column((), bool),
            missing=None if self._bad_readings == "none" else column((observation.size,), bool),
            expert=column((), bool),
        )
        return table, column((), np.int32), column((), bool), column((), bool)

    def _make_room(self, rows: int) -> None:
        if rows > len(self._episode):
            old = (self._table, self._episode, self._is_step, self._is_late)
            new = self._empty(2 * rows, self.steps)
            for before, after in zip(*map(jax.tree.leaves, (old, new)), strict=True):
                after[: self.rows] = before[: self.rows]
            self._table, self._episode, self._is_step, self._is_late = new

    def buffer(self) -> Buffer:
        """Of the rows so far. It shares their memory, and reads none that are appended later."""
        table, is_step = self._indexed(), self._is_step
        rewards = table.rewards[is_step]
        controls = table.actions[is_step, : self._codecs.action.layout.reals]
        trained_on = table.rewards[is_step & ~table.held_out].astype(np.float64)
        scale: Any = np.float32(np.sqrt((trained_on**2).sum() / max(len(trained_on), 1)) or 1)
        has_endings = table.terminated.any()
        length = self._time_limit or max(self.longest_episode, USUAL_LENGTH * has_endings, 1)
        # More time passed in a late step than its row can say.
        timely = usable = is_step & ~self._is_late if (is_step > self._is_late).any() else is_step
        if self._bad_readings == "avoided":
            usable = usable & ~np.roll(table.missing.any(1), -1) & ~table.missing.any(1)
        spread = _floats((trained_on.std() if len(trained_on) else 0) or scale)
        return Buffer(
            table,
            training=self._sampler(usable & ~table.held_out, self._recency),
            held_out=self._sampler(usable & table.held_out, self._recency),
            beginnings=self._sampler(is_step & (table.age == 0), self._recency),
            steps=self._sampler(timely, recency=0),
            reward_scale=scale,
            has_signal=(rewards != rewards[:1]).any() | (rewards.any() & has_endings),
            rewarded_steps=np.int32(np.count_nonzero(trained_on)),  # type: ignore[arg-type]
            informative_steps=np.int32(informative_steps(rewards, controls, has_endings)),  # type: ignore[arg-type]
            guidance=_floats(guidance(rewards, controls, has_endings)),
            has_endings=has_endings,
            episode_length=_floats(length),
            reward_spread=spread,
            penalty=self._penalty(max(scale, spread)),
            expert=self._sampler(table.expert, recency=0) if self._imitates else None,
            expert_range=self.range_of(table.expert) if self._imitates else None,
        )

    def range_of(self, steps: NDArray[np.bool_] | None = None) -> Any:
        """[2, reals]: the lowest and highest readings before and after these steps, or else all."""
        rows, layout = (
            np.flatnonzero(self._is_step if steps is None else steps),
            self._codecs.observation.layout,
        )
        if not (layout.reals and len(rows)):
            return np.zeros((2, layout.reals), np.float32)
        seen = vector_of(self._table.observations)[np.union1d(rows, rows + 1), : layout.reals]
        return np.stack([seen.min(0), seen.max(0)])

    @property
    def expert_rewards(self) -> NDArray[np.float32]:
        return np.asarray(self._table.rewards[self._table.expert])

    def _indexed(self) -> Any:
        """The table, with a fresh index of the order of time."""
        episode, age = self._episode[: self.rows], self._table.age[: self.rows]
        lengths = np.zeros(self._episodes, np.int32)
        np.maximum.at(lengths, episode, age)
        remaining, position, order = np.zeros((3, len(self._episode)), np.int32)
        remaining[: self.rows] = lengths[episode] - age
        position[: self.rows] = (np.cumsum(lengths + 1) - lengths - 1)[episode] + age
        # Of the two rows where segments meet, the later one has the action.
        np.maximum.at(order, position[: self.rows], np.arange(self.rows, dtype=np.int32))
        return self._table._replace(remaining=remaining, position=position, order=order)

    def _penalty(self, weight: float) -> ConstraintPenalty | None:
        table, layout = self._table, self._codecs.observation.layout
        if not layout.limits:
            return None
        deviation = vector_of(table.observations)[: max(self.rows, 1)].std(0, dtype=float)
        inverse = 1 / np.where(deviation > 0, deviation, 1)
        penalty = ConstraintPenalty(layout.limit_arrays, *map(_floats, (inverse, weight, 0)))
        rewards = table.rewards - np.roll(penalty.cost(table.observations), -1) * self._is_step
        return penalty._replace(rewards=_floats(rewards))

    def _sampler(self, chosen: NDArray[np.bool_], recency: float) -> Sampler:
        found = np.flatnonzero(chosen)
        rows = np.zeros(len(chosen), np.int32)
        rows[: len(found)] = found
        initial, share = np.searchsorted(found, self._initial_rows), self._initial_share
        if share is None or initial in (0, len(found)):
            share = float(initial / max(len(found), 1))
        return Sampler._make([rows, *np.int32([len(found), initial]), *_floats([share, recency])])  # type: ignore[arg-type, misc]

    @property
    def longest_episode(self) -> int:
        return int(self._table.age.max())

    def statistics(self) -> Statistics:
        """Of the training steps alone, or held-out error would flatter the model."""
        table, layout = self._table, self._codecs.observation.layout
        rows = np.flatnonzero(self._is_step & ~table.held_out)
        touched = np.union1d(rows, rows + 1)
        flat = vector_of(table.observations)
        reals = flat.reshape(len(flat), -1)[:, : layout.reals]
        frames = frame_of(table.observations)[touched[:EARLY_ROWS:7]]
        if table.missing is not None:
            rows = rows[:: len(rows) // MOST_MEASURED + 1]
            touched = np.union1d(rows, rows + 1)
            missing = table.missing[: self.rows, : layout.reals]
            reals = np.where(missing, np.float32("nan"), reals[: self.rows])
        sample = rows[:: len(rows) // SAMPLED_OUTCOMES + 1]
        return Statistics(
            observations=Summary.of(reals[touched]),
            changes=Summary.of(reals[rows + 1] - reals[rows]),
            rewards=Summary.of(table.rewards[rows, None]),
            actions=Summary.of(table.actions[rows, : self._codecs.action.layout.reals]),
            frames=frames,
            outcomes=np.column_stack([reals[sample + 1], table.rewards[sample]]),
        )


def filled(values: NDArray[Any]) -> NDArray[Any]:
    """Each NaN takes the last number before it, or else the first after it."""
    known = ~np.isnan(values)
    latest = np.maximum.accumulate(np.where(known, np.arange(len(values)), known.argmax()))
    return np.asarray(values[latest])


def _floats(values: Any) -> Any:
    return np.asarray(values, np.float32)


def _aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    """On a CPU, JAX uses such an array where it lies, so that frames are in memory once."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
