"""A folder that keeps the newest two checkpoints."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simple_rl.core.errors import DamageError, Error
from simple_rl.storage import archive, files, trees

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    arrays: archive.Arrays
    notes: dict[str, Any]


class Checkpoints:
    """Saves and restores any pytree of arrays, by global step."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)

    def save(self, step: int, state: object, notes: Mapping[str, Any] | None = None) -> None:
        """Writes atomically. `notes` is anything that JSON can hold."""
        arrays = trees.to_arrays(state)
        check_finite(arrays)
        content = archive.pack("checkpoint", arrays, notes or {})
        before = next((each for each in self._whole_steps() if each < step), None)
        files.write_atomically(self.path(step), content)
        _whole[self.directory] = _identity(self.path(step))
        # Later steps go too: they belong to a future that was damaged or abandoned.
        for other in set(self.steps()) - {step, before}:
            self.path(other).unlink()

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
        if steps and self._known_whole(steps[0]):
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
        return Checkpoint(step, *archive.unpack("checkpoint", path.read_bytes(), path))

    def steps(self) -> list[int]:
        """The steps that have a file, whole or not, newest first."""
        found = self.directory.glob("step-" + "[0-9]" * 12 + ".safetensors")
        return sorted((int(path.stem.removeprefix("step-")) for path in found), reverse=True)

    def path(self, step: int) -> Path:
        return self.directory / f"step-{step:012d}.safetensors"

    def _known_whole(self, step: int) -> bool:
        return _whole.get(self.directory) == _identity(self.path(step))

    def _whole_steps(self) -> Iterator[int]:
        for step in self.steps():
            with suppress(DamageError):
                if self._known_whole(step) or self.read(step):
                    yield step


def check_finite(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if not isinstance(value, str | dict) and not np.isfinite(value).all():
            raise FloatingPointError(f"{name} is not finite")


# The file that this process saved last in each folder: while untouched, it need not be read back.
_whole: dict[Path, tuple[str, int, int]] = {}


def _identity(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return path.name, status.st_size, status.st_ctime_ns
