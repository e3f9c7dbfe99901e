"""Turns a signal into a request to save and stop."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from simple_rl.process.errors import Interrupted

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
PATIENCE_SECONDS = 3.0


class Stop:
    """Signals belong to the whole process, so there is one of these: `stop`."""

    def __init__(self) -> None:
        self.requested_at = math.inf
        self._grace = 0.0
        self.unsaved_work = False  # Set while leaving at once would lose training steps.
        self._interrupts = 0
        self._listening = False
        os.register_at_fork(after_in_child=self._forget)

    @property
    def requested(self) -> bool:
        return self.requested_at < math.inf

    def request(self) -> None:
        self.requested_at = min(self.requested_at, time.monotonic())

    @contextmanager
    def granting(self, seconds: float) -> Iterator[None]:
        """Within the block, a stop waits so much longer before it leaves by force."""
        self._grace = seconds
        try:
            yield
        finally:
            self._grace = 0.0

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

    def own_process(self) -> None:
        """For the command line: also leaves when a compilation or the env is slow to return.

        Python runs a handler only between two bytecodes of the main thread, but it writes to
        the wake-up pipe at once.
        """
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        self._listen()
        threading.Thread(target=self._watch, args=(reader,), daemon=True).start()

    def _listen(self) -> None:
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # Or rendering would swallow TERM.
        self._listening = True
        for number in SIGNALS:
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
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            raise KeyboardInterrupt

    def _watch(self, reader: int) -> None:
        interrupts = 0
        while interrupts < 2:
            number = os.read(reader, 1)[0]
            interrupts += number == signal.SIGINT
            if number in SIGNALS:
                threading.Thread(target=self._leave_soon, daemon=True).start()
        os._exit(128 + signal.SIGINT)

    def _leave_soon(self) -> None:
        self.request()
        while self.unsaved_work or time.monotonic() < self._deadline():
            time.sleep(0.1)
        os.write(2, f"simple-rl: {Interrupted()}\n".encode())
        os._exit(Interrupted.exit_code)

    def _deadline(self) -> float:
        return self.requested_at + PATIENCE_SECONDS + self._grace


stop = Stop()
