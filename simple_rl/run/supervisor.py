"""The supervisor: it shares the plant between the baseline and a candidate policy, step by step.

    action = baseline + clip(candidate - baseline, +-freedom * range) + test signal

As in the Simplex architecture (Sha, 2001), the baseline always runs, and takes over whenever the
plant leaves the envelope.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray

from simple_rl.core import seeds
from simple_rl.data.episodes import BASELINE, FREEDOM, TAKEOVER, TEST_SIGNAL
from simple_rl.data.replay import Replay
from simple_rl.envs.stepping import Behavior, Earlier, Feedback, Flagged, PolicyFunction
from simple_rl.spaces.layouts import Layout, Layouts, vector_of

WINDOW = 20  # Steps over which the reward is averaged, and for which a takeover outlasts its cause.
# An episode's first steps are the baseline's alone, until a candidate has its full freedom. A
# plant may trip there by itself, and that must not be held against the candidate.
START_UP = 10
LOOKAHEAD = 5  # Steps. A reading is near its limit if at its present speed it would pass it.
SIGNAL_HOLD = 10  # The mean number of steps for which the test signal keeps its value.
SIGNAL_BLOCK = 40  # It is on for so many steps at a time. The pauses show what it costs.

Reals = Float[np.ndarray[Any, Any], " reals"]


class Excitation(NamedTuple):
    """The test signal."""

    amplitude: float = 0.0  # As a share of each action's range.
    duty_cycle: float = 0.5  # The share of the time for which it is on.


NO_SIGNAL = Excitation()


class Envelope(NamedTuple):
    """What the plant is known to do: the ranges of its readings and of the baseline's reward."""

    low: Reals = np.zeros(0)
    high: Reals = np.zeros(0)
    rewards: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def of(cls, replay: Replay, layout: Layout) -> Self:
        """What is given is never a candidate's doing, so it has no bounds."""
        given = layout.is_given[: layout.reals]
        low, high = np.where(given, [[-np.inf], [np.inf]], replay.range_of())
        rewards = replay.expert_rewards
        means = np.convolve(rewards, np.ones(WINDOW) / WINDOW, "valid") if len(rewards) else [0.0]
        return cls(low, high, (float(np.min(means)), float(np.max(means))))

    def widened(self, margin: float) -> Self:
        # The second terms keep rounding from counting, where there has been no spread.
        room = margin * np.nan_to_num(self.high - self.low) + 1e-6 * np.abs(self.high)
        worst, best = self.rewards
        worst -= margin * (best - worst) + 1e-6 * abs(worst)
        return type(self)(self.low - room, self.high + room, (worst, best))

    def holds(self, readings: Any) -> Any:
        """For NumPy and JAX alike."""
        return ((self.low <= readings) & (readings <= self.high)).all(-1)


@dataclass(frozen=True)
class Supervisor:
    """A `Behavior`. Without a candidate, the baseline acts alone."""

    layouts: Layouts
    signal: Excitation = NO_SIGNAL
    candidate: Behavior | None = None
    envelope: Envelope | None = None
    freedom: float = 1.0

    def __call__(self, seed: int, earlier: Earlier = ()) -> PolicyFunction:
        return _Episode(self, seed, earlier)


class _Episode:
    def __init__(self, supervisor: Supervisor, seed: int, earlier: Earlier) -> None:
        self._supervisor, (self._seen, self._taken) = supervisor, supervisor.layouts
        self._filter = self._taken.filter
        self._generator = np.random.default_rng(seeds.derive(seed, "supervisor"))
        self._candidate = supervisor.candidate and supervisor.candidate(seed, earlier)
        self._before: Any = earlier[-1][0] if earlier else None
        self._previous: Any = earlier[-1][1] if earlier else None
        self._rewards: deque[float] = deque(maxlen=WINDOW)
        self._signs = np.zeros(self._taken.reals)
        self._cycle = round(SIGNAL_BLOCK / supervisor.signal.duty_cycle)
        self._step = int(self._generator.integers(self._cycle))
        self._takeover_until = -1
        starts_up = not earlier and not (self._candidate and supervisor.freedom == 1)
        self._started_at = self._step + START_UP * starts_up

    def __call__(self, observation: Any, feedback: Feedback) -> Flagged:
        supervisor, self._step = self._supervisor, self._step + 1
        previous = self._previous if feedback.applied is None else feedback.applied
        self._rewards.extend([] if feedback.reward is None else [feedback.reward])
        if self._nears_limit(observation) or not self._within_envelope(observation):
            self._takeover_until = self._step + WINDOW
        upset = self._step < self._takeover_until
        started = self._step > self._started_at

        action, notes = np.array(feedback.controller, float), {BASELINE: 1.0}
        if self._candidate:  # It is asked at every step, so that its memory keeps up.
            wanted = np.asarray(self._candidate(observation, Feedback(applied=previous)))
        if self._candidate and started:
            action = action if upset else self._toward(action, wanted)
            notes = {FREEDOM: supervisor.freedom} | (notes | {TAKEOVER: 1.0} if upset else {})
        # The test signal is kept from the candidate, which in velocity form would add it up.
        self._before, self._previous = observation, self._filter(action, previous)
        excites = started and not upset and self._step % self._cycle < SIGNAL_BLOCK
        if supervisor.signal.amplitude and excites:
            action = self._excited(action, previous, observation)
            notes[TEST_SIGNAL] = supervisor.signal.amplitude
        return Flagged(action, notes)

    def _toward(self, action: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
        """A discrete action has no distance, so there the freedom is a share of the steps."""
        freedom, reals = self._supervisor.freedom, self._taken.reals
        near = wanted[:reals].clip(action[:reals] - 2 * freedom, action[:reals] + 2 * freedom)
        return np.append(near, (wanted if self._generator.random() < freedom else action)[reals:])

    def _excited(self, action: NDArray[Any], previous: Any, observation: Any) -> NDArray[Any]:
        """A pseudo-random binary signal. A discrete action instead changes a step late at times."""
        amplitude, reals = self._supervisor.signal.amplitude, self._taken.reals
        generator = self._generator
        if generator.random() < 1 / SIGNAL_HOLD or not self._signs.any():
            self._signs = generator.choice([-1.0, 1.0], reals)
        classes = action[reals:]
        if len(classes) and previous is not None and generator.random() < SIGNAL_HOLD * amplitude:
            held = np.cumsum([0, *self._taken.classes[:-1]]) + previous[reals:].astype(int)
            allowed = not self._taken.mask or self._filter.allowed(vector_of(observation))[held]
            classes = np.where(allowed, previous[reals:], classes)
        return np.append(action[:reals] + 2 * amplitude * self._signs, classes)

    def _nears_limit(self, observation: Any) -> bool:
        if not self._seen.limits:
            return False
        now = vector_of(observation)
        before = now if self._before is None else vector_of(self._before)
        low, high = self._seen.limit_arrays.at(now)
        soon = now + LOOKAHEAD * (now - before)
        return bool(((np.minimum(now, soon) < low) | (np.maximum(now, soon) > high)).any())

    def _within_envelope(self, observation: Any) -> bool:
        if (envelope := self._supervisor.envelope) is None:
            return True
        poor = len(self._rewards) == WINDOW and sum(self._rewards) / WINDOW < envelope.rewards[0]
        reals = self._seen.reals
        return not poor and (not reals or bool(envelope.holds(vector_of(observation)[:reals])))
