"""Fills the buffer from episodes, on the host, and measures what is in it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from simple_rl.config.ranges import Range, Size
from simple_rl.core.machine import check_memory
from simple_rl.data.batches import Buffer, ConstraintPenalty, Sampler, Table
from simple_rl.data.episodes import EpisodeBatch, Episode
from simple_rl.data.reward_signal import evidence
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.fields import LARGEST
from simple_rl.spaces.layouts import frame_of, vector_of

EARLY_ROWS = 2000
MOST_MEASURED = 200_000  # Steps of a log, from which its statistics are taken.
LONGEST_BLOCK = 400
USUAL_LENGTH = 500  # Episodes that terminate, under no time limit, may well grow this long.


@dataclass(frozen=True)
class HeldOut:
    """Whole blocks of steps are held out by their position alone, so none ever changes sides."""

    share: Annotated[float, Range(0, 0.5)] = 0.125
    block: Size | None = 8  # None gives a log a few long stretches.

    def fitted(self, initial_steps: int) -> "HeldOut":
        fitting = min(max(int(initial_steps * self.share / 2), 8), LONGEST_BLOCK)
        return HeldOut(self.share, self.block or fitting)

    def covers(self, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
        block = steps // (self.block or 1)
        return np.asarray(np.floor((block + 1) * self.share) > np.floor(block * self.share))


class Summary(NamedTuple):
    """Of each column of some data."""

    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    resting: Any = 0.0  # The share of the values that are exactly the median.
    graded: Any = True  # Whether it takes more values than a flag or a switch does.

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Summary":
        values = values.astype(np.float64)
        known: Any = ~np.isnan(values)
        if known.all():
            known = True
        else:  # A column with no reading at all counts as zeros.
            values, known = np.nan_to_num(values), known | ~known.any(0)
        low, high = (
            values.min(0, initial=np.inf, where=known),
            values.max(0, initial=-np.inf, where=known),
        )
        deviation = np.where(low < high, values.std(0, where=known), 0)
        sample = values[:: len(values) // 1000 + 1]
        resting = (sample == np.median(sample, 0)).mean(0) if len(sample) else 0.0
        graded = np.count_nonzero(np.diff(np.sort(sample, 0), axis=0), axis=0) > 2
        return cls(values.mean(0, where=known), deviation, low, high, resting, graded)


class Statistics(NamedTuple):
    """Of the real-valued entries of observations, of their change in one step, and of rewards."""

    observations: Summary
    changes: Summary
    rewards: Summary
    # For images: a sample of the earliest frames, which therefore soon stops changing.
    frames: NDArray[Any] = np.zeros(0)
    actions: Summary | None = None

    def calmed(self) -> "Statistics":
        """An entry that mostly rests counts by its range: by its small deviation, its rare moves
        would drown the others. Those that also flicker, as contact forces do, tell little of what
        comes next, so however many they are, they share the weight of one.
        """
        seen = self.observations
        flicker = np.minimum(self.changes.deviation / np.maximum(seen.deviation, 1e-30), 1)
        crowd = (seen.resting * flicker) ** 2 * seen.graded

        def calm(x: Summary) -> Summary:
            spikes = (2 + crowd * crowd.sum()) * (x.high - x.low) * x.resting**2
            return x._replace(deviation=x.deviation + spikes)

        return self._replace(observations=calm(seen), changes=calm(self.changes))


# An episode to copies of stretches of it, each with the step at which it begins.
Relabel = Callable[[Episode], Iterable[tuple[int, Episode]]]


class Replay:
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
    ) -> None:
        """Makes room for `steps` steps. An episode takes a row more than it has steps."""
        self._codecs, self._held_out, self._initial_share = codecs, held_out, initial_share
        self.rows = self.steps = self._initial_rows = 0
        self._reward_clip, self._recency, self._time_limit = reward_clip, recency, time_limit
        self._bad_readings = bad_readings  # A model that cannot mask them avoids their steps.
        self._last_rows: dict[int, int] = {}  # Of each stream's latest episode.
        # Vectors get the most that they could need, as a power of two, so that runs of about the
        # same length share compiled code. Frames are dear, and get more room only if they must.
        ample = 1 << (2 * max(steps, 1) - 1).bit_length()
        capacity = steps * 5 // 4 + 64 if codecs.observation.images else ample
        self._table = self._empty(capacity, steps)

    def extend(
        self,
        records: Iterable[Episode | EpisodeBatch],
        initial: bool = False,
        relabel: Relabel | None = None,
    ) -> None:
        """What `relabel` makes of an episode is held out where the steps that it copies are."""
        for record in records:
            if isinstance(record, EpisodeBatch) and relabel:
                self.extend(record.split(), relabel=relabel)
                continue
            held_out = self._held_out.covers(self.steps + np.arange(record.steps))
            self.steps += record.steps
            if isinstance(record, EpisodeBatch):
                self._append(record, held_out)
                continue
            age = self._reopen(record.stream, record.steps) if record.continues else 0
            self._append(EpisodeBatch.of([record]), held_out, age)
            self._last_rows[record.stream] = self.rows - 1
            for first, copy in relabel(record) if relabel else ():
                self._append(EpisodeBatch.of([copy]), held_out[first : first + copy.steps])
        if initial:
            self._initial_rows = self.rows

    def _append(self, bundle: EpisodeBatch, held_out: NDArray[np.bool_], age: int = 0) -> None:
        (episodes, ages), lengths = bundle.positions(), bundle.lengths
        first, steps = self.rows, self.rows + np.arange(bundle.steps) + episodes
        lasts = first + np.cumsum(lengths + 1) - 1
        self._make_room(end := int(lasts[-1]) + 1)
        seen = self._codecs.observation.encode(bundle.arrays)
        if self._table.missing is not None:
            self._table.missing[first:end] = np.isnan(seen)
            for column in seen.T:
                column[:] = filled(column)
        table, limit = self._table, self._reward_clip or np.inf
        for column, values in zip(*map(jax.tree.leaves, (table.observations, seen)), strict=True):
            column[first:end] = values
        table.actions[steps] = self._codecs.action.encode(bundle.arrays)
        table.actions[lasts] = self._codecs.action.layout.blank
        table.rewards[steps] = np.clip(bundle.arrays["rewards"], -limit, limit)
        table.terminated[lasts - 1] = bundle.terminated
        table.age[steps], table.age[lasts] = age + ages, age + lengths
        table.remaining[steps] = lengths[episodes] - ages
        table.held_out[steps] = held_out
        self.rows = end

    def _reopen(self, stream: int, more: int) -> int:
        """Moves the stream's latest episode to the table's end, to go on there. Gives its age."""
        last = self._last_rows[stream]
        steps = int(self._table.age[last])
        first = last - steps
        if last + 1 < self.rows:
            for column in jax.tree.leaves(self._table):
                column[first : self.rows] = np.roll(column[first : self.rows], -steps - 1, axis=0)
            self._last_rows = {
                each: row - (steps + 1) * (row > last) for each, row in self._last_rows.items()
            }
        self.rows -= 1  # The next piece begins with the same observation.
        self._table.remaining[self.rows - steps : self.rows] += more
        return steps

    def _empty(self, capacity: int, steps: int) -> Any:
        """The host's arrays stand where the device's will."""
        observation, action = self._codecs.layouts
        check_memory(capacity * (observation.bytes + action.bytes + 52), f"{steps:,} steps")
        return Table(
            observations=observation.make(
                lambda shape, kind: _aligned_zeros((capacity, *shape), kind)
            ),
            actions=_aligned_zeros((capacity, action.size), np.float32),
            rewards=_aligned_zeros((capacity,), np.float32),
            terminated=_aligned_zeros((capacity,), bool),
            age=_aligned_zeros((capacity,), np.int32),
            remaining=_aligned_zeros((capacity,), np.int32),
            held_out=_aligned_zeros((capacity,), bool),
            missing=None
            if self._bad_readings == "none"
            else _aligned_zeros((capacity, observation.size), bool),
        )

    def _make_room(self, rows: int) -> None:
        if rows > len(self._table.age):
            old, self._table = self._table, self._empty(2 * rows, self.steps)
            for before, after in zip(*map(jax.tree.leaves, (old, self._table)), strict=True):
                after[: self.rows] = before[: self.rows]

    def buffer(self) -> Buffer:
        table = self._table
        is_step = table.remaining > 0
        rewards = table.rewards[is_step]
        efforts = table.actions[is_step, : self._codecs.action.layout.reals]
        trained_on = table.rewards[is_step & ~table.held_out].astype(np.float64)
        scale: Any = np.float32(np.sqrt((trained_on**2).sum() / max(len(trained_on), 1)) or 1)
        has_endings = table.terminated.any()
        length = self._time_limit or max(self.longest_episode, USUAL_LENGTH * has_endings, 1)
        usable = is_step
        if self._bad_readings == "avoided":
            usable = is_step & ~np.roll(table.missing.any(1), -1) & ~table.missing.any(1)
        # A well-kept loop logs small errors, but a setpoint may go wherever the reading has been.
        tracked = [entry for entry, *_ in self._codecs.observation.layout.tracks]
        varying = table.observations[: self.rows, tracked] if tracked else trained_on[:, None]
        spread = _floats((varying.std(0).sum() if len(varying) else 0) or scale)
        return Buffer(
            table,
            training=self._pool(usable & ~table.held_out),
            held_out=self._pool(usable & table.held_out),
            beginnings=self._pool(is_step & (table.age == 0)),
            steps=self._pool(is_step, evenly=True),
            reward_scale=scale,
            has_signal=(rewards != rewards[:1]).any() | (rewards.any() & has_endings),
            evidence=_floats(evidence(rewards, efforts, has_endings)),
            has_endings=has_endings,
            reward_range=_floats([rewards.min(initial=0), rewards.max(initial=0)]),
            episode_length=_floats(length),
            reward_spread=spread,
            fence=self._fence(max(scale, spread)),
        )

    def _fence(self, weight: float) -> ConstraintPenalty | None:
        table, layout = self._table, self._codecs.observation.layout
        if not layout.limits:
            return None
        low, high = np.full((2, layout.size), [[-LARGEST], [LARGEST]])
        for entry, *ends in layout.limits:
            low[entry], high[entry] = ends
        deviation = vector_of(table.observations)[: max(self.rows, 1)].std(0, dtype=float)
        inverse = 1 / np.where(deviation > 0, deviation, 1)
        fence = ConstraintPenalty(*map(_floats, (low, high, inverse, weight, 0, 0)))
        costs = np.roll(fence.cost(table.observations), -1) * (table.remaining > 0)
        rewards = _floats(table.rewards - costs)
        return fence._replace(rewards=rewards, reward_range=_floats([rewards.min(), rewards.max()]))

    def step_rows(self) -> NDArray[np.int32]:
        """The row of each step, in order."""
        return np.flatnonzero(self._table.remaining[: self.rows]).astype(np.int32)

    @property
    def longest_episode(self) -> int:
        return int(self._table.age.max())

    def statistics(self) -> Statistics:
        """Of the training steps alone, or held-out error would flatter the model."""
        table, layout, rows = self._table, self._codecs.observation.layout, self.step_rows()
        rows = rows[~table.held_out[rows]]
        touched = np.union1d(rows, rows + 1)
        flat = vector_of(table.observations)
        reals = flat.reshape(len(flat), -1)[:, : layout.reals]
        frames = frame_of(table.observations)[touched[:EARLY_ROWS:7]]
        if table.missing is not None:
            rows = rows[:: len(rows) // MOST_MEASURED + 1]
            touched = np.union1d(rows, rows + 1)
            reals = np.where(table.missing[: self.rows], np.float32("nan"), reals[: self.rows])
        return Statistics(
            observations=Summary.of(reals[touched]),
            changes=Summary.of(reals[rows + 1] - reals[rows]),
            rewards=Summary.of(table.rewards[rows, None]),
            frames=frames,
            actions=Summary.of(table.actions[rows, : self._codecs.action.layout.reals]),
        )

    def _pool(self, chosen: NDArray[np.bool_], evenly: bool = False) -> Sampler:
        found = np.flatnonzero(chosen)
        rows = np.zeros(len(chosen), np.int32)
        rows[: len(found)] = found
        initial = np.searchsorted(found, self._initial_rows)
        share = self._initial_share
        if share is None or initial in (0, len(found)):
            share = float(initial / max(len(found), 1))
        pool: Any = (
            rows,
            np.int32(len(found)),
            np.int32(initial),
            *np.array([share, 0 if evenly else self._recency], np.float32),
        )
        return Sampler(*pool)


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
