"""Sees to it that a worker, and all that it starts, ends when the trainer does.

The keeper is a process of its own, because a worker that is stuck in C can do nothing.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress

from simple_rl.process.signals import SIGNALS

ORPHAN_SECONDS = 2.0  # For a worker to close its env once the trainer has died.
SET_DEATH_SIGNAL, SET_SUBREAPER = 1, 36  # Options of Linux's prctl.


def fork_worker(lifeline: int, connection: int) -> None:
    """Returns only in the worker. A byte on the lifeline kills it at once, and its end soon."""
    for number in SIGNALS:  # They are the trainer's to handle, but a scheduler sends them to all.
        signal.signal(number, lambda *_: None)
    _prctl(SET_SUBREAPER, 1)  # Orphans come to us, even those that left the process group.
    if not (worker := os.fork()):
        _prctl(SET_DEATH_SIGNAL, signal.SIGKILL)
        os.register_at_fork(after_in_child=_heed_signals)
        os.close(lifeline)
        return
    os.close(connection)
    threading.Thread(target=_watch, args=(lifeline, worker), daemon=True).start()
    import psutil

    while (ended := os.wait())[0] != worker:
        pass
    with suppress(ChildProcessError):
        while True:  # Until there is no child left to wait for.
            os.waitpid(-1, os.WNOHANG)
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)


def _watch(lifeline: int, worker: int) -> None:
    if not os.read(lifeline, 1):
        time.sleep(ORPHAN_SECONDS)
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _heed_signals() -> None:
    """A helper that the env forks must die when the env terminates it."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
