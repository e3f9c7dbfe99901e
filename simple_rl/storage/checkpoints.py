"""A folder that keeps the newest two checkpoints.

Each checkpoint counts every mode's local steps, so the counts and the weights never disagree.
"""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simple_rl.core.errors import DamageError, Error
from simple_rl.storage import archive, files, migrate, trees

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    local_steps: dict[str, int]
    arrays: archive.Arrays
    notes: dict[str, Any]


class Checkpoints:
    """Saves and restores any pytree of arrays, by global step."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self.mode_file = self.directory / "restarter.json"

    def save(self, step: int, state: object, notes: Mapping[str, Any] | None = None) -> None:
        """Writes atomically. `notes` is anything that JSON can hold."""
        arrays, counts = trees.to_arrays(state), self.local_steps(step)
        check_finite(arrays)
        content = archive.pack("checkpoint", arrays, {**(notes or {}), "local_steps": counts})
        before, _ = self._whole_up_to(step - 1)
        files.write_atomically(self.path(step), content)
        _known_whole[_identity(self.path(step))] = counts
        # Later steps go too: they belong to a future that was damaged or abandoned.
        for other in set(self.steps()) - {step, before}:
            _known_whole.pop(_identity(self.path(other)), None)
            self.path(other).unlink()

    def local_steps(self, step: int) -> dict[str, int]:
        """Each mode's, at this global step. Those not yet saved are the mode's that began last."""
        saved, counts = self._whole_up_to(step)
        if step > saved and (mode := self.mode_record().get("mode")):
            counts = counts | {mode: counts.get(mode, 0) + step - saved}
        return dict(sorted(counts.items()))

    def mode_record(self) -> dict[str, Any]:
        """What the Restarter wrote as the last mode began. The next one replaces a damaged file."""
        try:
            return archive.read_json(self.mode_file)[0]
        except (FileNotFoundError, DamageError):
            return {}

    def drop_after(self, step: int) -> None:
        for later in (each for each in self.steps() if each > step):
            self.path(later).unlink()

    def restore(self, template: trees.Tree) -> trees.Tree:
        """The newest whole state, in the structure of `template`."""
        newest = self.newest()
        if newest is None:
            raise Error(f"{self.directory} holds no checkpoint")
        return trees.from_arrays(template, newest.arrays)

    @property
    def step(self) -> int:
        """The step of the newest whole checkpoint, or 0 where none was ever saved."""
        steps = self.steps()
        if steps and _identity(self.path(steps[0])) in _known_whole:
            return steps[0]
        newest = self.newest()
        return newest.step if newest else 0

    def newest(self, check: Callable[[Checkpoint], None] = lambda _: None) -> Checkpoint | None:
        """Falls back past a damaged checkpoint, but never to nothing.

        `check` raises DamageError if something else that the checkpoint needs is damaged.
        """
        damage = []
        for step in self.steps():
            try:
                checkpoint = self.read(step)
                check(checkpoint)
            except DamageError as error:
                damage.append(str(error))
                continue
            except FileNotFoundError:
                if step in self.steps():
                    raise
                # A live run pruned it since the listing.
                return self.newest(check)
            for message in damage:
                log.warning("%s; falling back to %s", message, self.path(step).name)
            return checkpoint
        if damage:
            raise DamageError("cannot resume: " + "; ".join(dict.fromkeys(damage)))
        return None

    def read(self, step: int) -> Checkpoint:
        path = self.path(step)
        arrays, notes = archive.unpack("checkpoint", path.read_bytes(), path)
        counts = notes.pop("local_steps", None) or migrate.local_steps(self.mode_record(), step)
        return Checkpoint(step, counts, arrays, notes)

    def steps(self) -> list[int]:
        """The steps that have a file, whole or not, newest first."""
        found = self.directory.glob("step-" + "[0-9]" * 12 + ".safetensors")
        return sorted((int(path.stem.removeprefix("step-")) for path in found), reverse=True)

    def path(self, step: int) -> Path:
        return self.directory / f"step-{step:012d}.safetensors"

    def _whole_up_to(self, last: int) -> tuple[int, dict[str, int]]:
        """The global and the local steps of the newest whole checkpoint that is no later."""
        for step in (each for each in self.steps() if each <= last):
            with suppress(DamageError):
                known = _known_whole.get(_identity(self.path(step)))
                return step, self.read(step).local_steps if known is None else known
        return 0, {}


def check_finite(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if not isinstance(value, str | dict) and not np.isfinite(value).all():
            raise FloatingPointError(f"{name} is not finite")


# The local steps of the files that this process saved: while untouched, they need not be read back.
_known_whole: dict[tuple[Path, int, int], dict[str, int]] = {}


def _identity(path: Path) -> tuple[Path, int, int]:
    status = path.stat()
    return path, status.st_size, status.st_ctime_ns
