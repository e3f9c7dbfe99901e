"""Episodes in the env's own units."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from simple_rl.storage.archive import Arrays

# A step's notes are numbers that only some steps have. They are stored as arrays, NaN elsewhere.
INFO, FLAGS = "info/", "flags/"  # What the env said of the step, and what we did.
SUCCESS = f"{INFO}is_success"
BASELINE = f"{FLAGS}baseline"  # The baseline chose the action.
TAKEOVER = f"{FLAGS}takeover"  # It did so in the place of a candidate on trial.
FREEDOM = f"{FLAGS}freedom"  # In a trial: how far the candidate could depart from the baseline.
TEST_SIGNAL = f"{FLAGS}test_signal"  # Its amplitude, while it was on.
INTERVENED = f"{FLAGS}intervened"  # The env applied another action than ours.
LATE = f"{FLAGS}late"  # A real system had to wait for the action.


def is_note(name: str) -> bool:
    return name.startswith((INFO, FLAGS))


class Step(NamedTuple):
    observation: Arrays
    action: Arrays
    reward: float
    next_observation: Arrays
    terminated: bool
    truncated: bool  # By the env itself, as at its time limit.
    notes: Mapping[str, float] = {}


class EpisodeBatch(NamedTuple):
    """One episode or many, end to end, so that short ones cost no more than long ones.

    The arrays `observations...` have a row more for each episode than the others, which have one
    for each step. An episode that is neither terminated nor truncated was cut by us.
    """

    arrays: Arrays
    lengths: NDArray[np.int64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    continues: bool = False  # Whether it is a further segment of its stream's latest episode.
    stream: int = 0

    @classmethod
    def one(cls, arrays: Arrays, terminated: bool, truncated: bool) -> Self:
        lengths = np.array([len(arrays["rewards"])])
        return cls(arrays, lengths, np.array([terminated]), np.array([truncated]))

    @classmethod
    def of_steps(cls, steps: Sequence[Step]) -> Self:
        observations = [steps[0].observation, *(step.next_observation for step in steps)]
        arrays = {"rewards": np.array([step.reward for step in steps])}
        for values in (observations, [step.action for step in steps]):
            arrays |= {name: np.stack([value[name] for value in values]) for name in values[0]}
        for name in sorted({name for step in steps for name in step.notes}):
            arrays[name] = np.array([step.notes.get(name, np.nan) for step in steps])
        return cls.one(arrays, steps[-1].terminated, steps[-1].truncated)

    @classmethod
    def of_segments(cls, segments: Sequence[Self]) -> Self:
        """One episode. Each segment begins with the observation that the last one ended on."""
        first, *rest = segments
        arrays = {
            name: np.concatenate([array, *(x.arrays[name][_extra_row(name) :] for x in rest)])
            for name, array in first.arrays.items()
            if not is_note(name)
        }
        for name in sorted({name for x in segments for name in x.arrays if is_note(name)}):
            arrays[name] = np.concatenate([x.note(name) for x in segments])
        whole = cls.one(arrays, segments[-1].terminated[0], segments[-1].truncated[0])
        return whole._replace(continues=first.continues, stream=first.stream)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        arrays = {
            x: np.concatenate([each.arrays[x] for each in batches]) for x in batches[0].arrays
        }
        ends: Any = map(np.concatenate, zip(*(each[1:4] for each in batches), strict=True))
        return cls(arrays, *ends)

    @property
    def steps(self) -> int:
        return len(self.arrays["rewards"])

    def note(self, name: str) -> NDArray[np.float64]:
        return self.arrays[name] if name in self.arrays else np.full(self.steps, np.nan)

    def positions(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each step: the row of the observation before it, and its number in its episode."""
        episodes = np.repeat(np.arange(len(self.lengths)), self.lengths)
        steps = np.arange(self.steps)
        return steps + episodes, steps - (np.cumsum(self.lengths) - self.lengths)[episodes]

    def part(self, first: int, end: int, episode: int = 0) -> Arrays:
        """The arrays of these steps, which lie in that episode."""
        seen, taken = slice(first + episode, end + episode + 1), slice(first, end)
        return {name: x[seen if _extra_row(name) else taken] for name, x in self.arrays.items()}

    def split(self) -> Iterator[Self]:
        for n, end in enumerate(np.cumsum(self.lengths)):
            arrays = self.part(end - self.lengths[n], end, n)
            episode = self.one(arrays, self.terminated[n], self.truncated[n])
            yield episode._replace(continues=self.continues, stream=self.stream)


def joined(batches: Iterable[EpisodeBatch]) -> Iterator[EpisodeBatch]:
    """With the segments of each episode made one, in the order in which the episodes began."""
    episodes: list[list[EpisodeBatch]] = []
    latest: dict[int, list[EpisodeBatch]] = {}
    for batch in batches:
        if not batch.continues:
            episodes.append([])
            latest[batch.stream] = episodes[-1]
        latest[batch.stream].append(batch)
    return (EpisodeBatch.of_segments(each) if each[1:] else each[0] for each in episodes)


def _extra_row(name: str) -> bool:
    return name.startswith("observations")
