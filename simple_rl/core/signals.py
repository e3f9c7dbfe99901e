"""Turns a signal into a request to save and stop."""

import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from simple_rl.core.errors import Interrupted
from simple_rl.core.machine import WINDOWS, after_fork

NAMES = "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"
SIGNALS = [number for number in signal.Signals if number.name in NAMES]
PATIENCE_SECONDS = 3.0
SAVING_SECONDS = 1.0  # After a second interrupt.


class Stop:
    """Signals belong to the whole process, so there is one of these: `stop`."""

    def __init__(self) -> None:
        self.requested_at = math.inf
        self.unsaved_work = False  # Set while leaving at once would lose training steps.
        self.closers: list[Callable[[], None]] = []  # Called even when we leave by force.
        self._graces: list[float] = []
        self._active_at = self._shielded_until = -math.inf
        self._interrupts = 0
        self._listening = False
        after_fork(self._forget)

    @property
    def requested(self) -> bool:
        return self.requested_at < math.inf

    @property
    def hurried(self) -> bool:
        """Whether Ctrl-C came twice."""
        return self._interrupts > 1

    def request(self) -> None:
        self.requested_at = min(self.requested_at, time.monotonic())

    @contextmanager
    def granting(self, seconds: float) -> Iterator[None]:
        """A stop gives the block so long before it leaves by force, and then time to save."""
        self._graces.append(seconds)
        self._active_at = time.monotonic()
        try:
            yield
        finally:
            self._active_at = time.monotonic()
            self._graces.remove(seconds)

    @contextmanager
    def shielding(self, seconds: float) -> Iterator[None]:
        """As `granting`, and for so long not even a second Ctrl-C breaks into the block."""
        self._shielded_until = time.monotonic() + seconds
        try:
            with self.granting(seconds):
                yield
        finally:
            self._shielded_until = -math.inf

    def check(self) -> None:
        if self.requested:
            raise Interrupted

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the signals within the block, and then puts the caller's handlers back."""
        if self._listening or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.getsignal(number) for number in SIGNALS}
        self._listen()
        try:
            yield
        finally:
            self.requested_at, self._interrupts, self._listening = math.inf, 0, False
            for number, handler in before.items():
                signal.signal(number, handler)

    def own_process(self, farewell: str) -> None:
        """For the command line: also leaves when a compilation or the env is slow to return.

        Python runs a handler only between two bytecodes of the main thread, but it writes to
        the wake-up socket at once.
        """
        reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno())
        self._farewell = farewell
        self._listen()
        threading.Thread(target=self._watch, args=(reader,), daemon=True).start()

    def _listen(self) -> None:
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # Or rendering would swallow TERM.
        self._listening = True
        for number in heeded():
            signal.signal(number, self._handle)

    def _forget(self) -> None:
        """A helper that the env forks must die of its own signals, and not pass them on to us."""
        if self._listening:
            self._listening = False
            signal.set_wakeup_fd(-1)
            for number in SIGNALS:
                signal.signal(number, signal.SIG_DFL)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.request()
        silence_dead_streams()
        self._interrupts += number == signal.SIGINT
        if self.hurried and time.monotonic() > self._shielded_until:
            raise KeyboardInterrupt

    def _watch(self, reader: socket.socket) -> None:
        interrupts = 0
        while interrupts < 2:
            number = reader.recv(1)[0]
            interrupts += number == signal.SIGINT
            if number in SIGNALS:
                threading.Thread(target=self._leave_soon, daemon=True).start()
        time.sleep(SAVING_SECONDS)
        self._leave(128 + signal.SIGINT)

    def _leave_soon(self) -> None:
        self.request()
        while self.unsaved_work or time.monotonic() < self._deadline():
            time.sleep(0.1)
        silence_dead_streams()
        os.write(2, f"simple-rl: {self._farewell}\n".encode())
        self._leave(Interrupted.exit_code)

    def _deadline(self) -> float:
        grace = max(self._graces.copy(), default=0)
        return max(self.requested_at, self._active_at) + grace + PATIENCE_SECONDS

    def _leave(self, code: int) -> None:
        try:
            for close in self.closers.copy():
                close()
        finally:
            os._exit(code)


def heeded() -> list[signal.Signals]:
    """Under nohup, a hang-up stays ignored."""
    return [x for x in SIGNALS if x.name != "SIGHUP" or signal.getsignal(x) != signal.SIG_IGN]


def silence_dead_streams() -> None:
    """Once the terminal has hung up, a `print` would raise, and cut an env's `close` short."""
    if WINDOWS:
        return
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLOUT)
    for descriptor, events in streams.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


stop = Stop()
