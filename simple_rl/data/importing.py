"""Episodes that were recorded elsewhere: by a run, in an `.npz` file, or by Minari."""

import itertools
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from simple_rl.data.episodes import Episode, EpisodeStore
from simple_rl.envs.codec import Codecs, Field
from simple_rl.process.errors import UsageError, missing_extra, suggestion
from simple_rl.storage.archive import Arrays
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.status import read_counters

REWARDS = Field("rewards", (), Box(-np.inf, np.inf, (), np.float64))
ENDS = [Field(name, (), MultiBinary(())) for name in ("terminations", "truncations")]


def read_episodes(source: str, codecs: Codecs) -> list[Episode]:
    """All of the source's episodes, checked against the env's spaces."""
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            found = _from_run(RunDirectory.existing(path))
        elif path.suffix.lower() == ".npz" or path.exists():
            found = _from_npz(path, codecs)
        else:
            found = _from_minari(source, codecs)
        episodes = [_checked(episode, codecs) for episode in found if episode.steps]
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"cannot use the episodes of {source}: {error}") from error
    if not episodes:
        raise UsageError(f"{source} holds no episodes")
    return episodes


def _checked(episode: Episode, codecs: Codecs) -> Episode:
    steps = episode.steps
    arrays = _take(episode.arrays, codecs.observation.fields, steps + 1)
    arrays |= _take(episode.arrays, [*codecs.action.fields, REWARDS], steps)
    return episode._replace(arrays=arrays, stream=0)


def _take(arrays: Arrays, fields: list[Field], steps: int, prefix: str = "") -> Arrays:
    taken = {}
    for field in fields:
        name = prefix + field.name
        if name not in arrays:
            raise ValueError(
                f"{name} is missing, with shape {(steps, *field.shape)}; there are "
                + ", ".join(f"{other} {array.shape}" for other, array in arrays.items())
            )
        try:
            taken[field.name] = field.check(arrays[name], (steps,))
        except ValueError as error:
            raise ValueError(f"{prefix}{error}") from error
    return taken


def _from_run(directory: RunDirectory) -> Iterator[Episode]:
    return EpisodeStore(directory.episodes, read_counters(directory).episode_sizes).episodes()


def _from_npz(path: Path, codecs: Codecs) -> Iterator[Episode]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as content:
        arrays = dict(content)
    steps = len(np.atleast_1d(arrays.get("rewards", arrays.get("actions", []))))
    taken = _take(arrays, [REWARDS, *codecs.action.fields], steps)
    before = _take(arrays, codecs.observation.fields, steps)
    after = _take(arrays, codecs.observation.fields, steps, prefix="next_")
    terminated, truncated = (ends != 0 for ends in _take(arrays, ENDS, steps).values())
    # A gap in the log ends an episode too, so that no sample spans it.
    last = terminated | truncated
    for name in before:
        last[:-1] |= (before[name][1:] != after[name][:-1]).any(tuple(range(1, before[name].ndim)))
    last[-1:] = True
    for start, end in itertools.pairwise([0, *(np.flatnonzero(last) + 1)]):
        episode = {name: values[start:end] for name, values in taken.items()}
        for name in before:
            episode[name] = np.concatenate([before[name][start:end], after[name][end - 1 : end]])
        yield Episode(episode, bool(terminated[end - 1]), bool(truncated[end - 1]))


def _from_minari(name: str, codecs: Codecs) -> Iterator[Episode]:
    try:
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage.datasets_root_dir import get_dataset_path
    except ImportError as error:
        raise missing_extra(f"{name} is no folder or file, and a Minari id", "minari") from error
    folder = get_dataset_path(name) / "data"
    if not (folder / "metadata.json").is_file():
        near = suggestion(name, map(str, Path(name).parent.glob("*")))
        raise UsageError(f"{name} is no folder, file or local Minari data set{near}")
    if not {"observation_space", "action_space"} <= set(MinariStorage.read_raw_metadata(folder)):
        # Minari would find them by making the env that the file names.
        raise ValueError("the data set does not state its spaces")
    storage = MinariStorage.read(folder)
    for each in storage.get_episodes(range(storage.total_episodes)):
        steps = len(each["rewards"])
        arrays = codecs.observation.split(each["observations"], (steps + 1,))
        arrays |= codecs.action.split(each["actions"], (steps,))
        arrays["rewards"] = np.asarray(each["rewards"])
        yield Episode(arrays, any(each["terminations"][-1:]), any(each["truncations"][-1:]))
