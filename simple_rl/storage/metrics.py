"""`metrics.jsonl`, which is the record, and TensorBoard events, which are a view of it."""

import json
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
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
    """The first `size` bytes, which a checkpoint has committed."""
    content = path.read_bytes()[:size] if path.exists() else b""
    if len(content) < size:
        raise DamageError(f"{path} is cut short: it has {len(content)} of {size} bytes")
    if checksum not in (None, zlib.crc32(content)):
        raise DamageError(f"{path} is damaged: it has changed since it was written")
    return content


def rows_of(content: bytes, path: Path) -> list[Row]:
    try:
        return [json.loads(line) for line in content.splitlines()]
    except ValueError as error:
        raise DamageError(f"{path} is damaged: a line is not JSON") from error


Point = tuple[int, float, Row]  # A step, a wall time, and values by tag.


class Board:
    """One event file, begun anew at each start, so that no point shows twice.

    It uses tensorboardX's `RecordWriter`: the other writers queue points, which a kill would lose.
    """

    def __init__(self, directory: Path, point: Callable[[Row], Point]) -> None:
        from tensorboardX.record_writer import RecordWriter

        # A live TensorBoard goes by the name: a resumed run keeps it, and a new run must not.
        earlier = sorted(directory.absolute().glob("events.out.tfevents.*.simple-rl"))
        fresh = directory.absolute() / f"events.out.tfevents.{time.time_ns() // 1000}.simple-rl"
        self._path, self._point = earlier[-1] if earlier else fresh, point
        with files.writing(self._path):
            directory.mkdir(parents=True, exist_ok=True)
            self._writer = RecordWriter(str(self._path))
        self._write([{"file_version": "brain.Event:2"}])

    def add_rows(self, rows: Iterable[Row]) -> None:
        events = []
        for step, wall_time, values in map(self._point, rows):
            summary = {"value": [each for item in values.items() for each in _tagged(*item)]}
            events.append({"step": step, "wall_time": wall_time, "summary": summary})
        self._write(events)

    def close(self) -> None:
        with suppress(OSError):  # The write that failed has been reported.
            self._writer.close()

    def _write(self, events: list[dict[str, Any]]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with files.writing(self._path):
            for event in events:
                self._writer.write(Event(**event).SerializeToString())
            self._writer.flush()


def _tagged(tag: str, value: Any) -> list[dict[str, Any]]:
    if not tag.endswith(HISTOGRAMS) or not isinstance(value, dict):
        return [{"tag": tag, "simple_value": value}]
    return [{"tag": tag.removesuffix(HISTOGRAMS) + name, "histo": value[name]} for name in value]


def by_real_steps(began: float) -> Callable[[Row], Point]:
    """For a run's rows. Where the real steps stand still, as offline, each row adds one."""
    steps: dict[str, int] = {}

    def point(row: Row) -> Point:
        nonlocal began
        mode, began = row["mode"], began + row["seconds"]
        steps[mode] = max(row["real_steps"], steps.get(mode, -1) + 1)
        names = [name for name in row if name not in ("mode", "real_steps")]
        return steps[mode], began, {f"{mode}/{name}": row[name] for name in names}

    return point


def series(rows: list[Row], mode: str, name: str, against: str = "epoch") -> dict[int, float]:
    return {row[against]: row[name] for row in rows if row["mode"] == mode and name in row}
