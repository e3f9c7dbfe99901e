"""Where things lie in a run directory, and who may write there."""

import errno
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from simple_rl.core.errors import Error, UsageError
from simple_rl.core.machine import WINDOWS, after_fork
from simple_rl.storage import files

log = logging.getLogger(__name__)
LOCK_PATIENCE_SECONDS = 1.0  # `status` holds the lock for a moment, to see whether it is free.


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "run.json"
        self.config = self.path / "config.gin"
        self.metrics = self.path / "metrics.jsonl"
        self.episodes = self.path / "episodes"
        self.evaluations = self.path / "evaluations.shard"
        self.checkpoints = self.path / "checkpoints"
        self.board = self.path / "tb"
        self.policy = self.path / "policy.safetensors"
        self.best_policy = self.path / "best_policy.safetensors"
        self.failure = self.path / "failure.txt"
        self.lock = self.path / "lock"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunDirectory":
        directory = cls(path)
        if not directory.begun:
            raise UsageError(f"{path} is no run directory: it has no run.json")
        return directory

    @property
    def begun(self) -> bool:
        return self.manifest.is_file()

    def check_usable(self) -> None:
        """Refuses a folder of the user's own, and a run that is live."""
        if self.path.exists() and not self.begun:
            ours = {self.lock.name, self.manifest.name + files.PARTIAL}
            if not self.path.is_dir() or {entry.name for entry in self.path.iterdir()} - ours:
                raise UsageError(f"{self.path} is not empty and is no run; it was left alone")
        if self.live:
            raise self._taken()

    def check_still_new(self) -> None:
        if self.begun:
            raise Error(f"another process began a run in {self.path} just now")

    @property
    def live(self) -> bool:
        if not self.lock.exists():
            return False
        with self.lock.open("rb") as lock:
            return _try_lock(lock.fileno(), shared=True) is False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock with its process, so a dead job never blocks."""
        with files.writing(self.lock):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.lock.open("ab")
        # A helper that the env forks would otherwise hold the lock after we are dead.
        after_fork(lock.close)
        with lock:
            deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
            while (got := _try_lock(lock.fileno(), shared=False)) is False:
                if time.monotonic() > deadline:
                    raise self._taken()
                time.sleep(0.02)
            self._held, self._lockable = os.fstat(lock.fileno()), bool(got)
            if not got:
                log.warning("%s cannot be locked, so a second job would take it over", self.path)
            yield

    @contextmanager
    def signed(self) -> Iterator[None]:
        """Leaves word of who holds the lock. Each write first looks that it is still there."""
        job = os.environ.get("SLURM_JOB_ID")
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        holder += f" (Slurm job {job})" if job else ""

        def ours() -> bool:
            with suppress(FileNotFoundError, NotADirectoryError):
                same = os.path.samestat(self._held, self.lock.stat())
                # Where locks do not work, the word is all there is, and the later job wins.
                return same and (self._lockable or self.lock.read_text() == holder)
            return False

        def check() -> None:
            if not ours():
                raise Error(
                    f"{self.path} was removed, moved or taken over while this run was writing "
                    "there; it has stopped, and left that path alone"
                )

        with files.writing(self.lock):
            self.lock.write_text(holder)
        files.guards[self.path] = check
        try:
            yield
        finally:
            if files.guards.get(self.path) is check:
                del files.guards[self.path]
            if ours():
                files.cut(self.lock, 0)

    def tidy(self) -> None:
        """Removes what an earlier attempt left behind."""
        self.failure.unlink(missing_ok=True)
        for folder in (self.path, self.episodes, self.checkpoints):
            for leftover in folder.glob(f"*{files.PARTIAL}"):
                leftover.unlink()

    def _taken(self) -> Error:
        return Error(
            f"{self.path} is in use by {self.lock.read_text() or 'a run that is starting'}"
        )


def _try_lock(descriptor: int, shared: bool) -> bool | None:
    """None where the file system has no locks."""
    if WINDOWS:
        return None
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            return None
        raise
    return True
