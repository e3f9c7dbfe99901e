"""The store: every real step of a run, in files that are only appended to.

Collection appends to a shard for each stream. A log or recorded episodes are imported into one
more. Learning reads the store up to the end of an epoch, and what lies there never changes.
"""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simple_rl.data.episodes import SUCCESS, EpisodeBatch, is_note
from simple_rl.storage import files
from simple_rl.storage.archive import Archive
from simple_rl.storage.shards import Shard, encode

log = logging.getLogger(__name__)

INITIAL = -1  # The epoch of the episodes that were imported.
INITIAL_SHARD = "initial.shard"
BATCH_ARRAYS = ("lengths", "terminated", "truncated")


class EpisodeId(NamedTuple):
    """Of an episode's segment in one epoch. It sorts the same way, whichever was finished first."""

    epoch: int
    stream: int
    number: int

    def __str__(self) -> str:
        return f"episode {self.number} of epoch {self.epoch}, stream {self.stream}"

    @property
    def shard(self) -> str:
        return INITIAL_SHARD if self.epoch == INITIAL else f"stream-{self.stream:03d}.shard"


class Tally(NamedTuple):
    """Over the steps that have some note."""

    steps: int = 0
    total: float = 0.0  # Of its values.
    reward: float = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*(x + y for x, y in zip(self, other, strict=True)))  # type: ignore[arg-type]


@dataclass
class Segment:
    """What the index knows of one. It is one record, or on a real system a record for each step."""

    records: list[tuple[Shard, int]] = field(default_factory=list)
    steps: int = 0
    total_reward: float = 0.0
    ended: bool = False
    terminated: bool = False
    continues: bool = False
    success: float = math.nan  # What the env said at the last step.
    notes: dict[str, Tally] = field(default_factory=dict)


class EpisodeStore:
    """Opening one reads it through and changes nothing.

    A segment that a stop has interrupted waits in a file beside its shard, until the whole one
    takes its place. So a stop leaves no trace in the shards.
    """

    def __init__(self, folder: Path, committed: Mapping[str, int] | None = None) -> None:
        self._folder, self._lock = folder, threading.RLock()
        self._shards: dict[str, Shard] = {}
        self._index: dict[int, dict[EpisodeId, Segment]] = {}
        self._interrupted: dict[str, EpisodeId] = {}  # By shard.
        self.syncs_itself = True  # Unless another thread calls `sync`, to spare the one that adds.
        committed = committed or {}
        for name in sorted({*committed, *(path.name for path in folder.glob("*.shard"))}):
            self._open(name, committed.get(name, 0))
        for path in sorted(folder.glob("*.interrupted")):
            self._open_interrupted(path)

    def add(self, id: EpisodeId, episode: EpisodeBatch, interrupted: bool = False) -> None:
        """Adds a segment, or further steps to it. One that was interrupted is replaced instead."""
        ends = {"terminated": bool(episode.terminated[0]), "truncated": bool(episode.truncated[0])}
        record = Archive(episode.arrays, {"place": id, "continues": episode.continues, **ends})
        with self._lock:
            if earlier := self._interrupted.get(id.shard):
                if earlier != id:
                    self.keep_interrupted(earlier.stream)
                else:
                    del self._interrupted[id.shard], self._index[id.epoch][id]
            if interrupted:
                record.notes["follows"] = self._size(id.shard)
                files.write_atomically(self._beside(id.shard), encode("episode", record))
                self._open_interrupted(self._beside(id.shard))
                return
            shard = self._shards.get(id.shard) or self._open(id.shard)
            self._note(shard, shard.append(record, self.syncs_itself), record)
            if earlier == id:
                shard.sync()
                self._beside(id.shard).unlink(missing_ok=True)

    def keep_interrupted(self, stream: int) -> None:
        """Makes the stream's interrupted segment final, since it will not be taken again."""
        with self._lock:
            if id := self._interrupted.get(EpisodeId(0, stream, 0).shard):
                self.add(id, self._read(id))

    def add_initial(self, batches: Iterable[EpisodeBatch]) -> None:
        """All or none, so that a run never starts from a part of its data."""
        records = (
            Archive(
                x.arrays | dict(zip(BATCH_ARRAYS, x[1:4], strict=True)), {"place": (INITIAL, 0, n)}
            )
            for n, x in enumerate(batches)
        )
        content = b"".join(encode("episode", x) for x in records)
        files.write_atomically(self._folder / INITIAL_SHARD, content)
        self._open(INITIAL_SHARD)

    def sync(self) -> dict[str, int]:
        """The sizes of the shards, once they are safely on the disk."""
        shards = sorted(self._shards.copy().items())
        return {name: size for name, shard in shards if (size := shard.sync())}

    def drop_tails(self, salvage: bool) -> None:
        """Cuts off what follows each shard's last whole record.

        Where real steps cannot be taken again, those behind a damaged record are kept, and the
        episode that it was part of becomes two.
        """
        for shard in self._shards.values():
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
                        self._note(shard, offset, record)
            files.cut(shard.path, shard.size)
        for stale in {*self._folder.glob("*.interrupted")} - {
            *map(self._beside, self._interrupted)
        }:
            stale.unlink()

    @property
    def epochs(self) -> list[int]:
        return sorted(self._index.copy())

    def index(self, epoch: int, stream: int | None = None) -> dict[EpisodeId, Segment]:
        found = sorted(self._index.get(epoch, {}).copy().items())
        return {id: segment for id, segment in found if stream in (None, id.stream)}

    def steps(self, epoch: int, stream: int | None = None) -> int:
        return sum(segment.steps for segment in self.index(epoch, stream).values())

    @property
    def collected_steps(self) -> int:
        """All but those of the initial episodes."""
        return sum(self.steps(epoch) for epoch in self.epochs if epoch != INITIAL)

    def latest(self, epoch: int, stream: int) -> EpisodeId | None:
        return max(self.index(epoch, stream), default=None)

    def segments(self, id: EpisodeId) -> dict[EpisodeId, Segment]:
        """Of this episode, from its beginning up to this one."""
        segment = self._index[id.epoch][id]
        found = [(id, segment)]
        while segment.continues and (before := self.latest(found[-1][0].epoch - 1, id.stream)):
            found.append((before, segment := self._index[before.epoch][before]))
        return dict(reversed(found))

    def length(self, id: EpisodeId) -> int:
        return sum(segment.steps for segment in self.segments(id).values())

    def total_reward(self, id: EpisodeId) -> float:
        return sum(segment.total_reward for segment in self.segments(id).values())

    def notes(self, epoch: int) -> defaultdict[str, Tally]:
        found: defaultdict[str, Tally] = defaultdict(Tally)
        for segment in self.index(epoch).values():
            for name, tally in segment.notes.items():
                found[name] = found[name].plus(tally)
        return found

    def ended(self, epoch: int) -> list[EpisodeId]:
        return [id for id, segment in self.index(epoch).items() if segment.ended]

    def batches(self, *epochs: int) -> Iterator[EpisodeBatch]:
        """Segment by segment, of these epochs or else of all."""
        return (self._read(id) for epoch in epochs or self.epochs for id in self.index(epoch))

    def episode(self, id: EpisodeId) -> EpisodeBatch:
        """From its beginning up to the end of this segment."""
        return EpisodeBatch.of_segments([self._read(each) for each in self.segments(id)])

    def tail(self, id: EpisodeId, steps: int) -> EpisodeBatch:
        """As `episode`, but it reads no more records than hold so many of the last steps."""
        parts: list[EpisodeBatch] = []
        records = (x for each in reversed(self.segments(id).values()) for x in each.records[::-1])
        for shard, offset in records:
            parts.insert(0, _decoded(shard.read(offset)))
            if sum(part.steps for part in parts) >= steps:
                break
        return EpisodeBatch.of_segments(parts)

    def interrupted(self, id: EpisodeId) -> EpisodeBatch | None:
        return self._read(id) if self._interrupted.get(id.shard) == id else None

    def _read(self, id: EpisodeId) -> EpisodeBatch:
        segment = self._index[id.epoch][id]
        parts = [_decoded(shard.read(offset)) for shard, offset in segment.records]
        batch = EpisodeBatch.of_segments(parts) if parts[1:] else parts[0]
        return batch._replace(continues=segment.continues, stream=id.stream)

    def _size(self, shard: str) -> int:
        return self._shards[shard].size if shard in self._shards else 0

    def _beside(self, shard: str) -> Path:
        return (self._folder / shard).with_suffix(".interrupted")

    def _open(self, name: str, committed: int = 0) -> Shard:
        shard = self._shards[name] = Shard(self._folder / name, "episode", committed)
        for offset, record in shard.scan():
            self._note(shard, offset, record)
        return shard

    def _open_interrupted(self, path: Path) -> None:
        """It counts only while its shard ends where it did, which a kill or damage may change."""
        for offset, record in (shard := Shard(path, "episode")).scan():
            id = EpisodeId(*record.notes["place"])
            if record.notes["follows"] == self._size(id.shard):
                self._note(shard, offset, record)
                self._interrupted[id.shard] = id

    def _note(self, shard: Shard, offset: int, record: Archive) -> None:
        id, batch = EpisodeId(*record.notes["place"]), _decoded(record)
        segment = self._index.setdefault(id.epoch, {}).setdefault(id, Segment())
        segment.records.append((shard, offset))
        segment.continues |= record.notes.get("continues", False)
        segment.steps += batch.steps
        segment.total_reward += float(batch.arrays["rewards"].sum())
        segment.terminated = bool(batch.terminated[-1])
        segment.ended = segment.terminated or bool(batch.truncated[-1])
        segment.success = float(batch.note(SUCCESS)[-1])
        for name in filter(is_note, batch.arrays):
            has = ~np.isnan(batch.arrays[name])
            sums = (float(batch.arrays[x][has].sum()) for x in (name, "rewards"))
            segment.notes[name] = Tally(int(has.sum()), *sums).plus(
                segment.notes.get(name, Tally())
            )

    def _renumbered(self, stranded: list[tuple[bool, Archive]]) -> bytes:
        content, old, new, broken = [], None, None, False
        for after_loss, (arrays, notes) in stranded:
            id = EpisodeId(*notes["place"])
            if after_loss or id != old:
                last = new if new and new.epoch == id.epoch else self.latest(*id[:2])
                old, broken = id, after_loss
                new = id._replace(number=last.number + 1 if last else 0)
            notes |= {"place": new, "continues": notes.get("continues", False) and not broken}
            content.append(encode("episode", Archive(arrays, notes)))
        return b"".join(content)


def _decoded(record: Archive) -> EpisodeBatch:
    arrays, notes = record
    if "lengths" not in arrays:
        return EpisodeBatch.one(arrays, notes["terminated"], notes["truncated"])
    lengths, terminated, truncated = (arrays[name] for name in BATCH_ARRAYS)
    return EpisodeBatch(
        {x: arrays[x] for x in arrays if x not in BATCH_ARRAYS}, lengths, terminated, truncated
    )
