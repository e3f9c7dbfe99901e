"""Keeps a real system's period, and tells which steps came late."""

import math
import time

from simple_rl.core.signals import stop

LATE_FACTOR = 1.5  # Of the period.
SHORTEST_DELAY = 0.02  # Seconds. Without a period, no shorter pause counts as late.


class Pacer:
    def __init__(self, period: float | None) -> None:
        self._period, self._due = period, -math.inf
        self._sent = self._returned = math.inf  # Of the last step, unless a reset followed it.

    def wait(self) -> bool:
        """Until the next step is due. Whether it is late."""
        while (now := time.monotonic()) < self._due:
            stop.check()
            time.sleep(min(self._due - now, 0.1))
        if self._period:
            late = now - self._sent > LATE_FACTOR * self._period
            # It keeps to its grid, but never makes up for lost time in a burst.
            on_grid = now - self._due < self._period / 2
            self._due = (self._due if on_grid else now) + self._period
        else:  # The env keeps its own pace, so we are late if we take longer than it does.
            late = now - self._returned > max(SHORTEST_DELAY, self._returned - self._sent)
        self._sent = now
        return late

    def returned(self) -> None:
        self._returned = time.monotonic()

    def reset(self) -> None:
        self._sent = self._returned = math.inf
