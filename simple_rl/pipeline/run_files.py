"""The one owner of a run's files. Nothing else writes in its directory."""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from simple_rl.data.episodes import EpisodeStore
from simple_rl.envs.codec import Codecs
from simple_rl.pipeline.settings import Resolved
from simple_rl.pipeline.state import POLICY_WEIGHTS, State
from simple_rl.policies.saved import policy_bytes, portable
from simple_rl.process.errors import DamageError, Error
from simple_rl.process.signals import stop
from simple_rl.storage import files, metrics, trees
from simple_rl.storage.archive import Archive, Arrays
from simple_rl.storage.checkpoints import Checkpoint, check_finite
from simple_rl.storage.counters import Counters
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.journal import Journal
from simple_rl.storage.manifest import Manifest
from simple_rl.storage.restarter import RECORD, ModeLog
from simple_rl.storage.shards import Shard


class RunFiles:
    """Making one reads and checks the whole run, and changes nothing."""

    def __init__(self, directory: RunDirectory, resolved: Resolved) -> None:
        self.directory, self._resolved = directory, resolved
        self._saved_at = time.monotonic()
        modes = ModeLog.read(directory.checkpoints)
        self.journal = Journal(directory.checkpoints, directory.metrics, self._read_logs)
        if self.journal.saved is None:
            if modes.beginnings or files.size_of(directory.metrics):
                raise DamageError(f"the checkpoints are gone from {directory.checkpoints}")
            self._read_logs(Checkpoint(0, {}, {}))
        elif modes.local_steps(self.journal.step) != Counter(self.counters.local_steps):
            raise DamageError(f"{directory.checkpoints / RECORD} is missing or is another run's")

    @property
    def finished(self) -> bool:
        return self.counters.epoch >= self._resolved.settings.n_epochs

    @contextmanager
    def writing(
        self, codecs: Codecs, time_limit: int | None, log: dict[str, Any] | None
    ) -> Iterator[None]:
        """Drops what no checkpoint vouches for, and records the settings and any failure."""
        directory, resolved, self._codecs = self.directory, self._resolved, codecs
        with directory.signed():
            folders, n_epochs = list(map(str, resolved.folders)), resolved.settings.n_epochs
            manifest = Manifest(resolved.text, n_epochs, folders, codecs.to_json(), time_limit, log)
            manifest.write(directory)
            directory.tidy()
            board, began = None, directory.manifest.stat().st_mtime
            if resolved.settings.saving.tensorboard:
                board = metrics.RunBoard(directory.board, began)
            self.journal.rewind(board)
            for shard in [self._evaluations, *self.episodes.shards]:
                files.cut(shard.path, shard.size)
            if self.journal.saved and self.finished:
                self._export(self.journal.saved.arrays)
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

    def add_score(self, score: metrics.Row) -> None:
        """Of one evaluation episode, which is then never taken again."""
        self._evaluations.append(Archive({}, score))
        self.scores.append(score)

    def save(self, state: State, row: metrics.Row | None = None) -> None:
        """The checkpoint comes last: until it lands, a resumed run does the rest again."""
        if row:
            self.journal.add_row(row)
        vouched = {
            "episode_sizes": self.episodes.sync(),
            "evaluations_size": self._evaluations.sync(),
        }
        step = sum(self.counters.local_steps.values())
        self.journal.save(step, state, dataclasses.asdict(self.counters) | vouched)
        self._saved_at, stop.unsaved_work = time.monotonic(), False

    def export(self, state: State, best: bool = False) -> None:
        self._export(trees.to_arrays(state), best)

    def _export(self, arrays: Arrays, best: bool = False) -> None:
        settings, directory = self._resolved.settings, self.directory
        if not settings.trains_policy:
            return
        check_finite(arrays)
        weights, env = trees.under(POLICY_WEIGHTS, arrays), portable(settings.env)
        content = policy_bytes(
            weights, settings.policy, self._codecs, settings.eval.temperature, env
        )
        files.write_if_changed(directory.best_policy if best else directory.policy, content)

    def _read_logs(self, checkpoint: Checkpoint) -> None:
        directory, counters = self.directory, Counters(**checkpoint.notes)
        self.counters = counters
        self.episodes = EpisodeStore(directory.episodes, counters.episode_sizes)
        self._evaluations = Shard(directory.evaluations, "evaluation", counters.evaluations_size)
        self.scores = [record.notes for _, record in self._evaluations.scan()]
