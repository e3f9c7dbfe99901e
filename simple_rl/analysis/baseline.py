"""Findings on a run beside a baseline: what was gained, what learning cost, and the takeovers."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from simple_rl.analysis.comparison import Score, mean_return, reward_per_step
from simple_rl.analysis.findings import Finding, counted
from simple_rl.analysis.paired import Pairs
from simple_rl.data.episodes import BASELINE, TAKEOVER, TEST_SIGNAL
from simple_rl.data.store import EpisodeStore
from simple_rl.run.baseline import Baseline
from simple_rl.run.evaluation_plan import is_trip
from simple_rl.run.trials import Outcome, Standing, Trials
from simple_rl.storage.metrics import Row

KEEP = "Keep the baseline."
LISTED = 5  # Takeovers.


@dataclass(frozen=True)
class BaselineRecord:
    epochs: list[Outcome]
    standing: Standing
    cleared: bool
    scores: list[Row]  # Of the evaluation, in the order in which they were taken.
    quiet_reward: float | None  # For each step in which the baseline acted alone and undisturbed.
    takeovers: list[int]  # The real step at which each began.

    @classmethod
    def read(
        cls, store: EpisodeStore, epochs: int, settings: Baseline, scores: list[Row], cleared: bool
    ) -> Self:
        trials = Trials(store, settings)
        batches = list(store.batches(*range(epochs))) if epochs else []

        def flagged(name: str) -> np.ndarray:
            return np.concatenate([np.zeros(0, bool), *(x.note(name) > 0 for x in batches)])

        rewards = np.concatenate([[], *(x.arrays["rewards"] for x in batches)])
        quiet = rewards[flagged(BASELINE) & ~flagged(TAKEOVER) & ~flagged(TEST_SIGNAL)]
        began = np.flatnonzero(np.diff(flagged(TAKEOVER) * 1, prepend=0) > 0) + 1
        found = cleared, scores, float(quiet.mean()) if len(quiet) else None, began.tolist()
        return cls(trials.outcomes(epochs), trials.standing(epochs), *found)

    @property
    def pairs(self) -> Pairs:
        ours, theirs = (
            {x["number"]: _score(x) for x in self.scores if (x["temperature"] is None) == side}
            for side in (False, True)
        )
        both = sorted({*ours} & {*theirs})
        return Pairs([ours[n] for n in both], [theirs[n] for n in both])

    @property
    def reference(self) -> float | None:
        """The baseline's reward for each step: from its own episodes, if it had any."""
        theirs = [_score(x) for x in self.scores if x["temperature"] is None]
        return reward_per_step(theirs) if theirs else self.quiet_reward


def outcome(record: BaselineRecord) -> Finding:
    pairs, ours = record.pairs, [x for x in record.scores if x["temperature"] is not None]
    if cause := _unproven(record, ours):
        return Finding(
            "failed", f"{KEEP} The policy is not shown to beat it: {cause}.", "not shown"
        )
    low, high = pairs.interval
    figures = (
        f"over {counted(len(pairs.ours), 'pair')} of episodes it scores "
        f"{mean_return(pairs.ours):.4g}, and the baseline {mean_return(pairs.theirs):.4g}. The "
        f"gain in an episode is {np.mean(pairs.gains):.3g}"
    )
    figures += f" (90% interval: {low:.3g} to {high:.3g})." if np.isfinite(low) else "."
    if pairs.sign > 0:
        return Finding("better", f"The policy beats the baseline: {figures}", "better")
    if pairs.sign < 0:
        return Finding("failed", f"{KEEP} The policy is worse: {figures}", "worse")
    return Finding("failed", f"{KEEP} The policy is not shown to beat it: {figures}", "not shown")


def _unproven(record: BaselineRecord, ours: list[Row]) -> str | None:
    if record.standing.trips:
        return "an episode terminated while a candidate was on trial, so no other was tried"
    if any(x["takeover_steps"] for x in ours):
        return "the baseline had to take over during its evaluation"
    if any(map(is_trip, ours)) and not record.standing.routine_endings:
        return "an episode terminated during its evaluation"
    if record.pairs.ours:
        return None
    if not any(x.freedom for x in record.epochs):
        return "no candidate passed its screening in time for a trial"
    if not record.standing.proven:
        return "no trial at full freedom has gone well yet"
    return "it has not been evaluated" if record.cleared else "it did not pass its last screening"


def cost(record: BaselineRecord) -> list[Finding]:
    steps = sum(x.steps for x in record.epochs)
    if not steps or (reference := record.reference) is None:
        return []
    earned = sum(x.steps * x.reward for x in record.epochs) / steps
    terminations = sum(x.terminations for x in record.epochs)
    change = "cost" if earned < reference else "gained"
    text = (
        f"While it learned, the plant earned {earned:.4g} a step, against {reference:.4g} under "
        f"the baseline alone. So learning {change} about {abs(earned - reference) * steps:.3g} "
        f"over {counted(steps, 'step')}, with {counted(terminations, 'termination')}."
    )
    return [Finding("cost", text)]


def takeovers(record: BaselineRecord) -> list[Finding]:
    trials = [x for x in record.epochs if x.freedom]
    if not trials:
        return []
    text = f"Candidates were on trial for {counted(sum(x.steps for x in trials), 'step')}. "
    if not record.takeovers:
        return [Finding("takeovers", text + "The baseline never had to take over.")]
    listed = ", ".join(f"{x:,}" for x in record.takeovers[:LISTED])
    text += (
        f"The baseline took over {counted(len(record.takeovers), 'time')}, for "
        f"{counted(sum(x.takeover_steps for x in trials), 'step')} in all: at real step {listed}"
    )
    return [Finding("takeovers", text + (" and later." if record.takeovers[LISTED:] else "."))]


def _score(row: Row) -> Score:
    return Score(
        row["return"], row["length"], row["cut"], row["terminated"], np.array(row["rewards"])
    )
