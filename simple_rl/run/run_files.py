"""The one owner of a run's files. Nothing else writes in its directory."""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from simple_rl.core.errors import DamageError, Error, Refused
from simple_rl.core.signals import stop
from simple_rl.data.store import INITIAL, INITIAL_SHARD, EpisodeStore
from simple_rl.policies.range_check import DataRange
from simple_rl.policies.saved import policy_bytes, with_verdict
from simple_rl.run.settings import Resolved
from simple_rl.run.state import POLICY_WEIGHTS, State
from simple_rl.spaces.codec import Codecs
from simple_rl.storage import archive, files, metrics, trees
from simple_rl.storage.archive import Archive, Arrays
from simple_rl.storage.checkpoints import Checkpoint, check_finite
from simple_rl.storage.counters import Counters
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.journal import Journal
from simple_rl.storage.manifest import Manifest
from simple_rl.storage.shards import Shard

log = logging.getLogger(__name__)


class RunFiles:
    """Making one reads and checks the whole run, and changes nothing."""

    def __init__(self, directory: RunDirectory, resolved: Resolved) -> None:
        self.directory, self._resolved = directory, resolved
        self._saved_at, self._lock = time.monotonic(), threading.Lock()
        self._ranges: dict[tuple[int, int], DataRange] = {}  # By epoch, and its number of steps.
        self.saved_state: State | None = None  # By this process.
        self.journal = Journal(directory.checkpoints, directory.metrics, self._read_logs)
        self._step, checkpoints = self.journal.step, self.journal.checkpoints
        if self.journal.saved is None:
            if checkpoints.mode_file.exists() or files.size_of(directory.metrics):
                raise DamageError(f"the checkpoints are gone from {directory.checkpoints}")
            self._read_logs(None)

    @property
    def import_folders(self) -> list[Path]:
        return self._resolved.folders

    @property
    def finished(self) -> bool:
        return self.counters.epoch >= self._resolved.settings.n_epochs

    @contextmanager
    def writing(self, manifest: Manifest) -> Iterator[None]:
        """Drops what no checkpoint has committed, and records the settings and any failure."""
        directory, resolved, self._manifest = self.directory, self._resolved, manifest
        with directory.signed(), ExitStack() as stack:
            manifest.write(directory)
            directory.tidy()
            board = None
            if resolved.settings.saving.tensorboard:
                point = metrics.by_real_steps(began=directory.manifest.stat().st_mtime)
                board = stack.enter_context(closing(metrics.Board(directory.board, point)))
            self.journal.rewind(board)
            files.cut(self._evaluations.path, self._evaluations.size)
            self.episodes.drop_tails(salvage=not resolved.settings.env.repeatable)
            self._recommit_episodes()
            self._mend_best_policy()
            if self.journal.saved and self.finished:
                self._export(self.journal.saved.arrays)
            try:
                yield
            except Refused:
                raise
            except Exception as error:
                with suppress(Error):
                    files.write_atomically(directory.failure, f"{error}\n".encode())
                raise

    def _recommit_episodes(self) -> None:
        """Salvage leaves a shard shorter than the checkpoint says."""
        saved, folder = self.journal.saved, self.directory.episodes
        sizes = self.counters.episode_sizes.items()
        if saved and any(files.size_of(folder / name) < size for name, size in sizes):
            log.warning("the run goes on without the damaged steps in %s", folder)
            notes = {**saved.notes, "episode_sizes": self.episodes.sync()}
            self.journal.save(saved.step, saved.arrays, notes)

    def _mend_best_policy(self) -> None:
        path, counters = self.directory.best_policy, self.counters
        if counters.best_return is None:
            return
        with suppress(Error, FileNotFoundError):
            archive.unpack("policy", path.read_bytes(), path)
            return
        if self.journal.saved and self.finished and counters.eval_return == counters.best_return:
            log.warning("%s is damaged or missing, and is written again", path)
            self._export(self.journal.saved.arrays, best=True)
        else:
            log.warning("%s is damaged or missing; the next evaluation will replace it", path)
            counters.best_return = None

    @property
    def due(self) -> bool:
        waited = time.monotonic() - self._saved_at
        return stop.requested or waited >= self._resolved.settings.saving.seconds

    @property
    def scores(self) -> list[metrics.Row]:
        """Those since the env or the way of evaluating last changed."""
        return self._scores[self.counters.scores_from :]

    @property
    def scored_steps(self) -> int:
        return self._scored_steps

    def reopen_evaluation(self, outdated: bool, more_episodes: bool) -> bool:
        """Whether scores are outdated or too few. If so, a finished run is evaluated again."""
        settings, counters = self._resolved.settings, self.counters
        wanted = settings.eval.temperature, settings.n_epochs - 1
        last = sum((score["temperature"], score["epoch"]) == wanted for score in self.scores)
        too_few = self.finished and more_episodes and last < (settings.eval.episodes or 0)
        if outdated := outdated and bool(self.scores):
            counters.scores_from = len(self._scores)
            counters.best_return = counters.eval_return = None
        if self.finished and (outdated or too_few):
            counters.reopen_evaluation()
        return outdated or too_few

    def drop_verdicts(self) -> None:
        for path in (self.directory.policy, self.directory.best_policy):
            with suppress(DamageError, FileNotFoundError):
                files.write_if_changed(path, with_verdict(path, None))

    def add_score(self, score: metrics.Row) -> None:
        """Of one evaluation episode, which is then never taken again."""
        with self._lock:
            self._evaluations.append(Archive({}, score), self.episodes.syncs_itself)
            self._scores.append(score)
            self._scored_steps += score["length"]

    def advance(self, step: int) -> None:
        """To the global step at which the next checkpoint will be saved."""
        self._step, self.counters.local_steps = step, self.journal.checkpoints.local_steps(step)

    def save(self, state: State, row: metrics.Row | None = None) -> None:
        """The checkpoint comes last: until it lands, a resumed run does the rest again."""
        if row:
            self.journal.add_row(row)
        if not self._resolved.settings.env.repeatable:
            self.counters.steps_ahead = self.episodes.collected_steps - self.counters.real_steps
        committed = {
            "episode_sizes": self.episodes.sync(),
            "evaluations_size": self._evaluations.sync(),
        }
        self.journal.save(self._step, state, dataclasses.asdict(self.counters) | committed)
        self._saved_at, stop.unsaved_work = time.monotonic(), False
        self.saved_state = state

    def sync(self) -> None:
        """For a thread other than the one that adds steps and scores."""
        self.episodes.sync()
        self._evaluations.sync()

    def close_epoch(self, state: State, skipped: bool = False) -> None:
        self.export(state)
        self.counters.close_epoch(skipped)
        self.save(state)

    def export(self, state: State, best: bool = False) -> None:
        self._export(trees.to_arrays(state), best)

    def _export(self, arrays: Arrays, best: bool = False) -> None:
        settings, directory = self._resolved.settings, self.directory
        if not settings.trains_policy:
            return
        check_finite(arrays)
        codecs = Codecs.from_json(self._manifest.spaces)
        weights = trees.under(POLICY_WEIGHTS, arrays)
        facts = (
            settings.eval.temperature,
            settings.env,
            self._data_range(codecs),
            self._manifest.log,
        )
        content = policy_bytes(weights, settings.policy, codecs, *facts)
        path = directory.best_policy if best else directory.policy
        with suppress(Error, FileNotFoundError):
            if with_verdict(path, None) == content:  # The same policy keeps its verdict.
                return
        files.write_atomically(path, content)

    def _data_range(self, codecs: Codecs) -> DataRange:
        """Of the real steps up to this epoch. Each epoch's are read once."""
        codec, from_log = codecs.observation, bool(self._resolved.settings.log.files)
        keys = [(x, self.episodes.steps(x)) for x in range(INITIAL, self.counters.epoch + 1)]
        for epoch, steps in {*keys} - {*self._ranges}:
            self._ranges[epoch, steps] = DataRange.of(codec, self.episodes.batches(epoch), from_log)
        return DataRange.union(self._ranges[key] for key in keys)

    def _read_logs(self, checkpoint: Checkpoint | None) -> None:
        directory, counters = self.directory, Counters.of(checkpoint)
        self.counters = counters
        committed = counters.episode_sizes
        if not self._resolved.settings.env.repeatable:  # Its steps are salvaged, unless cut short.
            committed = {
                name: size
                for name, size in committed.items()
                if name == INITIAL_SHARD or files.size_of(directory.episodes / name) < size
            }
        self.episodes = EpisodeStore(directory.episodes, committed)
        self._evaluations = Shard(directory.evaluations, "evaluation", counters.evaluations_size)
        self._scores = [record.notes for _, record in self._evaluations.scan()]
        self._scored_steps: int = sum(score["length"] for score in self._scores)
