"""The learner in a process of its own, on each host.

Beside a real system, tracing would hold the control loop's interpreter for seconds. And on several
hosts JAX aborts every process when one is lost, while the trainer has still to close the env.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from multiprocessing.connection import Pipe
from typing import Any

import cloudpickle

from simple_rl.core.errors import (
    Error,
    HostFailed,
    HostLost,
    Interrupted,
    LearnerKilled,
    UsageError,
)
from simple_rl.core.machine import refuse_on_windows
from simple_rl.core.signals import stop
from simple_rl.data.store import INITIAL
from simple_rl.run.context import Run
from simple_rl.run.dataset import Summary
from simple_rl.run.learner_server import Leave
from simple_rl.run.mode import Epoch, LearnerMode, Span, Work
from simple_rl.run.schedule import Learning
from simple_rl.run.state import State
from simple_rl.storage import trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer.hosts import JOINING_SECONDS, Hosts

log = logging.getLogger(__name__)

# Signals are the trainer's to handle, but a scheduler sends them to all.
PROGRAM = """
import signal, sys
sys.path[:] = sys.argv[2:]
from simple_rl.core.signals import SIGNALS
for number in SIGNALS:
    signal.signal(number, signal.SIG_IGN)
from simple_rl.run.learner_server import serve
serve(int(sys.argv[1]))
"""
WATCH_SECONDS = 0.05
LEAVING_SECONDS = 10  # For process 0 to save, and for the hosts to part.


class Cancelled(Exception):
    """The learner's answer is no longer wanted."""


class LearnerProcess:
    def __init__(self, hosts: Hosts) -> None:
        refuse_on_windows("a run on several hosts")
        self.hosts = hosts
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, str(theirs.fileno()), *_paths()],
                stdin=subprocess.PIPE,  # Its end tells of ours.
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._joined = self._leaving = self.lost = False

    def join(self, command: str) -> None:
        """Waits for all the hosts, which must have been given the same `command`."""
        coordinator, processes, process = self.hosts
        if several := processes > 1:
            log.info("process %d of %d joins at %s", process, processes, coordinator)
        alike = self.ask((self.hosts, zlib.crc32(ascii(command).encode()), log.getEffectiveLevel()))
        if not alike:
            raise UsageError(
                "the processes of one run need the same command. "
                "If each is meant to be a run of its own, give --processes 1"
            )
        if several:
            self._joined = True
            threading.Thread(target=self._watch, daemon=True).start()

    def follow(self) -> None:
        """All that a process other than 0 does. A signal leaves process 0 the time to save."""
        with stop.granting(LEAVING_SECONDS), suppress(EOFError, OSError):
            while not self._connection.poll(WATCH_SECONDS):
                if time.monotonic() > stop.requested_at + LEAVING_SECONDS:
                    raise Interrupted
            raise self._connection.recv()[1]
        failures = {each.exit_code: each for each in (Error, UsageError)}
        if (code := self._process.wait()) in failures:
            raise failures[code]("process 0 has failed; its log says why")
        if code:
            raise self.death()

    def give_way(self) -> None:
        """To the control loop."""
        os.setpriority(os.PRIO_PGRP, self._process.pid, 19)

    def ask(
        self,
        message: Any,
        check: Callable[[], None] = stop.check,
        answer: Callable[[str, Any], Any] | None = None,
    ) -> Any:
        """Meanwhile it can `answer` the learner's own questions, and `check` may raise."""
        while True:
            try:
                self._connection.send_bytes(cloudpickle.dumps(message))
                while not self._connection.poll(WATCH_SECONDS):
                    check()
                kind, content = self._connection.recv()
            except (EOFError, OSError):
                raise self.death() from None
            if kind == "error":
                raise content
            if kind == "answer":
                return content
            assert answer is not None
            message = answer(kind, content)

    def close(self, exit_code: int) -> bool:
        """Whether the other hosts, if there are any, could be told to exit with this code."""
        self._leaving, waits = True, self._joined and self.hosts.process == 0
        deadline = time.monotonic() + (LEAVING_SECONDS if exit_code else JOINING_SECONDS)
        with self._process, self._connection, stop.granting(LEAVING_SECONDS):
            with suppress(OSError, EOFError):
                self._connection.send(Leave(exit_code))
                while waits and time.monotonic() < deadline:
                    if self._connection.poll(WATCH_SECONDS):  # A cancelled request's answer.
                        self._connection.recv_bytes()
            self._process.kill()
        return not waits or self._process.returncode == exit_code

    def _watch(self) -> None:
        """The loss of a host stops a collection too."""
        self._process.wait()
        if not (self._leaving or stop.requested or self.hosts.process):
            self.lost = True
            stop.request()

    def death(self) -> BaseException:
        code, (coordinator, processes, _) = self._process.wait(), self.hosts
        if self._joined and code == -signal.SIGKILL:
            return LearnerKilled()
        if self._joined:
            return Interrupted() if stop.requested and not self.lost else HostLost()
        if processes > 1:
            return Error(
                f"the {processes} processes did not all meet at {coordinator}. Each needs its own "
                f"--process, and must start within {JOINING_SECONDS} s of the others"
            )
        return Error(
            f"the learner's process died with exit code {code}; the env is closed, its steps are "
            "kept, and the same command resumes"
        )


@contextmanager
def learner_process(hosts: Hosts, command: str = "") -> Iterator[LearnerProcess]:
    process = LearnerProcess(hosts)
    try:
        process.join(command)
        yield process
    except BaseException as error:
        told = process.close(getattr(error, "exit_code", Error.exit_code))
        if process.lost and isinstance(error, Interrupted):
            raise process.death() from None
        if isinstance(error, Error) and not told:
            raise HostFailed(str(error)) from error
        raise
    process.close(0)


def _check_unless_unsaved() -> None:
    """Work that is under way is saved at the end of its slice."""
    if not stop.unsaved_work:
        stop.check()


class RemoteLearning(Learning):
    """Stands in for the learner, so that the schedule and `run_mode` keep their books as ever."""

    def __init__(
        self, process: LearnerProcess, run: Run, check: Callable[[], None] = _check_unless_unsaved
    ) -> None:
        super().__init__(run.data)
        self._process, self._run, self._check = process, run, check
        self.before = [_RemoteMode(self, mode) for mode in self.before]
        self.after = [_RemoteMode(self, mode) for mode in self.after]
        self.held: State | None = None  # What the learner's own state is known to equal.

    def started(self, state: State) -> AbstractContextManager[None]:
        """Returns once the learner has compiled the policy's update."""
        run, store = self._run, self._run.files.episodes
        sizes = store.steps(INITIAL), store.collected_steps + run.data.to_collect
        self.ask("import_from", _paths(*run.files.import_folders))
        self.ask("start", run.settings, run.codecs, run.time_limit, sizes, bool(run.data.relabel))
        return nullcontext()

    def read(self, last_epoch: int) -> Summary:
        return self.ask("read", last_epoch)  # type: ignore[no-any-return]

    def ask(self, method: str, *arguments: Any) -> Any:
        return self._process.ask((method, arguments), self._check, self._answer)

    def _answer(self, question: str, arguments: Any) -> Any:
        if question == "batches":
            return list(self._run.files.episodes.batches(*arguments))
        assert self._run.envs is not None
        return self._run.envs.goal_reward(*arguments)


class _RemoteMode(LearnerMode):
    """The state crosses over only where it is saved. Until then, the one on this side is stale."""

    def __init__(self, learning: RemoteLearning, mode: LearnerMode) -> None:
        super().__init__(mode.data)
        self._learning, self._mode = learning, mode
        self.name, self.changes_policy = mode.name, mode.changes_policy

    def steps(self, epoch: Epoch) -> int:
        return self._mode.steps(epoch)

    def placed(self, state: State) -> State:
        return state

    def work(self, state: State, span: Span) -> Work:
        learning = self._learning
        arrays = None if state is learning.held else trees.to_arrays(state)
        learning.held = None
        learning.ask("begin", self.name, arrays, span)
        while found := learning.ask("advance"):
            yield state, found[0], found[1]

    def gathered(self, state: State) -> State:
        self._learning.held = trees.from_arrays(state, self._learning.ask("gather"))
        return self._learning.held

    def finish(self, state: State, span: Span) -> Row:
        return self._learning.ask("finish", span)  # type: ignore[no-any-return]

    def distributions(self, state: State, span: Span) -> Arrays:
        return self._mode.distributions(state, span)


def _paths(*more: object) -> list[str]:
    return [os.path.abspath(str(x)) for x in (*sys.path, *more)]
