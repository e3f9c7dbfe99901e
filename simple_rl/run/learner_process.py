"""The learner in a process of its own, since tracing would hold this one's interpreter for seconds.

It keeps no files. It runs the modes that it is asked to, and asks back for the stored steps.
"""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from simple_rl.core.errors import Error
from simple_rl.core.signals import stop
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.data.hindsight import Hindsight
from simple_rl.data.store import INITIAL
from simple_rl.run.context import Run
from simple_rl.run.dataset import Dataset, Summary
from simple_rl.run.mode import Epoch, LearnerMode, Span, Work
from simple_rl.run.schedule import Learning
from simple_rl.run.state import State, first_state
from simple_rl.storage import trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices

# Signals are the trainer's to handle, but a scheduler sends them to all. The rig comes first.
PROGRAM = """
import os, signal, sys
sys.path[:] = sys.argv[2:]
from simple_rl.core.signals import SIGNALS
for number in SIGNALS:
    signal.signal(number, signal.SIG_IGN)
os.nice(19)
from simple_rl.run.learner_process import serve
serve(int(sys.argv[1]))
"""
WATCH_SECONDS = 0.05


class Cancelled(Exception):
    """The learner's answer is no longer wanted."""


class LearnerProcess:
    def __init__(self, run: Run, cancelled: Callable[[], bool]) -> None:
        self._run, self._cancelled = run, cancelled
        self._connection, theirs = Pipe()
        with theirs:
            paths = [os.path.abspath(str(x)) for x in (*sys.path, *run.files.import_folders)]
            self._process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, str(theirs.fileno()), *paths],
                stdin=subprocess.PIPE,  # Its end tells of ours.
                stdout=2,
                pass_fds=[theirs.fileno()],
                env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ},
                start_new_session=True,
            )
        data, store = run.data, run.files.episodes
        sizes = store.steps(INITIAL), store.collected_steps + data.to_collect
        self._start = run.settings, run.codecs, run.time_limit, sizes, bool(data.relabel)

    def start(self, state: State) -> None:
        """Returns once the learner has compiled the policy's update."""
        self.ask("start", *self._start, trees.to_arrays(state))

    def read(self, last_epoch: int) -> Summary:
        return self.ask("read", last_epoch)  # type: ignore[no-any-return]

    def ask(self, method: str, *arguments: Any) -> Any:
        """Meanwhile it answers the learner's own questions."""
        message: Any = method, arguments
        while True:
            try:
                self._connection.send_bytes(cloudpickle.dumps(message))
                while not self._connection.poll(WATCH_SECONDS):
                    stop.check()
                    if self._cancelled():
                        raise Cancelled
                kind, content = self._connection.recv()
            except (EOFError, OSError):
                raise Error(
                    f"the learner's process died with exit code {self._process.wait()}; the env is "
                    "closed, its steps are kept, and the same command resumes"
                ) from None
            if kind == "error":
                raise content
            if kind == "answer":
                return content
            assert self._run.envs is not None
            store, envs = self._run.files.episodes, self._run.envs
            message = (
                list(store.batches(*content)) if kind == "batches" else envs.goal_reward(*content)
            )

    def close(self) -> None:
        with self._process, self._connection:
            self._process.kill()


class RemoteMode(LearnerMode):
    """Stands in for one of the learner's modes, so that `run_mode` keeps its books as ever."""

    def __init__(self, process: LearnerProcess, mode: LearnerMode) -> None:
        super().__init__(mode.data)
        self._process, self._mode = process, mode
        self.name, self.changes_policy = mode.name, mode.changes_policy

    def steps(self, epoch: Epoch) -> int:
        return self._mode.steps(epoch)

    def work(self, state: State, span: Span) -> Work:
        self._process.ask("begin", self.name, trees.to_arrays(state), span)
        while found := self._process.ask("advance"):
            arrays, step, reports = found
            yield trees.from_arrays(state, arrays), step, reports

    def finish(self, state: State, span: Span) -> Row:
        return self._process.ask("finish", span)  # type: ignore[no-any-return]

    def distributions(self, state: State, span: Span) -> Arrays:
        return self._mode.distributions(state, span)


class _Server:
    """In the learner's process. To its `Dataset` it is also the store."""

    collected_steps = 0

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def start(
        self, settings: Any, codecs: Any, limit: Any, sizes: Any, relabels: bool, arrays: Arrays
    ) -> None:
        relabel = Hindsight(self._goal_reward, settings.relabel, settings.seed)
        store: Any = self
        self._data = Dataset(
            settings, codecs, store, limit, sizes[0], sizes[1], relabel if relabels else None
        )
        self._state = trees.from_arrays(first_state(settings, codecs), arrays)
        self._learning = Learning(self._data)
        self._learning.policy.compile(self._state)

    def read(self, last_epoch: int) -> Summary:
        self._data.read(last_epoch)
        return self._data.summary

    def begin(self, name: str, arrays: Arrays, span: Span) -> None:
        [self._mode] = (x for x in self._learning.before + self._learning.after if x.name == name)
        self._state = trees.from_arrays(self._state, arrays)
        self._work = self._mode.work(self._state, span)

    def advance(self) -> Any:
        with suppress(StopIteration):
            self._state, step, reports = next(self._work)
            return trees.to_arrays(self._state), step, reports
        return None

    def finish(self, span: Span) -> Row:
        return self._mode.finish(self._state, span)

    def steps(self, epoch: int) -> int:
        return 0  # The room for all of them was given at the start.

    def batches(self, *epochs: int) -> Iterator[EpisodeBatch]:
        yield from self._ask("batches", epochs)

    def _goal_reward(self, *goals: Any) -> Any:
        return self._ask("goal_reward", goals)

    def _ask(self, kind: str, content: Any) -> Any:
        self._connection.send((kind, content))
        return pickle.loads(self._connection.recv_bytes())


def serve(descriptor: int) -> None:
    def leave_with_the_trainer() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=leave_with_the_trainer, daemon=True).start()
    connection = Connection(descriptor)
    server = _Server(connection)
    with devices.set_up_jax(), devices.single_precision(), suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv_bytes()
            try:
                method, arguments = pickle.loads(request)
                reply: Any = "answer", getattr(server, method)(*arguments)
            except Error as error:
                reply = "error", error
            except FloatingPointError as error:
                reply = "error", FloatingPointError(str(error))
            except Exception:
                reply = "error", Error(f"the learner failed:\n{traceback.format_exc().rstrip()}")
            connection.send(reply)
