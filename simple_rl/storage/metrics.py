"""`metrics.jsonl`, which is the record, and TensorBoard events, which are a view of it."""

import abc
import json
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from simple_rl.core.errors import DamageError
from simple_rl.storage import files
from simple_rl.storage.archive import Arrays

Row = dict[str, Any]
HISTOGRAMS, BUCKETS = "histograms", 30  # The key in a row, and their size.


def histograms(arrays: Arrays) -> dict[str, dict[str, Any]]:
    """In the fields of TensorBoard's own record."""
    found = {}
    for name, array in arrays.items():
        if array.size:
            values = np.asarray(array, np.float64)
            low, high = float(values.min()), float(values.max())
            limits = np.linspace(low, high, BUCKETS + 1)[1:] if low < high else np.array([high])
            counts = np.bincount(np.searchsorted(limits, values.ravel()), minlength=len(limits))
            found[name] = {
                "min": low,
                "max": high,
                "num": values.size,
                "sum": float(values.sum()),
                "sum_squares": float((values**2).sum()),
                "bucket_limit": limits.tolist(),
                "bucket": counts.tolist(),
            }
    return found


def encoded(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"


def read_record(path: Path, size: int, checksum: int | None) -> bytes:
    """The first `size` bytes, which is what a checkpoint vouches for."""
    content = path.read_bytes()[:size] if path.exists() else b""
    if len(content) < size:
        raise DamageError(f"{path} is cut short: it has {len(content)} of {size} bytes")
    if checksum not in (None, zlib.crc32(content)):  # Those of the first release have none.
        raise DamageError(f"{path} is damaged: it has changed since it was written")
    return content


def rows_of(content: bytes, path: Path) -> list[Row]:
    try:
        return [json.loads(line) for line in content.splitlines()]
    except ValueError as error:
        raise DamageError(f"{path} is damaged: a line is not JSON") from error


class Board(abc.ABC):
    """One event file, begun anew at each start, so that no point shows twice."""

    def __init__(self, directory: Path) -> None:
        # A live TensorBoard goes by the name: a resumed run keeps it, and a new run must not.
        earlier = sorted(directory.absolute().glob("events.out.tfevents.*.simple-rl"))
        fresh = directory.absolute() / f"events.out.tfevents.{time.time_ns() // 1000}.simple-rl"
        self._path = earlier[-1] if earlier else fresh
        self._write("wb", _event(file_version="brain.Event:2"))

    @abc.abstractmethod
    def point(self, row: Row) -> tuple[int, float, Row]:
        """A step, a wall time, and values by tag."""

    def add_rows(self, rows: Iterable[Row]) -> None:
        events = []
        for step, wall_time, values in map(self.point, rows):
            summary = {"value": [each for item in values.items() for each in _tagged(*item)]}
            events.append(_event(step=step, wall_time=wall_time, summary=summary))
        self._write("ab", b"".join(events))

    def _write(self, mode: str, content: bytes) -> None:
        with files.writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open(mode) as file:
                file.write(content)


def _tagged(tag: str, value: Any) -> list[dict[str, Any]]:
    if not tag.endswith(HISTOGRAMS) or not isinstance(value, dict):
        return [{"tag": tag, "simple_value": value}]
    return [{"tag": tag.removesuffix(HISTOGRAMS) + name, "histo": value[name]} for name in value]


def _event(**fields: Any) -> bytes:
    """Not through tensorboardX's writers: one queues points, which a kill would lose, and the other
    waits for the disk at each flush, which a view does not need.
    """
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(**fields).SerializeToString()
    parts = len(event).to_bytes(8, "little"), event
    return b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)


class StepBoard(Board):
    """Shows rows against their own "step"."""

    def point(self, row: Row) -> tuple[int, float, Row]:
        return row["step"], time.time(), row


class RunBoard(Board):
    """Shows rows against real steps. Where those stand still, as offline, each row adds one."""

    def __init__(self, directory: Path, began: float) -> None:
        super().__init__(directory)
        self._clock = began
        self._steps: dict[str, int] = {}

    def point(self, row: Row) -> tuple[int, float, Row]:
        mode = row["mode"]
        self._steps[mode] = max(row["real_steps"], self._steps.get(mode, -1) + 1)
        self._clock += row["seconds"]
        names = [name for name in row if name not in ("mode", "real_steps")]
        return self._steps[mode], self._clock, {f"{mode}/{name}": row[name] for name in names}
