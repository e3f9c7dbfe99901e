"""Sees to it that a worker, and all that it starts, ends when the trainer does.

The watchdog is a process of its own, because a worker that is stuck in C can do nothing.
"""

import ctypes
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from simple_rl.core.errors import Interrupted
from simple_rl.core.signals import SIGNALS, silence_dead_streams

FINISHING_SECONDS = 0.5  # For a request to end by itself, once the trainer has hung up.
INTERRUPT = signal.SIGVTALRM  # No scheduler sends it, and no env is likely to use it.
SET_DEATH_SIGNAL, SET_SUBREAPER = 1, 36  # Options of Linux's prctl.


@contextmanager
def watched(lifeline: int, connection: int, patience: float, grace: float) -> Iterator[None]:
    """Forks, and runs the block in the worker. When the lifeline ends, the block is interrupted.

    The worker is killed unless it leaves the block within `patience` seconds of that, and then
    ends within `grace` seconds.
    """
    notices, notify = os.pipe()
    for number in SIGNALS:  # They are the trainer's to handle, but a scheduler sends them to all.
        signal.signal(number, lambda *_: None)
    _prctl(SET_SUBREAPER, 1)  # Orphans come to us, even those that left the process group.
    if not (worker := os.fork()):
        _prctl(SET_DEATH_SIGNAL, signal.SIGKILL)
        os.register_at_fork(after_in_child=_heed_signals)
        os.close(lifeline)
        signal.signal(INTERRUPT, _interrupt)
        try:
            with suppress(Interrupted):
                yield
        finally:
            signal.signal(INTERRUPT, signal.SIG_IGN)
            os.write(notify, b".")
            silence_dead_streams()
        return
    os.close(connection)

    def wind_up() -> None:
        os.read(lifeline, 1)
        with suppress(ProcessLookupError):
            if not select.select([notices], [], [], FINISHING_SECONDS)[0]:
                os.kill(worker, INTERRUPT)
            if select.select([notices], [], [], patience)[0]:
                time.sleep(grace)
                with suppress(OSError):
                    os.write(2, b"simple-rl: the env's close outlasted Env.grace_seconds\n")
            os.kill(worker, signal.SIGKILL)

    threading.Thread(target=wind_up, daemon=True).start()
    _exit_after(worker)


def _exit_after(worker: int) -> None:
    """With the worker's exit code, once all that it left behind is dead."""
    import psutil

    while (ended := os.wait())[0] != worker:
        pass
    with suppress(ChildProcessError):
        while True:  # Until there is no child left to wait for.
            os.waitpid(-1, os.WNOHANG)
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
    for other in {*psutil.pids()} - {os.getpid()}:  # Only Linux hands us the orphans.
        with suppress(OSError):
            if other and os.getsid(other) == os.getpid():
                os.kill(other, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)


def _interrupt(*_: object) -> None:
    raise Interrupted


def _heed_signals() -> None:
    """A helper that the env forks must die when the env terminates it."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
