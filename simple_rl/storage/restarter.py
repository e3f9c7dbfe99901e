"""Tells each mode of a restarted job how much of its work is left."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from simple_rl.core.errors import DamageError
from simple_rl.storage import archive, files
from simple_rl.storage.checkpoints import Checkpoints

RECORD = "restarter.json"


@dataclass(frozen=True)
class ModeLog:
    """Which mode began at which global step. Local steps are derived, so they cannot run ahead."""

    beginnings: list[tuple[str, int]] = field(default_factory=list)
    earlier: dict[str, int] = field(default_factory=dict)  # Local steps before those beginnings.
    aims: dict[str, int] = field(default_factory=dict)  # The local target of each mode's last loop.

    @classmethod
    def read(cls, directory: Path) -> "ModeLog":
        path = directory / RECORD
        return cls(**archive.read_json(path)) if path.exists() else cls()

    def write(self, directory: Path) -> None:
        files.write_atomically(directory / RECORD, archive.json_bytes(asdict(self)))

    def local_steps(self, global_step: int) -> Counter[str]:
        steps = Counter(self.earlier)
        end = global_step
        for mode, beginning in reversed(self.beginnings):
            if beginning < end:
                steps[mode] += end - beginning
                end = beginning
        return steps

    def begin(self, mode: str, aim: int, global_step: int, oldest_step: int) -> "ModeLog":
        """Also folds away what precedes the oldest checkpoint, so that the record stays small."""
        past = [(name, step) for name, step in self.beginnings if step < global_step]
        fold = max((step for _, step in past if step <= oldest_step), default=0)
        return ModeLog(
            beginnings=[*(each for each in past if each[1] >= fold), (mode, global_step)],
            earlier=dict(self.local_steps(fold)),
            aims=self.aims | {mode: aim},
        )


class Restarter:
    """Several modes share one folder of checkpoints, and each counts its own steps.

    Attributes:
      steps_to_go: the target less this mode's saved steps, those of an interrupted loop included.
      target_global_step: the step at which to save once they are done.
      should_skip: none are left.
      restarting: this mode's last loop was entered and not finished.
    """

    def __init__(
        self, mode: str, directory: str | os.PathLike[str], target_local_step: int
    ) -> None:
        self._mode, self._aim = mode, target_local_step
        self._checkpoints = Checkpoints(directory)
        self._record = ModeLog.read(self._checkpoints.directory)
        self._global_step = self._checkpoints.step
        if not self._checkpoints.steps() and any(step for _, step in self._record.beginnings):
            raise DamageError(f"the checkpoints are gone from {directory}")
        self._counts = self._record.local_steps(self._global_step)
        done = self._counts[mode]
        self.steps_to_go = max(target_local_step - done, 0)
        self.target_global_step = self._global_step + self.steps_to_go
        self.should_skip = self.steps_to_go == 0
        self.restarting = done < self._record.aims.get(mode, 0)

    def counts_at(self, local_step: int) -> dict[str, int]:
        """Every mode's local steps, once this one has come so far. Their sum is the global step."""
        return dict(sorted({**self._counts, self._mode: local_step}.items()))

    @contextmanager
    def training_loop(self) -> Iterator[None]:
        """Checkpoints saved inside this block count toward the mode's local steps."""
        oldest = min(self._checkpoints.steps(), default=0)
        record = self._record.begin(self._mode, self._aim, self._global_step, oldest)
        record.write(self._checkpoints.directory)
        yield
        # A loop that saved its last step needs no further write to count as finished.
        if self._checkpoints.step < self.target_global_step:
            replace(record, aims=record.aims | {self._mode: 0}).write(self._checkpoints.directory)
