"""The run on disk. A checkpoint vouches for a length of each log; the rest follows from that."""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from simple_rl.data.episodes import EpisodeStore
from simple_rl.envs.codec import Codecs
from simple_rl.pipeline import request
from simple_rl.pipeline.settings import Resolved
from simple_rl.pipeline.state import POLICY_WEIGHTS, State
from simple_rl.policies.saved import policy_bytes
from simple_rl.process.errors import DamageError, Error
from simple_rl.process.signals import stop
from simple_rl.storage import files, metrics, trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.checkpoints import Checkpoint, Checkpoints, check_finite
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.ledger import Ledger, Manifest
from simple_rl.storage.restarter import RECORD, Record
from simple_rl.storage.shards import Shard


class Journal:
    """Making one reads and checks the whole run, and changes nothing."""

    def __init__(self, directory: RunDirectory, resolved: Resolved) -> None:
        self.directory, self._resolved = directory, resolved
        self._checkpoints = Checkpoints(directory.checkpoints)
        self._board: metrics.RowBoard | None = None
        self._saved_at = time.monotonic()
        record = Record.read(directory.checkpoints)
        self.saved = self._checkpoints.newest(self._read_logs)
        if self.saved is None:
            if record.beginnings or files.size_of(directory.metrics):
                raise DamageError(f"the checkpoints are gone from {directory.checkpoints}")
            self._read_logs(Checkpoint(0, {}, {}))
        elif record.local_steps(self.saved.step) != Counter(self.ledger.local_steps):
            raise DamageError(f"{directory.checkpoints / RECORD} is missing or is another run's")

    @property
    def finished(self) -> bool:
        return self.ledger.epoch >= self._resolved.settings.n_epochs

    def restore(self, template: State) -> State:
        return trees.from_arrays(template, self.saved.arrays) if self.saved else template

    @contextmanager
    def writing(self, codecs: Codecs, time_limit: int | None) -> Iterator[None]:
        """Drops what no checkpoint vouches for, and records the settings and any failure."""
        directory, resolved, self._codecs = self.directory, self._resolved, codecs
        with directory.signed():
            folders = [str(folder) for folder in resolved.folders]
            n_epochs = resolved.settings.n_epochs
            Manifest(resolved.text, n_epochs, folders, codecs.to_json(), time_limit).write(
                directory
            )
            self._checkpoints.drop_after(self.saved.step if self.saved else 0)
            directory.tidy()
            files.cut(directory.metrics, self.ledger.metrics_size)
            for shard in [self.evaluations, *self.store.shards]:
                files.cut(shard.path, shard.size)
            if resolved.settings.saving.tensorboard:
                self._board = metrics.RowBoard(directory.board, directory.manifest.stat().st_mtime)
                self._board.add_rows(self._rows)
            if self.saved and self.finished:
                self._export(self.saved.arrays)
            try:
                yield
            except Exception as error:
                with suppress(Error):
                    files.write_atomically(directory.failure, f"{error}\n".encode())
                raise

    @property
    def due(self) -> bool:
        waited = time.monotonic() - self._saved_at
        return stop.requested or waited >= self._resolved.settings.saving.seconds

    def save(self, state: State, row: metrics.Row | None = None) -> None:
        """The checkpoint comes last: until it lands, a resumed run does the rest again."""
        ledger = self.ledger
        check_finite(row or {})
        if row:
            metrics.append_row(self.directory.metrics, row)
        ledger.metrics_size = files.size_of(self.directory.metrics)
        ledger.episode_sizes, ledger.evaluations_size = self.store.sync(), self.evaluations.sync()
        self._checkpoints.save(sum(ledger.local_steps.values()), state, dataclasses.asdict(ledger))
        self._saved_at, stop.unsaved_work = time.monotonic(), False
        if row and self._board:
            self._board.add_rows([row])

    def export(self, state: State, best: bool = False) -> None:
        self._export(trees.to_arrays(state), best)

    def _export(self, arrays: Arrays, best: bool = False) -> None:
        settings, directory = self._resolved.settings, self.directory
        if settings.recording:
            return
        check_finite(arrays)
        weights, env = trees.under(POLICY_WEIGHTS, arrays), request.portable(settings.env)
        content = policy_bytes(
            weights, settings.policy, self._codecs, settings.eval.temperature, env
        )
        files.write_if_changed(directory.best_policy if best else directory.policy, content)

    def _read_logs(self, checkpoint: Checkpoint) -> None:
        directory, self.ledger = self.directory, Ledger(**checkpoint.notes)
        self._rows = metrics.read_rows(directory.metrics, self.ledger.metrics_size)
        self.store = EpisodeStore(directory.episodes, self.ledger.episode_sizes)
        self.evaluations = Shard(directory.evaluations, "evaluation", self.ledger.evaluations_size)
        self.scores = [record.notes for _, record in self.evaluations.scan()]
