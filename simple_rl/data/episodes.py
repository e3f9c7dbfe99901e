"""Episodes in the env's own units, and the store that keeps them."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simple_rl.envs.stepping import Step
from simple_rl.storage import files
from simple_rl.storage.archive import Archive, Arrays
from simple_rl.storage.shards import Shard, encode

log = logging.getLogger(__name__)
INITIAL = -1  # The epoch of episodes that came from elsewhere.
BUNDLED_VERSION = 2


class Episode(NamedTuple):
    """`observations...` are [steps + 1, ...], `actions...` [steps, ...], `rewards` [steps].

    One that is neither terminated nor truncated was cut by us, and counts as truncated, unless
    the next epoch's first episode in its stream `continues` it.
    """

    arrays: Arrays
    terminated: bool
    truncated: bool
    continues: bool = False
    stream: int = 0

    @property
    def steps(self) -> int:
        return len(self.arrays["rewards"])

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "Episode":
        observations = [steps[0].observation, *(step.next_observation for step in steps)]
        arrays = {"rewards": np.array([step.reward for step in steps])}
        for values in (observations, [step.action for step in steps]):
            arrays |= {name: np.stack([value[name] for value in values]) for name in values[0]}
        return cls(arrays, steps[-1].terminated, steps[-1].truncated)


class EpisodeBatch(NamedTuple):
    """Episodes end to end in one set of arrays, so that short ones cost no more than long ones."""

    arrays: Arrays
    lengths: NDArray[np.int64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]

    @property
    def steps(self) -> int:
        return len(self.arrays["rewards"])

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "EpisodeBatch":
        arrays = episodes[0].arrays
        if len(episodes) > 1:
            arrays = {name: np.concatenate([x.arrays[name] for x in episodes]) for name in arrays}
        columns = zip(*((x.steps, x.terminated, x.truncated) for x in episodes), strict=True)
        return cls(arrays, *map(np.array, columns))

    def positions(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each step's episode, which is how far on its observation lies, and its number there."""
        episodes = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return episodes, np.arange(self.steps) - (np.cumsum(self.lengths) - self.lengths)[episodes]

    def split(self) -> Iterator[Episode]:
        for number, end in enumerate(np.cumsum(self.lengths)):
            first = end - self.lengths[number]
            steps, seen = slice(first, end), slice(first + number, end + number + 1)
            arrays = {
                name: array[seen if name.startswith("observations") else steps]
                for name, array in self.arrays.items()
            }
            yield Episode(arrays, bool(self.terminated[number]), bool(self.truncated[number]))


class EpisodeId(NamedTuple):
    """Sorts episodes the same way, whichever was finished first."""

    epoch: int
    stream: int
    number: int

    def __str__(self) -> str:
        return f"episode {self.number} of epoch {self.epoch}, stream {self.stream}"


@dataclass
class Entry:
    """An episode is one record, or where it cannot be redone, a record for each step."""

    offsets: list[int] = field(default_factory=list)
    steps: int = 0
    total_reward: float = 0.0
    ended: bool = False
    continues: bool = False
    bundled: bool = False


class EpisodeStore:
    """A shard for each stream. Opening one reads it through and changes nothing."""

    def __init__(self, folder: Path, committed: Mapping[str, int] | None = None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._shards: dict[str, Shard] = {}
        self._epochs: dict[int, dict[EpisodeId, Entry]] = {}
        self._interrupted: dict[str, EpisodeId] = {}  # By the shard whose last record it is.
        committed = committed or {}
        for name in sorted({*committed, *(path.name for path in folder.glob("*.shard"))}):
            self._open(name, committed.get(name, 0))

    @property
    def epochs(self) -> list[int]:
        return sorted(self._epochs)

    def add(self, place: EpisodeId, episode: Episode, interrupted: bool = False) -> None:
        """Adds an episode, or continues the one at that place.

        One that was `interrupted` is replaced instead, so that a stop leaves no trace in the files.
        """
        name, record = _shard_name(place), _record(place, episode)
        record.notes.update({"interrupted": True} if interrupted else {})
        with self._lock:
            shard = self._shards.get(name) or self._open(name)
            if self._interrupted.get(name) == place:
                shard.rewind(self._epochs[place.epoch].pop(place).offsets[0])
                del self._interrupted[name]
            self._note(shard.append(record), record)

    def interrupted(self, place: EpisodeId) -> Episode | None:
        return self._read([place]) if self._interrupted.get(_shard_name(place)) == place else None

    def add_initial(self, bundles: Iterable[EpisodeBatch]) -> None:
        """All or none, so that a run never starts from a part of its data."""
        records = (_bundled(EpisodeId(INITIAL, 0, i), bundle) for i, bundle in enumerate(bundles))
        name = _shard_name(EpisodeId(INITIAL, 0, 0))
        content = b"".join(encode("episode", record, BUNDLED_VERSION) for record in records)
        files.write_atomically(self._folder / name, content)
        self._open(name)

    def drop_tails(self, salvage: bool) -> None:
        """Cuts off what follows each shard's last whole record.

        Where real steps cannot be taken again, those behind a damaged record are kept, and the
        episode that it was part of becomes two.
        """
        for name, shard in self._shards.copy().items():
            stranded = list(shard.stranded()) if files.size_of(shard.path) > shard.size else []
            if stranded:
                fate = "are kept" if salvage else "will be taken again"
                log.warning(
                    "%s is damaged at byte %d; the %d whole records after that %s",
                    *(shard.path, shard.size, len(stranded), fate),
                )
            if stranded and salvage:
                whole = shard.path.read_bytes()[: shard.size]
                files.write_atomically(shard.path, whole + self._renumbered(stranded))
                for offset, record in shard.scan():
                    if offset >= len(whole):
                        self._note(offset, record)
            files.cut(self._folder / name, shard.size)

    def _renumbered(self, stranded: list[tuple[bool, Archive]]) -> bytes:
        content, old, new, broken = [], None, None, False
        for after_loss, (arrays, notes) in stranded:
            place = EpisodeId(*notes["place"])
            if after_loss or place != old:
                last = new if new and new.epoch == place.epoch else self.latest(*place[:2])
                old, broken = place, after_loss
                new = place._replace(number=last.number + 1 if last else 0)
            notes = {x: notes[x] for x in notes if not (broken and x == "continues")}
            content.append(encode("episode", Archive(arrays, notes | {"place": new})))
        return b"".join(content)

    def entries(self, epoch: int) -> dict[EpisodeId, Entry]:
        return dict(sorted(self._epochs.get(epoch, {}).copy().items()))

    def steps(self, epoch: int) -> int:
        return sum(entry.steps for entry in self.entries(epoch).values())

    @property
    def collected_steps(self) -> int:
        """All but those of the initial episodes."""
        return sum(self.steps(epoch) for epoch in self.epochs if epoch != INITIAL)

    def records(self, epoch: int | None = None) -> Iterator[Episode | EpisodeBatch]:
        """Those of one epoch, as far as they lie in it. Or else all, with each episode whole."""
        places = [
            x for each in (self.epochs if epoch is None else [epoch]) for x in self.entries(each)
        ]
        continued = {self._before(place) for place in places if epoch is None}
        for place in places:
            if (entry := self._epochs[place.epoch][place]).bundled:
                arrays = self._shards[_shard_name(place)].read(entry.offsets[0]).arrays
                ends = [arrays.pop(name) for name in EpisodeBatch._fields[1:]]
                yield EpisodeBatch(arrays, *ends)
            elif place not in continued:
                yield self.whole(place) if epoch is None else self._read([place])

    def episodes(self, epoch: int | None = None) -> Iterator[Episode]:
        for record in self.records(epoch):
            yield from record.split() if isinstance(record, EpisodeBatch) else [record]

    def pieces(self, place: EpisodeId) -> dict[EpisodeId, Entry]:
        """Of the episode that lies at this place, from its beginning up to there."""
        places = [place]
        while earlier := self._before(places[-1]):
            places.append(earlier)
        return {each: self._epochs[each.epoch][each] for each in reversed(places)}

    def whole(self, place: EpisodeId) -> Episode:
        return self._read(list(self.pieces(place)))

    def latest(self, epoch: int, stream: int) -> EpisodeId | None:
        return max((place for place in self.entries(epoch) if place.stream == stream), default=None)

    def returns(self, epoch: int) -> list[float]:
        """Of the episodes that ended in this epoch."""
        ended = [place for place, entry in self.entries(epoch).items() if entry.ended]
        return [sum(x.total_reward for x in self.pieces(place).values()) for place in ended]

    def _before(self, place: EpisodeId) -> EpisodeId | None:
        continues = self._epochs[place.epoch][place].continues
        return self.latest(place.epoch - 1, place.stream) if continues else None

    def _read(self, places: list[EpisodeId]) -> Episode:
        shard = self._shards[_shard_name(places[0])]
        entries = [self._epochs[place.epoch][place] for place in places]
        episode = _join([shard.read(at) for entry in entries for at in entry.offsets])
        return episode._replace(continues=entries[0].continues, stream=places[0].stream)

    def sync(self) -> dict[str, int]:
        """The sizes of the shards, once they are safely on the disk, less what may be replaced."""
        with self._lock:
            sizes = {name: shard.sync() for name, shard in sorted(self._shards.items())}
            for name, place in self._interrupted.items():
                sizes[name] = self._epochs[place.epoch][place].offsets[0]
        return {name: size for name, size in sizes.items() if size}

    def _open(self, name: str, committed: int = 0) -> Shard:
        shard = self._shards[name] = Shard(self._folder / name, "episode", committed)
        for offset, record in shard.scan():
            self._note(offset, record)
        return shard

    def _note(self, offset: int, record: Archive) -> None:
        place = EpisodeId(*record.notes["place"])
        entry = self._epochs.setdefault(place.epoch, {}).setdefault(place, Entry())
        entry.offsets.append(offset)
        self._interrupted.pop(_shard_name(place), None)
        if record.notes.get("interrupted"):
            self._interrupted[_shard_name(place)] = place
        entry.continues |= record.notes.get("continues", False)
        entry.steps += len(record.arrays["rewards"])
        entry.total_reward += float(record.arrays["rewards"].sum())
        entry.bundled = "lengths" in record.arrays
        entry.ended = entry.bundled or record.notes["terminated"] or record.notes["truncated"]


def _shard_name(place: EpisodeId) -> str:
    return "initial.shard" if place.epoch == INITIAL else f"stream-{place.stream:03d}.shard"


def _record(place: EpisodeId, episode: Episode) -> Archive:
    notes = {"place": place, "terminated": episode.terminated, "truncated": episode.truncated}
    return Archive(episode.arrays, notes | ({"continues": True} if episode.continues else {}))


def _bundled(place: EpisodeId, bundle: EpisodeBatch) -> Archive:
    ends = {name: getattr(bundle, name) for name in EpisodeBatch._fields[1:]}
    return Archive(bundle.arrays | ends, {"place": place})


def _join(pieces: list[Archive]) -> Episode:
    arrays = {}
    for name, first in pieces[0].arrays.items():
        skip = int(name.startswith("observations"))  # A piece begins where the last one ended.
        arrays[name] = np.concatenate([first, *(each.arrays[name][skip:] for each in pieces[1:])])
    return Episode(arrays, pieces[-1].notes["terminated"], pieces[-1].notes["truncated"])
