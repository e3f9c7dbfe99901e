"""The one way to resume. A checkpoint commits a length of each log, and the rest is redone."""

import logging
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from simple_rl.storage import files, metrics, trees
from simple_rl.storage.checkpoints import Checkpoint, Checkpoints, check_finite

log = logging.getLogger(__name__)


class Journal:
    """Checkpoints, and the rows of metrics that led up to them. Making one changes nothing.

    `check` raises DamageError if another log that a checkpoint has committed is damaged.
    """

    def __init__(
        self, checkpoints: Path, record: Path, check: Callable[[Checkpoint], None] = lambda _: None
    ) -> None:
        self.checkpoints, self._record = Checkpoints(checkpoints), record
        self._content = b""  # What the record ought to hold.
        self._rows: list[metrics.Row] = []
        self._board: metrics.Board | None = None

        def read(checkpoint: Checkpoint) -> None:
            committed = checkpoint.notes["metrics_size"], checkpoint.notes["metrics_checksum"]
            self._content = metrics.read_record(record, *committed)
            self._rows = metrics.rows_of(self._content, record)
            check(checkpoint)

        self.saved = self.checkpoints.newest(read)
        self.step = self.saved.step if self.saved else 0

    def restore(self, template: trees.Tree) -> trees.Tree:
        return trees.from_arrays(template, self.saved.arrays) if self.saved else template

    def rewind(self, board: metrics.Board | None) -> None:
        """Drops all that came after the checkpoint, and shows the rest on the board."""
        self.checkpoints.drop_after(self.step)
        files.cut(self._record, len(self._content))
        self._board = board
        if board:
            board.add_rows(self._rows)

    def add_row(self, row: metrics.Row) -> None:
        """It is final once a checkpoint follows it."""
        check_finite(row)
        self._mend()
        self._content += (line := metrics.encoded(row))
        files.append(self._record, line)
        with files.writing(self._record):
            files.sync(self._record)
        if self._board:
            self._board.add_rows([row])

    def save(self, step: int, state: object, notes: Mapping[str, Any] | None = None) -> None:
        self._mend()
        committed = {
            "metrics_size": len(self._content),
            "metrics_checksum": zlib.crc32(self._content),
        }
        self.checkpoints.save(step, state, {**(notes or {}), **committed})

    def _mend(self) -> None:
        if (self._record.read_bytes() if self._record.exists() else b"") != self._content:
            files.write_atomically(self._record, self._content)
            log.warning(
                "%s was removed or changed under the run, and is written again", self._record
            )
