"""The trainer's side of one env: watched for its time, for its death, and for a stop signal."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from simple_rl.core.errors import Error, Interrupted
from simple_rl.core.signals import stop
from simple_rl.data.episodes import LATE
from simple_rl.envs.making import Env, EnvError, GymEnv
from simple_rl.envs.pacing import Pacer
from simple_rl.envs.transport import Transport
from simple_rl.spaces import structure

log = logging.getLogger(__name__)
WATCH_SECONDS = 0.1


class EnvClient:
    """The env is made when it is first needed, and again after `close`."""

    def __init__(
        self, transport: Callable[[], Transport], make: Callable[[], GymEnv], settings: Env
    ) -> None:
        self._new_transport, self._make, self._settings = transport, make, settings
        self._transport: Transport | None = None
        self._closing = threading.Lock()
        self._asking = threading.Lock()  # A background learner asks for the rewards of goals.
        self._pacer = None if settings.repeatable else Pacer(settings.period)
        self._slowest_step = 0.0  # In seconds.
        self._load_controller: Callable[[], Any] | None = None
        self.signals: dict[str, Any] = {}  # Of the last reset or step.
        self.steps = 0  # Every call of the env's `step`, whatever came of it.
        self._early_reset: tuple[int, Any] | None = None
        self.stands_at: object = None  # Whoever means to go on from here leaves a mark.
        self.abandoned_at = math.inf  # When its work was called off, as by another env's failure.

    def describe(self) -> structure.Spaces:
        self._opened()
        observation, action = map(structure.from_json, self._description["spaces"])
        facts = (self._description[name] for name in ("time_limit", "has_goals", "copies"))
        return structure.Spaces(observation, action, *facts)

    @property
    def identity(self) -> object:
        """Tells envs apart, once they have been described."""
        return self._description["identity"]

    @property
    def code(self) -> list[str]:
        """The user's files that define the env, once it has been described."""
        return list(self._description["code"])

    def attach(self, load_controller: Callable[[], Any]) -> None:
        """A controller runs beside the env, whenever that is open."""
        self._load_controller = load_controller
        if self._transport:
            self._ask(self._transport, "attach", load_controller)

    def reset_early(self, seed: int) -> Any:
        """The next reset ahead of its time, so that a look at it costs the env nothing."""
        self._early_reset = seed, self.reset(seed=seed)
        return self._early_reset[1]

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> Any:
        early, self._early_reset, self.stands_at = self._early_reset, None, None
        if early and early[0] == seed:
            return early[1]
        result = self._ask(self._opened(), "reset", (seed, options), self._settings.step_seconds)
        self.signals = result[-1]
        if self._pacer:
            self._pacer.reset()
        return result

    def step(self, action: Any, tracked: Any = None) -> Any:
        """An attached controller is told that `tracked` was applied, or else the action."""
        self.stands_at = None
        transport, late = self._opened(), self._pacer and self._pacer.wait()
        began = time.monotonic()
        self.steps += 1
        result = self._ask(transport, "step", (action, tracked), self._settings.step_seconds)
        self._slowest_step = max(self._slowest_step, time.monotonic() - began)
        self.signals = result[-1]
        if self._pacer:
            self._pacer.returned()
            self.signals[LATE] = late
        return result

    def goal_reward(self, achieved: Any, desired: Any) -> Any:
        return self._ask(self._opened(), "goal_reward", (achieved, desired))

    def render(self) -> Any:
        return self._ask(self._opened(), "render", None)

    def close(self) -> None:
        """Whichever thread calls it, it returns once the env is closed."""
        with self._closing, stop.shielding(self._settings.grace_seconds):
            transport = self._transport
            self._transport = None
            self._early_reset = None
            self.stands_at = None
            try:
                if transport:
                    transport.close()
            except Error as error:
                log.warning("closing the env failed: %s", error)

    def _opened(self) -> Transport:
        if self._transport is None:
            self._transport = self._new_transport()
            try:
                self._description = self._ask(self._transport, "make", self._make)
                if self._load_controller:
                    self.attach(self._load_controller)
            except BaseException:
                self.close()
                raise
        return self._transport

    def _ask(
        self, transport: Transport, method: str, argument: Any, limit: float | None = None
    ) -> Any:
        patience = self._patience(method)
        with self._asking, stop.granting(patience):
            began = time.monotonic()
            transport.send(method, argument)
            while not transport.ready(WATCH_SECONDS):
                given_up = min(stop.requested_at, self.abandoned_at) + patience
                if stop.hurried or time.monotonic() > given_up:
                    log.warning("the env's %s did not return in time for the stop", method)
                    raise Interrupted
                if limit and time.monotonic() > began + limit:
                    raise EnvError(f"its {method} took longer than Env.step_seconds = {limit:g}")
            return transport.receive()

    def _patience(self, method: str) -> float:
        """An env that is only half made cannot be closed, and a slow step is no hung one."""
        usual = max(self._settings.patience, 2 * self._slowest_step)
        return min(math.inf if method == "make" else usual, self._settings.grace_seconds)
