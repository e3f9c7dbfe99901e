"""Runs jobs on the real env: in this process, or on several copies in worker processes."""

import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import cloudpickle

from simple_rl.envs.making import EnvError, GymEnv
from simple_rl.envs.playing import Steppable
from simple_rl.envs.spaces import Spaces
from simple_rl.process.signals import SIGNALS, stop

Result = TypeVar("Result")
Job = Callable[[Steppable], Iterator[Result]]


class RealEnvs:
    """Workers only step envs. Actions are chosen here, so their number changes no result."""

    def __init__(self, make: Callable[[], GymEnv], workers: int = 1) -> None:
        first = make()
        time_limit = first.spec.max_episode_steps if first.spec else None
        self.spaces = Spaces(first.observation_space, first.action_space, time_limit)
        self._make, self._workers = make, workers
        self._envs: list[Steppable] = [first]
        if workers > 1:
            self.close()

    def run(self, jobs: Iterable[Job[Result]]) -> Generator[Result, None, None]:
        """What the jobs yield, as it comes."""
        if self._workers == 1:
            for job in jobs:
                yield from job(self._envs[0])
            return
        self._envs = self._envs or [_Remote(self._make) for _ in range(self._workers)]
        waiting, cancelled = deque(jobs), threading.Event()
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def work(env: Steppable) -> None:
            try:
                while not cancelled.is_set() and (job := _take(waiting)):
                    for result in job(env):
                        results.put(result)
                        if cancelled.is_set():
                            break
                results.put(_FINISHED)
            except BaseException as error:
                results.put(error)

        threads = [threading.Thread(target=work, args=(env,), daemon=True) for env in self._envs]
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


class _Remote:
    """An env in a new interpreter: forking JAX is unsafe, and spawning reruns a user's script."""

    def __init__(self, make: Callable[[], GymEnv]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
            )
        self._connection.send((sys.path, cloudpickle.dumps(make)))

    def reset(self, *, seed: int) -> Any:
        return self._call("reset", seed)

    def step(self, action: Any) -> Any:
        return self._call("step", action)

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
    with closing(cloudpickle.loads(make)()) as env:
        while True:
            method, argument = connection.recv()
            try:
                result = env.reset(seed=argument) if method == "reset" else env.step(argument)
                connection.send((None, (*result[:-1], {})))  # The info may not survive pickling.
            except Exception:
                connection.send((traceback.format_exc().rstrip(), None))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
