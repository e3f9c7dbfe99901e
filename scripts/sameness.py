"""What it means for two runs to be the same. The soak test and the test suite both go by it."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event

from simple_rl.storage.checkpoints import Checkpoints

TIMINGS = ("seconds", "steps_per_second")


def differences(run: Path, reference: Path) -> list[str]:
    ours, theirs = _summary(run), _summary(reference)
    found = [name for name in sorted({*ours, *theirs}) if ours.get(name) != theirs.get(name)]
    points = [(tag, step) for tag, step, _ in board_points(run)]
    return found + (["a TensorBoard point twice"] if len(set(points)) < len(points) else [])


def board_points(run: Path) -> list[tuple[str, int, float]]:
    points = []
    for path in sorted((run / "tb").iterdir()):
        content = path.read_bytes()
        while content:  # A record is a length, a checksum, an event and another checksum.
            end = 12 + int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12:end]), content[end + 4 :]
            points += [(each.tag, event.step, each.simple_value) for each in event.summary.value]
    return points


def _summary(run: Path) -> dict[str, Any]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    newest = Checkpoints(run / "checkpoints").newest()
    assert newest is not None
    exact = [*run.glob("*.safetensors"), *run.glob("episodes/*")]
    return {
        **{path.name: path.read_bytes() for path in exact},
        "checkpoint": {name: array.tobytes() for name, array in newest.arrays.items()},
        "metrics": [{name: row[name] for name in row if name not in TIMINGS} for row in rows],
        "tb": [point for point in board_points(run) if not point[0].endswith(TIMINGS)],
    }


if __name__ == "__main__":
    # Two folders that tests/released/make_runs.py wrote.
    different = False
    for archive in sorted(Path(sys.argv[1]).glob("*.tar.xz")):
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            shutil.unpack_archive(archive, ours, filter="data")
            shutil.unpack_archive(Path(sys.argv[2], archive.name), theirs, filter="data")
            [run] = [x for x in ("finished", "recording") if Path(ours, x).exists()]
            found = differences(Path(ours, run), Path(theirs, run))
        print(f"{archive.name}: {', '.join(found) or 'the same'}")
        different |= bool(found)
    sys.exit(different)
