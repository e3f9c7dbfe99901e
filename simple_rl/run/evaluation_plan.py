"""Which evaluation episodes an epoch takes, as far as the budget of real steps allows."""

import sys
from dataclasses import dataclass

from simple_rl.run import budget
from simple_rl.run.context import Run
from simple_rl.storage.metrics import Row

Planned = tuple[float | None, int]  # An episode's temperature, None for the reference, and number.
EPISODES = 10  # The most, unless `Eval.episodes` is set.
FIRST_EPISODES = 3  # Those of the policy that come before any other kind.
LEAST_PAIRS = 4, 2  # Episodes are cut so that these fit: if none has ever ended, and otherwise.


@dataclass(frozen=True)
class Plan:
    run: Run
    epoch: int

    @property
    def is_last(self) -> bool:
        return self.epoch + 1 == self.run.settings.n_epochs

    @property
    def is_due(self) -> bool:
        every = None if self.run.settings.counts_every_step else self.run.settings.eval.every
        return bool(self.run.envs and (self.is_last or (every and (self.epoch + 1) % every == 0)))

    @property
    def longest(self) -> int:
        return min(self.run.settings.eval.max_steps, self.run.time_limit or sys.maxsize)

    @property
    def episodes(self) -> list[Planned]:
        """In the order in which the budget is spent. A real system is spared random actions."""
        settings = self.run.settings.eval
        count = EPISODES if settings.episodes is None else settings.episodes
        temperatures = dict.fromkeys([settings.temperature, *settings.other_temperatures])
        planned: list[Planned] = [(each, n) for each in temperatures for n in range(count)]
        if count and self.is_last and self.run.settings.env.repeatable:
            early = min(count, FIRST_EPISODES)
            planned[early:early] = [(None, n) for n in range(settings.random_episodes)]
        return planned

    @property
    def scores(self) -> dict[Planned, Row]:
        scores = sorted(self.run.files.scores, key=lambda score: score["number"])
        return {(x["temperature"], x["number"]): x for x in scores if x["epoch"] == self.epoch}

    @property
    def to_do(self) -> list[Planned]:
        scores = self.scores
        return [each for each in self.episodes if each not in scores]

    def steps_left(self, first: bool = False) -> int:
        """Before the last epoch, evaluation gets half of the share of the steps taken so far."""
        files, settings, now = self.run.files, self.run.settings, self.run.epoch
        current = sum(score["length"] for score in files.scores)
        spent = current if settings.env.repeatable else files.scored_steps
        left = budget.for_evaluation(settings, files.counters, spent, first)
        if self.is_last or left == sys.maxsize:
            return left
        return min(left, (now.earlier_steps + now.new_steps) // 8 - spent)

    def next(self) -> tuple[list[Planned], int]:
        """The episodes that can be taken now, side by side, and the cap on each."""
        left = self.steps_left()
        if left >= self.longest:
            fitting = self.to_do[: left // self.longest]
        elif self.is_last and not self.scores:
            left = self.steps_left(first=True)
            fitting = self.to_do[: left > 0]
        else:
            fitting = [each for each in self.to_do if left >= self._expected_length(each[0])][:1]
        return fitting, min(self.run.settings.eval.max_steps, left)

    def _expected_length(self, temperature: float | None) -> int:
        """The longest of its kind in this evaluation, or of any kind, or of the epoch before."""
        scores, store = self.scores, self.run.files.episodes
        alike = [score["length"] for (kind, _), score in scores.items() if kind == temperature]
        collected = [store.length(id) for id in store.ended(self.epoch - 1) if self.epoch]
        return max(alike or [x["length"] for x in scores.values()] or collected or [self.longest])


class PairedPlan(Plan):
    """Beside a baseline: pairs of episodes with one seed each, in the order A B, B A, A B.

    That cancels what the seed decides, and any steady drift. A takeover or a trip ends it. On a
    simulator nothing drifts, so the baseline goes first, and a seed that trips it is passed over.
    """

    @property
    def episodes(self) -> list[Planned]:
        settings = self.run.settings.eval
        count = EPISODES if settings.episodes is None else settings.episodes
        sides = None, settings.temperature
        drifts = not self.run.settings.env.repeatable
        return [(side, n) for n in range(count) for side in sides[:: -1 if drifts and n % 2 else 1]]

    @property
    def to_do(self) -> list[Planned]:
        scores, to_do = self.scores, super().to_do
        doomed = {n for (side, n), x in scores.items() if side is None and self._tripped(x)}
        rest = [(side, n) for side, n in to_do if n not in doomed]
        is_scored = any(side is not None for side, _ in scores)  # The policy needs one episode.
        can_skip = is_scored or (rest and self.steps_left() >= 2 * self.longest)
        return rest if self.run.settings.env.repeatable and can_skip else to_do

    def next(self) -> tuple[list[Planned], int]:
        run, scores, left = self.run, self.scores, self.steps_left()
        store = run.files.episodes
        lengths = [
            store.length(id) for epoch in store.epochs if epoch >= 0 for id in store.ended(epoch)
        ]
        budget = left + sum(score["length"] for score in scores.values())
        cap = min(self.longest, budget // (2 * LEAST_PAIRS[bool(lengths)]))
        expected = min(max([*lengths, *(x["length"] for x in scores.values())], default=cap), cap)
        begun = {number for _, number in scores}
        needed = 1 if any(number in begun for _, number in self.to_do) else 2 * expected
        return self.to_do[: cap > 0 and left >= needed and not self._stopped], min(cap, left)

    @property
    def _stopped(self) -> bool:
        ours = [score for (side, _), score in self.scores.items() if side is not None]
        return any(x["takeover_steps"] or self._tripped(x) for x in ours)

    def _tripped(self, score: Row) -> bool:
        return is_trip(score) and not self.run.trials.standing(self.epoch + 1).routine_endings


def is_trip(score: Row) -> bool:
    return bool(score["terminated"] and not score.get("success"))


def plan_of(run: Run, epoch: int) -> Plan:
    return (PairedPlan if run.settings.baseline.controller else Plan)(run, epoch)


def most_steps(run: Run) -> int:
    """That evaluation may still take, in the rest of the run."""
    last = plan_of(run, run.settings.n_epochs - 1)
    earlier = sum(Plan(run, epoch).is_due for epoch in range(run.epoch.number, last.epoch))
    episodes = earlier * len(Plan(run, last.epoch - 1).episodes) + len(last.to_do)
    left = last.steps_left()
    if not last.scores:
        first = min(last.steps_left(first=True), last.longest + max(left, 0) * bool(earlier))
        left = max(left, first)
    return max(min(left, episodes * last.longest), 0)
