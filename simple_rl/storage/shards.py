"""Append-only files of compressed archives, each after its length."""

import re
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from simple_rl.core.errors import DamageError
from simple_rl.storage import archive, files
from simple_rl.storage.archive import Archive

SYNC_SECONDS = 1.0  # The most that a power cut can cost. A kill costs nothing that was appended.
ZLIB_MARK = re.escape(zlib.compress(b"", level=3)[:2])


class Shard:
    """The first `committed` bytes must be whole. Past them, a bad record is a torn tail."""

    def __init__(self, path: Path, kind: str, committed: int = 0) -> None:
        self.path = path
        self.size = 0
        self._kind = kind
        self._committed = committed
        self._lock = threading.Lock()
        self._synced_size, self._synced_at = 0, time.monotonic()

    def scan(self) -> Iterator[tuple[int, Archive]]:
        """Each whole record with its offset. Call it to the end before appending."""
        self.size = 0
        while self.size < max(files.size_of(self.path), self._committed):
            try:
                record, length = self._read(self.size)
            except DamageError:
                if self.size < self._committed:
                    raise
                return
            yield self.size, record
            self.size += length

    def stranded(self) -> Iterator[tuple[bool, Archive]]:
        """After `scan`: the whole records past a damaged one, and whether one was lost just before.

        A kill leaves none. They are found by the two bytes that each compressed record begins with.
        """
        with self.path.open("rb") as file:
            file.seek(self.size)
            starts = [self.size + x.start() - 8 for x in re.finditer(ZLIB_MARK, file.read())]
        end = self.size
        for start in starts:
            with suppress(DamageError):
                if start >= end:
                    record, length = self._read(start)
                    yield start > end, record
                    end = start + length

    def read(self, offset: int) -> Archive:
        return self._read(offset)[0]

    def append(self, record: Archive, may_sync: bool = True) -> int:
        """Writes over any torn tail, and returns the record's offset."""
        content = encode(self._kind, record)
        with self._lock:
            offset = self.size
            files.cut(self.path, offset)
            files.append(self.path, content)
            self.size += len(content)
        if may_sync and time.monotonic() - self._synced_at > SYNC_SECONDS:
            self.sync()
        return offset

    def sync(self) -> int:
        """Returns how many bytes are now safely on the disk. It holds up no `append`."""
        size = self.size
        with files.writing(self.path):
            if size > self._synced_size:
                files.sync(self.path)
                if not self._synced_size:
                    files.sync(self.path.parent)
        self._synced_size, self._synced_at = max(size, self._synced_size), time.monotonic()
        return size

    def _read(self, offset: int) -> tuple[Archive, int]:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                length = int.from_bytes(file.read(8), "little")
                content = zlib.decompress(file.read(min(length, files.size_of(self.path))))
        except (FileNotFoundError, zlib.error) as error:
            raise DamageError(f"{self.path} is damaged or cut short at byte {offset}") from error
        return archive.unpack(self._kind, content, self.path), 8 + length


def encode(kind: str, record: Archive) -> bytes:
    content = zlib.compress(archive.pack(kind, *record), level=3)
    return len(content).to_bytes(8, "little") + content
