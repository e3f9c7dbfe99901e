"""Tells each mode of a restarted job how much of its work is left."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from simple_rl.core.errors import DamageError
from simple_rl.storage import archive, files
from simple_rl.storage.checkpoints import Checkpoints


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
        self._mode, self._target = mode, target_local_step
        self._checkpoints = checkpoints = Checkpoints(directory)
        self._record, self._step = checkpoints.mode_record(), checkpoints.step
        if self._record.get("began_at") and not checkpoints.steps():
            raise DamageError(f"the checkpoints are gone from {directory}")
        done = checkpoints.local_steps(self._step).get(mode, 0)
        self.steps_to_go = max(target_local_step - done, 0)
        self.target_global_step = self._step + self.steps_to_go
        self.should_skip = self.steps_to_go == 0
        self.restarting = done < self._record.get("aims", {}).get(mode, 0)

    @contextmanager
    def training_loop(self) -> Iterator[None]:
        """Checkpoints saved inside this block count toward the mode's local steps."""
        self._write(aim=self._target)
        yield
        # A loop that saved its last step needs no further write to count as finished.
        if self._checkpoints.step < self.target_global_step:
            self._write(aim=0)

    def _write(self, aim: int) -> None:
        aims = self._record.get("aims", {}) | {self._mode: aim}
        record = self._record | {"mode": self._mode, "began_at": self._step, "aims": aims}
        files.write_atomically(self._checkpoints.mode_file, archive.json_bytes(record))
