"""The one way to resume. A checkpoint vouches for a length of each log, and the rest is redone."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from simple_rl.storage import files, metrics, trees
from simple_rl.storage.checkpoints import Checkpoint, Checkpoints, check_finite


class Journal:
    """Checkpoints, and the rows of metrics that led up to them. Making one changes nothing.

    `check` raises DamageError if another log that a checkpoint vouches for is damaged.
    """

    def __init__(
        self, checkpoints: Path, record: Path, check: Callable[[Checkpoint], None] = lambda _: None
    ) -> None:
        self._checkpoints, self._record = Checkpoints(checkpoints), record
        self._rows: list[metrics.Row] = []
        self._board: metrics.Board | None = None

        def read(checkpoint: Checkpoint) -> None:
            self._rows = metrics.read_rows(record, checkpoint.notes["metrics_size"])
            check(checkpoint)

        self.saved = self._checkpoints.newest(read)
        self.step = self.saved.step if self.saved else 0

    def restore(self, template: trees.Tree) -> trees.Tree:
        return trees.from_arrays(template, self.saved.arrays) if self.saved else template

    def rewind(self, board: metrics.Board | None) -> None:
        """Drops all that came after the checkpoint, and shows the rest on the board."""
        self._checkpoints.drop_after(self.step)
        files.cut(self._record, self.saved.notes["metrics_size"] if self.saved else 0)
        self._board = board
        if board:
            board.add_rows(self._rows)

    def add_row(self, row: metrics.Row) -> None:
        """It is final once a checkpoint follows it."""
        check_finite(row)
        metrics.append_row(self._record, row)
        if self._board:
            self._board.add_rows([row])

    def save(self, step: int, state: object, notes: Mapping[str, Any] | None = None) -> None:
        vouched = {"metrics_size": files.size_of(self._record)}
        self._checkpoints.save(step, state, {**(notes or {}), **vouched})
