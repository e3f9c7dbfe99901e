"""Carries requests to an env's server: in this process, or in a worker. Ray is in `ray_cluster`."""

import abc
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any

import cloudpickle

from simple_rl.core.errors import Error, UsageError
from simple_rl.envs.making import Env, EnvError
from simple_rl.envs.server import InProcessServer

WORKER = "import sys; sys.path[:] = sys.argv[5:]; import simple_rl.envs.worker as w; w.main()"


class Lost(EnvError):
    """The env's process or machine was taken away, through no fault of the env's."""


class NoRoom(Error):
    """There is no place left for one more env."""


class Transport(abc.ABC):
    """Carries one request at a time to a `EnvServer`, and its answer back."""

    @abc.abstractmethod
    def send(self, method: str, argument: Any) -> None: ...

    @abc.abstractmethod
    def ready(self, seconds: float) -> bool:
        """Waits at most so long for the answer, or for the news that none will come."""

    @abc.abstractmethod
    def receive(self) -> Any: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Gives the env `Env.patience` to leave a request, and `Env.grace_seconds` to close."""


def encoded(method: str, argument: Any) -> bytes:
    try:
        has_code = method in ("make", "attach")
        return bytes((cloudpickle if has_code else pickle).dumps((method, argument)))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"the env cannot be sent to a worker process: {error}. Set Env.in_process = True"
        ) from error


def decoded(reply: bytes) -> Any:
    if isinstance(answer := pickle.loads(reply), Error):
        raise answer
    return answer


class InProcess(Transport):
    def __init__(self) -> None:
        self._server = InProcessServer()

    def send(self, method: str, argument: Any) -> None:
        self._request = method, argument

    def ready(self, seconds: float) -> bool:
        return True

    def receive(self) -> Any:
        return self._server.answer(*self._request)

    def close(self) -> None:
        self._server.answer("close", None)


class Worker(Transport):
    """A new interpreter: forking JAX is unsafe, and spawning would run a user's script again."""

    def __init__(self, settings: Env) -> None:
        (self._connection, theirs), (watched, self._lifeline) = Pipe(), Pipe(duplex=False)
        with theirs, watched:
            ends = watched.fileno(), theirs.fileno()
            numbers = map(str, [*ends, settings.patience, settings.grace_seconds])
            self._watchdog = subprocess.Popen(
                [sys.executable, "-c", WORKER, *numbers, *map(os.path.abspath, sys.path)],
                pass_fds=ends,
                stdout=2 if sys.stdout is sys.stderr else None,
                start_new_session=True,  # So that what kills our process group spares the watchdog.
            )

    def send(self, method: str, argument: Any) -> None:
        with suppress(OSError):  # `receive` will tell.
            self._connection.send_bytes(encoded(method, argument))

    def ready(self, seconds: float) -> bool:
        return self._connection.poll(seconds) or self._watchdog.poll() is not None

    def receive(self) -> Any:
        with suppress(EOFError, OSError):
            if self._watchdog.returncode is None:
                return decoded(self._connection.recv_bytes())
        self.close()
        code = self._watchdog.returncode
        number = -code if code < 0 else code - 128
        if number == signal.SIGKILL or (code < 0 and number == signal.SIGTERM):
            raise Lost("its process was killed, as when a machine runs out of memory")
        how = f"of {signal.strsignal(number)}" if 0 < number < 32 else f"with exit code {code}"
        raise EnvError(f"its process died {how}")

    def close(self) -> None:
        if self._connection.closed:
            return
        self._connection.close()
        self._lifeline.close()
        self._watchdog.wait()
        with suppress(OSError):  # In case the watchdog itself was killed.
            os.killpg(self._watchdog.pid, signal.SIGKILL)
