"""Which steps are held out from a model's training. No step ever changes sides."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval
from numpy.typing import NDArray

from simple_rl.config.types import Size
from simple_rl.data.episodes import EpisodeBatch, joined

HELD_OUT = "held_out"  # The name of the array, in a batch that brings its own split.
LONGEST_BLOCK = 400
WINDOW = 8  # A step is recognised by so many observations.


@dataclass(frozen=True)
class HeldOut:
    """Whole blocks of steps are held out, by their position in the order of arrival."""

    share: Annotated[float, Interval(ge=0, le=0.5)] = 0.125
    block: Size | None = 8  # None gives a log a few long stretches.

    def fitted(self, initial_steps: int) -> "HeldOut":
        fitting = min(max(int(initial_steps * self.share / 2), 8), LONGEST_BLOCK)
        return HeldOut(self.share, self.block or fitting)

    def covers(self, positions: NDArray[np.int64]) -> NDArray[np.bool_]:
        block = positions // (self.block or 1)
        return np.asarray(np.floor((block + 1) * self.share) > np.floor(block * self.share))

    def split(self, batches: Iterable[EpisodeBatch], position: int = 0) -> Iterator[EpisodeBatch]:
        """Each with its array `HELD_OUT`, unless it has one already."""
        for batch in batches:
            held_out = self.covers(position + np.arange(batch.steps))
            position += batch.steps
            yield batch._replace(arrays={HELD_OUT: held_out} | batch.arrays)

    def inherit(
        self, batches: list[EpisodeBatch], earlier: Iterable[EpisodeBatch]
    ) -> list[EpisodeBatch]:
        """For a model that goes on from one which knew the `earlier` steps, with their split.

        Those keep their side, wherever they lie now, and the rest are split among themselves.
        """
        trained, held_out = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for batch in joined(earlier):
            keys, side = _keys(batch), batch.arrays[HELD_OUT]
            trained.append(keys[~side])
            held_out.append(keys[side])
        keys = np.concatenate([_keys(batch) for batch in batches])
        was_trained, was_held_out = (np.isin(keys, np.concatenate(x)) for x in (trained, held_out))
        side, new = was_held_out & ~was_trained, ~(was_held_out | was_trained)
        side[new] = self.fitted(int(new.sum())).covers(np.arange(new.sum()))
        sides = np.split(side, np.cumsum([batch.steps for batch in batches])[:-1])
        return [
            batch._replace(arrays=batch.arrays | {HELD_OUT: side})
            for batch, side in zip(batches, sides, strict=True)
        ]


def _keys(batch: EpisodeBatch) -> NDArray[np.int64]:
    """For each step, a hash of the observations that end with it."""
    seen = [x for name, x in sorted(batch.arrays.items()) if name.startswith("observations")]
    content = np.hstack([np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in seen])
    hashes = np.array([hash(row.tobytes()) for row in content])
    rows, ages = batch.positions()
    keys = np.zeros(batch.steps, np.int64)
    for lag in range(WINDOW):
        keys = 31 * keys + hashes[rows + 1 - np.minimum(lag, ages + 1)]
    return keys
