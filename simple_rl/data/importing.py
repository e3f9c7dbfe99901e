"""Episodes that were recorded elsewhere: by a run, in an `.npz` or HDF5 file, or by Minari."""

import logging
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError, missing_extra, suggestion
from simple_rl.data.episodes import EpisodeBatch, is_note, joined
from simple_rl.data.split import HELD_OUT
from simple_rl.data.store import EpisodeStore
from simple_rl.spaces import images, structure
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.fields import Field, MaskField
from simple_rl.storage.archive import Arrays
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.status import read_counters

log = logging.getLogger(__name__)
REWARDS = Field("rewards", (), Box(-np.inf, np.inf, (), np.float64))
ENDS = [Field(name, (), MultiBinary(())) for name in ("terminations", "truncations")]
D4RL = {"terminations": "terminals", "truncations": "timeouts"}
HDF5 = (".h5", ".hdf5", ".hdf")
TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".parquet")
BATCH_BYTES = 16_000_000


def stored_episodes(run: RunDirectory) -> EpisodeStore:
    return EpisodeStore(run.episodes, read_counters(run).episode_sizes)


def read_episodes(source: str, codecs: Codecs) -> list[EpisodeBatch]:
    """All of the source's episodes, checked against the env's spaces."""
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            found = list(
                _checked(joined(stored_episodes(RunDirectory.existing(path)).batches()), codecs)
            )
        elif path.suffix.lower() in TABLES:
            raise ValueError(
                "it is a table. Give it with --log, and name its columns in Log.actions and "
                "Log.measured"
            )
        elif path.suffix.lower() in (".npz", *HDF5) or path.exists():
            with _arrays_in(path) as arrays:
                found = [_from_steps(arrays, codecs)]
        else:
            found = list(_checked(_from_minari(source, codecs), codecs))
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"cannot use the episodes of {source}: {error}") from error
    if not any(each.steps for each in found):
        raise UsageError(f"{source} holds no episodes")
    return found


def _checked(batches: Iterable[EpisodeBatch], codecs: Codecs) -> Iterator[EpisodeBatch]:
    """In fewer and larger batches."""

    def merged() -> EpisodeBatch:
        batch = EpisodeBatch.concatenate(waiting)
        arrays = _take(batch.arrays, codecs.observation.fields, batch.steps + len(batch.lengths))
        arrays |= _take(batch.arrays, [*codecs.action.fields, REWARDS], batch.steps)
        return batch._replace(arrays=arrays)

    waiting, size = [], 0
    for batch in (each for each in batches if each.steps):
        kept = {x: y for x, y in batch.arrays.items() if x != HELD_OUT and not is_note(x)}
        waiting.append(batch._replace(arrays=kept))
        size += sum(array.nbytes for array in batch.arrays.values())
        if size > BATCH_BYTES:
            yield merged()
            waiting, size = [], 0
    if waiting:
        yield merged()


def _take(arrays: Mapping[str, Any], fields: list[Field], steps: int, prefix: str = "") -> Arrays:
    taken = {}
    for field in fields:
        name, shape = prefix + field.name, (steps, *field.shape)
        name = D4RL[name] if name not in arrays and D4RL.get(name, "") in arrays else name
        if name not in arrays and isinstance(field, MaskField):
            taken[field.name] = field.check(None, (steps,))
            continue
        if name not in arrays:
            raise ValueError(
                f"{name} is missing, with shape {shape}; there are {', '.join(arrays)}"
            )
        try:
            array = np.asarray(arrays[name])
            # An axis of one, more or fewer, changes no meaning.
            alike = [n for n in array.shape if n != 1] == [n for n in shape if n != 1]
            taken[field.name] = field.check(array.reshape(shape) if alike else array, (steps,))
        except ValueError as error:
            raise ValueError(
                name + str(error).removeprefix(field.name)
                if str(error).startswith(field.name)
                else f"{name}: {error}"
            ) from error
    return taken


@contextmanager
def _arrays_in(path: Path) -> Iterator[Mapping[str, Any]]:
    """An array is read only when it is asked for, so one that is not needed may hold anything."""
    if path.suffix.lower() not in HDF5:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is no .npz file. HDF5 needs the suffix .h5, and a table --log")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as content:
                yield content
        return
    try:
        import h5py
    except ImportError as error:
        raise missing_extra("an HDF5 file", "minari") from error
    with h5py.File(path, "r") as file:
        found: dict[str, Any] = {}
        file.visititems(lambda name, x: found.update({name: x} if hasattr(x, "shape") else {}))
        yield found


def _from_steps(arrays: Mapping[str, Any], codecs: Codecs) -> EpisodeBatch:
    seen = codecs.observation.fields
    voters = [seen[0].name, f"next_{seen[0].name}", codecs.action.fields[0].name, "rewards"]
    lengths = Counter(_length(arrays, name) for name in voters if name in arrays)
    steps = max(lengths, key=lengths.__getitem__, default=0)
    taken = _take(arrays, [REWARDS, *codecs.action.fields], steps)
    before = _take(arrays, seen, steps)
    terminated, truncated = (ends != 0 for ends in _take(arrays, ENDS, steps).values())
    if not any(name.startswith("next_observations") for name in arrays):
        return _from_rows(before, taken, terminated, truncated)
    after = _take(arrays, seen, steps, prefix="next_")
    # A gap in the log ends an episode too, so that no sample spans it.
    last = terminated | truncated
    gaps = np.zeros_like(last[1:])
    for name in before:
        gaps |= (before[name][1:] != after[name][:-1]).any(tuple(range(1, before[name].ndim)))
    _check_gaps(gaps[~last[:-1]], before, after, ~last[:-1])
    last[:-1] |= gaps
    last[-1:] = True
    ends = np.flatnonzero(last)
    taken |= {name: np.insert(before[name], ends + 1, after[name][ends], axis=0) for name in before}
    return EpisodeBatch(taken, np.diff(ends, prepend=-1), terminated[ends], truncated[ends])


def _from_rows(
    seen: Arrays, taken: Arrays, terminated: NDArray[np.bool_], truncated: NDArray[np.bool_]
) -> EpisodeBatch:
    """With no next observations, an episode's last row only shows where the row before led. One
    that terminates is kept for its reward, with its observation repeated.
    """
    last = terminated | truncated
    last[-1:] = True
    is_step, ends = ~last | terminated, np.flatnonzero(last)
    lengths = np.diff(np.cumsum(is_step)[ends], prepend=0)
    rows = np.repeat(np.arange(len(last)), (1 + terminated) * (is_step | ~np.roll(last, 1)))
    arrays = {name: x[is_step] for name, x in taken.items()}
    arrays |= {name: x[rows] for name, x in seen.items()}
    ends = ends[lengths > 0]
    return EpisodeBatch(arrays, lengths[lengths > 0], terminated[ends], truncated[ends])


def _length(arrays: Mapping[str, Any], name: str) -> int:
    try:
        return int((*arrays[name].shape, 0)[0])
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def _check_gaps(
    gaps: NDArray[np.bool_], before: Arrays, after: Arrays, going: NDArray[np.bool_]
) -> None:
    if gaps.sum() <= max(len(gaps) / 2, 2):
        return
    if all((before[name] == after[name]).all() for name in before):
        raise ValueError(
            "next_observations equals observations, so no action would seem to do anything; it "
            "must hold what was observed after each action"
        )
    pairs = [(before[name][1:][going], after[name][:-1][going]) for name in before]
    if all(np.isclose(x, y, rtol=0.01, atol=1e-3 * np.abs(x).max()).mean() > 0.9 for x, y in pairs):
        raise ValueError(
            "next_observations is a rounded copy of the following row's observations, so each row "
            "would be an episode of its own; save both in the same precision"
        )
    log.warning(
        "in %d of %d rows, next_observations is not the following row's observations, so an "
        "episode ends there. If the rows were shuffled, give them in the order of time",
        *(gaps.sum(), len(gaps)),
    )


def _from_minari(name: str, codecs: Codecs) -> Iterator[EpisodeBatch]:
    try:
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage.datasets_root_dir import get_dataset_path
    except ImportError as error:
        raise missing_extra(f"{name} is no folder or file, and a Minari id", "minari") from error
    folder = get_dataset_path(name) / "data"
    if not (folder / "metadata.json").is_file():
        near = suggestion(name, map(str, Path(name).parent.glob("*")))
        raise UsageError(f"{name} is no folder, file or local Minari data set{near}")
    metadata = MinariStorage.read_raw_metadata(folder)
    if not {"observation_space", "action_space"} <= set(metadata):
        # Minari would find them by making the env that the file names.
        raise ValueError("the data set does not state its spaces")
    try:
        storage = MinariStorage.read(folder)
    except ImportError as error:
        kind = metadata["data_format"]
        raise missing_extra(
            f"Minari's {kind} format", "minari" if kind == "hdf5" else "arrow"
        ) from error
    for codec, theirs in zip(
        codecs, (storage.observation_space, storage.action_space), strict=True
    ):
        if structure.outline(codec.space) != structure.outline(theirs):
            raise ValueError(
                f"it was recorded in the space {theirs}, and the env's is {codec.space}"
            )
    pictured = any(
        images.looks_like_image(x) for _, x in structure.leaves(storage.observation_space)
    )
    if pictured and storage.jpeg_encoding:
        log.warning("%s keeps its images as JPEG, so they differ a little from the env's own", name)
    for each in storage.get_episodes(range(storage.total_episodes)):
        steps = len(each["rewards"])
        arrays = codecs.observation.split(each["observations"], (steps + 1,))
        arrays |= codecs.action.split(each["actions"], (steps,))
        arrays["rewards"] = np.asarray(each["rewards"])
        yield EpisodeBatch.one(arrays, *(any(each[x.name][-1:]) for x in ENDS))
