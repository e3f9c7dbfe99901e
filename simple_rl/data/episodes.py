"""Episodes in the env's own units."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from simple_rl.storage.archive import Arrays


class Step(NamedTuple):
    observation: Arrays
    action: Arrays
    reward: float
    next_observation: Arrays
    terminated: bool
    truncated: bool  # By the env itself, as at its time limit.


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
        return cls.one(arrays, steps[-1].terminated, steps[-1].truncated)

    @classmethod
    def of_segments(cls, segments: Sequence[Self]) -> Self:
        """One episode. Each segment begins with the observation that the last one ended on."""
        first, *rest = segments
        arrays = {
            name: np.concatenate([array, *(x.arrays[name][_extra_row(name) :] for x in rest)])
            for name, array in first.arrays.items()
        }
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
