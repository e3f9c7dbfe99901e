"""Which of a log's columns is which dimension of the run's spaces: the log's own, or an env's."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.logs.settings import Log, coming_name
from simple_rl.spaces.codec import Codec, Codecs
from simple_rl.storage.archive import Arrays


class Columns(NamedTuple):
    """The column for each dimension of the flat observation and action."""

    observations: list[str]
    actions: list[str]

    @classmethod
    def of(cls, log: Log, codecs: Codecs) -> Self:
        """By name where the space has those names, and otherwise by position."""
        if log.order and sorted(log.order) != sorted(log.observed):
            raise UsageError(f"Log.order must name each of {log.observed} once")
        order = [*(log.order or log.observed), *log.coming]
        observations = _matched(
            order, codecs.observation, in_order=bool(log.order or not log.known)
        )
        return cls(observations, _matched(list(log.actions), codecs.action, in_order=True))

    def mark(self, log: Log, codec: Codec, weights: tuple[float, ...]) -> None:
        """Puts into the layout what is given, and which readings follow which setpoints."""
        at = self.observations.index
        tracks = [
            (at(name), at(target), 0.0) if isinstance(target, str) else (at(name), None, target)
            for name, target in log.track.items()
        ]
        codec.layout = dataclasses.replace(
            codec.layout,
            given=tuple(sorted({*codec.layout.given, *map(at, [*log.known, *log.coming])})),
            setpoints=tuple(sorted(map(at, [*log.setpoints, *log.coming]))),
            tracks=tuple(tracks),
            weights=weights,
            ahead=tuple((at(x), at(coming_name(y, n - 1))) for x, (y, n) in log.coming.items()),
        )

    def arrays(self, values: Mapping[str, NDArray[Any]], codec: Codec) -> Arrays:
        """From columns by their names to the codec's fields."""
        flat = np.stack([values[name] for name in getattr(self, codec.role)], axis=1)
        parts = zip(codec.fields, codec.layout.parts, strict=True)
        return {x.name: flat[:, part.dimensions].reshape(len(flat), *x.shape) for x, part in parts}

    def episodes(self, batch: EpisodeBatch, codecs: Codecs) -> EpisodeBatch:
        """Only a continuous reading may be missing, and actions must lie within their space."""
        values = {name.partition("/")[2]: array for name, array in batch.arrays.items()}
        arrays = {"rewards": batch.arrays["rewards"]}
        for codec in codecs:
            arrays |= self.arrays(values, codec)
            for field in (x for x in codec.fields if x.discrete or codec is codecs.action):
                try:
                    arrays[field.name] = field.check(arrays[field.name], (len(arrays[field.name]),))
                except ValueError as error:
                    raise UsageError(f"the log does not fit the env: {error}") from error
        return batch._replace(arrays=arrays)


def _matched(columns: list[str], codec: Codec, in_order: bool) -> list[str]:
    if codec.images or len(columns) != codec.layout.size:
        raise UsageError(
            f"the log has {len(columns)} columns of {codec.role}, {columns}, which cannot fill the "
            f"env's {codec.space}"
        )
    names = [field.name.partition("/")[2] for field in codec.fields]
    if sorted(names) == sorted(columns):
        return names
    if len(columns) > 1 and not (in_order and len(codec.fields) == 1):
        way = "Log.order" if len(codec.fields) == 1 else "columns that are named as its parts"
        raise UsageError(f"to tell where {columns} lie in the env's {codec.space}, give {way}")
    return columns
