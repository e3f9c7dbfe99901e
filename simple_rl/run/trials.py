"""How a candidate earns the plant. All of it follows from the stored steps, epoch by epoch.

A trial is an epoch in which a candidate acts. Its freedom doubles after one that earned no less
than the baseline does, and halves after one that earned less. A trip ends all trials.
"""

from typing import NamedTuple, Self

import numpy as np

from simple_rl.data.episodes import FREEDOM, TAKEOVER, TEST_SIGNAL
from simple_rl.data.store import EpisodeId, EpisodeStore, Segment
from simple_rl.run.baseline import Baseline
from simple_rl.run.supervisor import Excitation

FIRST_FREEDOM = 1 / 8
# The test signal is on so seldom that it costs this share of the reward. For the same cost, a
# rare signal tells a model more than a faint one.
SIGNAL_COST, DUTY_CYCLES = 0.04, (1 / 12, 1 / 2)
# Terminations are no trips if the baseline alone has had so many, and in half of its episodes.
ROUTINE_ENDINGS = 3


class Outcome(NamedTuple):
    """Of one epoch."""

    steps: int
    reward: float  # For each step.
    freedom: float  # 0 where the baseline acted alone.
    takeover_steps: int
    terminations: int  # But for those that the env calls a success.
    trips: int  # Those of them that followed a candidate's action or the test signal.
    episodes: int  # That ended.
    signal_cost: float | None  # The share of the reward lost while the test signal was on.

    @classmethod
    def of(cls, store: EpisodeStore, epoch: int) -> Self:
        notes, segments = store.notes(epoch), store.index(epoch).values()
        steps, reward = sum(x.steps for x in segments), sum(x.total_reward for x in segments)
        excited, cost = notes[TEST_SIGNAL], None
        if 0 < excited.steps < steps:
            quiet = (reward - excited.reward) / (steps - excited.steps)
            cost = (quiet - excited.reward / excited.steps) / (abs(quiet) or 1)
        freedom = notes[FREEDOM].total / max(notes[FREEDOM].steps, 1)
        ends = sum(map(_failed, segments)), sum(map(_tripped, segments)), len(store.ended(epoch))
        return cls(steps, reward / max(steps, 1), freedom, notes[TAKEOVER].steps, *ends, cost)


def _failed(segment: Segment) -> bool:
    return segment.terminated and segment.success != 1


def _tripped(segment: Segment) -> bool:
    return _failed(segment) and bool(segment.continues or {FREEDOM, TEST_SIGNAL} & {*segment.notes})


class Standing(NamedTuple):
    """After some epochs."""

    freedom: float  # Of the next trial.
    signal: Excitation
    trips: int
    proven: bool  # Whether a trial at full freedom has gone well, and none has tripped.
    routine_endings: bool

    @classmethod
    def after(cls, outcomes: list[Outcome], settings: Baseline) -> Self:
        freedom, share, trips, proven = FIRST_FREEDOM, 1.0, 0, False
        alone: list[Outcome] = []
        routine = False
        for outcome in outcomes:
            alone += [outcome] * (not outcome.freedom)
            usual = max(ROUTINE_ENDINGS, sum(x.episodes for x in alone) / 2)
            routine = sum(x.terminations for x in alone) >= usual
            if outcome.trips and not routine:
                share /= 2
            if not outcome.freedom:
                continue
            trips += 0 if routine else outcome.trips
            if _worse(outcome, alone):
                freedom = max(outcome.freedom / 2, FIRST_FREEDOM)
            elif outcome.takeover_steps < outcome.steps / 2:  # Or it shows little of the candidate.
                freedom, proven = min(2 * outcome.freedom, 1), proven or outcome.freedom == 1
        costs = [x.signal_cost for x in outcomes if x.signal_cost is not None]
        duty = np.clip(SIGNAL_COST / np.maximum(np.mean(costs or 0), SIGNAL_COST), *DUTY_CYCLES)
        signal = Excitation(share * settings.test_signal * (not trips), float(duty))
        return cls(freedom * (not trips), signal, trips, proven and not trips, routine)


def _worse(trial: Outcome, alone: list[Outcome]) -> bool:
    """By more than twice the spread of the baseline's own epochs, in reward or in terminations."""
    rewards = [x.reward for x in alone]
    spread = np.std(rewards, ddof=1) if len(rewards) > 1 else 0.0
    usual = trial.steps * sum(x.terminations for x in alone) / sum(x.steps for x in alone)
    floor = np.mean(rewards) - 2 * spread - 1e-6 * abs(rewards[0])
    return bool(trial.reward < floor or trial.trips > usual + 2 * np.sqrt(usual))


class Trials:
    """It reads each finished epoch once."""

    def __init__(self, store: EpisodeStore, settings: Baseline) -> None:
        self._store, self._settings = store, settings
        self._outcomes: list[Outcome] = []

    def outcomes(self, epochs: int) -> list[Outcome]:
        known = len(self._outcomes)
        self._outcomes[known:] = [Outcome.of(self._store, each) for each in range(known, epochs)]
        return self._outcomes[:epochs]

    def standing(self, epochs: int) -> Standing:
        return Standing.after(self.outcomes(epochs), self._settings)

    def tripped_before(self, id: EpisodeId) -> bool:
        """In this very epoch. Only its own stream counts, since the others keep their own pace."""
        earlier = [x for at, x in self._store.index(id.epoch, id.stream).items() if at < id]
        return any(map(_tripped, earlier)) and not self.standing(id.epoch).routine_endings
