"""Episodes in the env's own units, and the store that keeps them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simple_rl.envs.playing import Step
from simple_rl.storage import files
from simple_rl.storage.archive import Archive, Arrays
from simple_rl.storage.shards import Shard, encode

INITIAL = -1  # The epoch of episodes that came from elsewhere.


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


class Place(NamedTuple):
    """Sorts episodes the same way, whichever was finished first."""

    epoch: int
    stream: int
    number: int


@dataclass
class Entry:
    """An episode is one record, or where it cannot be redone, a record for each step."""

    offsets: list[int] = field(default_factory=list)
    steps: int = 0
    total_reward: float = 0.0
    ended: bool = False
    continues: bool = False


class EpisodeStore:
    """A shard for each stream. Opening one reads it through and changes nothing."""

    def __init__(self, folder: Path, vouched: Mapping[str, int] | None = None) -> None:
        self._folder = folder
        self._shards: dict[str, Shard] = {}
        self._epochs: dict[int, dict[Place, Entry]] = {}
        vouched = vouched or {}
        for name in sorted({*vouched, *(path.name for path in folder.glob("*.shard"))}):
            self._open(name, vouched.get(name, 0))

    @property
    def shards(self) -> list[Shard]:
        return list(self._shards.values())

    @property
    def epochs(self) -> list[int]:
        return sorted(self._epochs)

    def add(self, place: Place, episode: Episode) -> None:
        """Adds an episode, or continues the one at that place."""
        name = _shard_name(place)
        shard = self._shards.get(name) or self._open(name)
        record = _record(place, episode)
        self._note(shard.append(record), record)

    def add_initial(self, episodes: Iterable[Episode]) -> None:
        """All or none, so that a run never starts from a part of its data."""
        records = (_record(Place(INITIAL, 0, i), episode) for i, episode in enumerate(episodes))
        name = _shard_name(Place(INITIAL, 0, 0))
        content = b"".join(encode("episode", record) for record in records)
        files.write_atomically(self._folder / name, content)
        self._open(name)

    def entries(self, epoch: int) -> dict[Place, Entry]:
        return dict(sorted(self._epochs.get(epoch, {}).copy().items()))

    def steps(self, epoch: int) -> int:
        return sum(entry.steps for entry in self.entries(epoch).values())

    def episodes(self, epoch: int | None = None) -> Iterator[Episode]:
        """Those of one epoch, as far as they lie in it. Or else all, each one whole."""
        if epoch is not None:
            yield from (self._read([place]) for place in self.entries(epoch))
            return
        places = [place for each in self.epochs for place in self.entries(each)]
        continued = {self._before(place) for place in places}
        yield from (self.whole(place) for place in places if place not in continued)

    def pieces(self, place: Place) -> dict[Place, Entry]:
        """Of the episode that lies at this place, from its beginning up to there."""
        places = [place]
        while earlier := self._before(places[-1]):
            places.append(earlier)
        return {each: self._epochs[each.epoch][each] for each in reversed(places)}

    def whole(self, place: Place) -> Episode:
        return self._read(list(self.pieces(place)))

    def latest(self, epoch: int, stream: int) -> Place | None:
        return max((place for place in self.entries(epoch) if place.stream == stream), default=None)

    def returns(self, epoch: int) -> list[float]:
        """Of the episodes that ended in this epoch."""
        ended = [place for place, entry in self.entries(epoch).items() if entry.ended]
        return [sum(x.total_reward for x in self.pieces(place).values()) for place in ended]

    def _before(self, place: Place) -> Place | None:
        continues = self._epochs[place.epoch][place].continues
        return self.latest(place.epoch - 1, place.stream) if continues else None

    def _read(self, places: list[Place]) -> Episode:
        shard = self._shards[_shard_name(places[0])]
        entries = [self._epochs[place.epoch][place] for place in places]
        episode = _join([shard.read(at) for entry in entries for at in entry.offsets])
        return episode._replace(continues=entries[0].continues, stream=places[0].stream)

    def sync(self) -> dict[str, int]:
        """The sizes of the shards, once they are safely on the disk."""
        sizes = {name: shard.sync() for name, shard in sorted(self._shards.copy().items())}
        return {name: size for name, size in sizes.items() if size}

    def _open(self, name: str, vouched: int = 0) -> Shard:
        shard = self._shards[name] = Shard(self._folder / name, "episode", vouched)
        for offset, record in shard.scan():
            self._note(offset, record)
        return shard

    def _note(self, offset: int, record: Archive) -> None:
        place = Place(*record.notes["place"])
        entry = self._epochs.setdefault(place.epoch, {}).setdefault(place, Entry())
        entry.offsets.append(offset)
        entry.continues |= record.notes.get("continues", False)
        entry.steps += len(record.arrays["rewards"])
        entry.total_reward += float(record.arrays["rewards"].sum())
        entry.ended = record.notes["terminated"] or record.notes["truncated"]


def _shard_name(place: Place) -> str:
    return "initial.shard" if place.epoch == INITIAL else f"stream-{place.stream:03d}.shard"


def _record(place: Place, episode: Episode) -> Archive:
    notes = {"place": place, "terminated": episode.terminated, "truncated": episode.truncated}
    return Archive(episode.arrays, notes | ({"continues": True} if episode.continues else {}))


def _join(pieces: list[Archive]) -> Episode:
    arrays = {}
    for name, first in pieces[0].arrays.items():
        skip = int(name.startswith("observations"))  # A piece begins where the last one ended.
        arrays[name] = np.concatenate([first, *(each.arrays[name][skip:] for each in pieces[1:])])
    return Episode(arrays, pieces[-1].notes["terminated"], pieces[-1].notes["truncated"])
