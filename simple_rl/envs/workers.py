"""Runs jobs on the real env: in this process, or on several copies in worker processes."""

import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import cloudpickle

from simple_rl.envs import goals, wrappers
from simple_rl.envs.making import EnvError, GymEnv
from simple_rl.envs.spaces import Spaces
from simple_rl.process.signals import SIGNALS, stop

Result = TypeVar("Result")


class Instance:
    """One open env, in this process."""

    def __init__(self, env: GymEnv) -> None:
        self._env = env
        self.stands_at: object = None  # Whoever means to go on from here leaves a mark.

    def reset(self, *, seed: int) -> Any:
        self.stands_at = None
        return self._call("reset", seed)

    def step(self, action: Any) -> Any:
        self.stands_at = None
        return self._call("step", action)

    def judge(self, achieved: Any, desired: Any) -> Any:
        return self._call("judge", (achieved, desired))

    def close(self) -> None:
        self._env.close()

    def _call(self, method: str, argument: Any) -> Any:
        if method == "judge":
            return goals.judged(self._env, *argument)
        return self._env.reset(seed=argument) if method == "reset" else self._env.step(argument)


Job = Callable[[Instance], Iterator[Result]]


class RealEnvs:
    """Workers only step envs. Actions are chosen here, so their number changes no result."""

    def __init__(self, make: Callable[[], GymEnv], workers: int = 1) -> None:
        first = make()
        more = wrappers.time_limit(first), goals.has_goals(first)
        self.spaces = Spaces(first.observation_space, first.action_space, *more)
        self._make, self._workers = make, workers
        self._envs = [Instance(first)]
        if workers > 1:
            self.close()

    @property
    def instances(self) -> list[Instance]:
        self._envs = self._envs or [_Remote(self._make) for _ in range(self._workers)]
        return self._envs

    def run(self, jobs: Sequence[Job[Result]]) -> Generator[Result, None, None]:
        """What the jobs yield, as it comes. Each instance begins with the job of its own number."""
        if self._workers == 1:
            for job in jobs:
                yield from job(self._envs[0])
            return
        waiting, cancelled = deque(jobs[self._workers :]), threading.Event()
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def work(env: Instance, job: Job[Result] | None) -> None:
            try:
                while job and not cancelled.is_set():
                    for result in job(env):
                        results.put(result)
                        if cancelled.is_set():
                            break
                    job = _take(waiting)
                results.put(_FINISHED)
            except BaseException as error:
                results.put(error)

        pairs = zip(self.instances, jobs, strict=False)
        threads = [threading.Thread(target=work, args=pair, daemon=True) for pair in pairs]
        for thread in threads:
            thread.start()
        try:
            for _ in threads:
                while (result := results.get()) is not _FINISHED:
                    if isinstance(result, BaseException):
                        raise result
                    yield result
        finally:
            cancelled.set()
            for thread in threads:
                thread.join()

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()


_FINISHED = object()


def _take(waiting: deque[Job[Result]]) -> Job[Result] | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


class _Remote(Instance):
    """An env in a new interpreter: forking JAX is unsafe, and spawning reruns a user's script."""

    def __init__(self, make: Callable[[], GymEnv]) -> None:
        self.stands_at = None
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
            )
        self._connection.send((sys.path, cloudpickle.dumps(make)))

    def close(self) -> None:
        self._connection.close()
        try:
            self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _call(self, method: str, argument: Any) -> Any:
        try:
            self._connection.send((method, argument))
            failure, result = self._connection.recv()
        except (EOFError, OSError) as error:
            stop.check()
            raise EnvError(f"its worker died with exit code {self._process.wait()}") from error
        if failure:
            raise EnvError(failure)
        return result


def _serve(connection: Connection) -> None:
    """Ends when the trainer hangs up or dies. The signals are the trainer's to handle."""
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    sys.path[:], make = connection.recv()
    with closing(Instance(cloudpickle.loads(make)())) as env:
        while True:
            method, argument = connection.recv()
            try:
                result = env._call(method, argument)
                # The info may not survive pickling.
                connection.send((None, result if method == "judge" else (*result[:-1], {})))
            except Exception:
                connection.send((traceback.format_exc().rstrip(), None))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
