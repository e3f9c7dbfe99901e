"""`load_episodes`: a run's real steps, in the env's own nesting and units."""

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simple_rl.data.episodes import FLAGS, INFO, EpisodeBatch, joined
from simple_rl.data.importing import stored_episodes
from simple_rl.spaces import structure
from simple_rl.spaces.codec import Codec, Codecs
from simple_rl.storage import trees
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest


class Episode(NamedTuple):
    """Every array begins with the time axis. Images are the frames that were learned from."""

    observations: Any  # One more than there are steps.
    actions: Any  # As they were applied.
    rewards: NDArray[np.float64]
    terminated: bool
    truncated: bool  # By the env. An episode that is neither was cut by us, or is unfinished.
    info: dict[str, NDArray[np.float64]]  # NaN in the steps that lack one.
    flags: dict[str, NDArray[np.float64]]  # 0 in the steps that lack one.


def load_episodes(run: str | os.PathLike[str]) -> list[Episode]:
    """In the order in which they began, with any that were imported first."""
    directory = RunDirectory.existing(run)
    codecs = Codecs.from_json(Manifest.read(directory).spaces)
    batches = joined(stored_episodes(directory).batches())
    return [_episode(each, codecs) for batch in batches for each in batch.split()]


def _episode(batch: EpisodeBatch, codecs: Codecs) -> Episode:
    def nested(codec: Codec) -> Any:
        names = {field.path: field.name for field in codec.fields}
        return structure.assemble(codec.space, lambda path: batch.arrays[names[path]])

    info, flags = (trees.under(prefix, batch.arrays) for prefix in (INFO, FLAGS))
    return Episode(
        nested(codecs.observation),
        nested(codecs.action),
        batch.arrays["rewards"],
        bool(batch.terminated[0]),
        bool(batch.truncated[0]),
        info,
        {name: np.nan_to_num(values) for name, values in flags.items()},
    )
