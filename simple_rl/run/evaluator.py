"""The mode that scores the policy in the real env. A finished episode is never redone."""

import functools
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np

from simple_rl.core import seeds
from simple_rl.envs.stepping import Step, Steppable, play, random_behavior
from simple_rl.policies import acting
from simple_rl.policies.distributions import Sampling
from simple_rl.run import budget
from simple_rl.run.collector import Collect
from simple_rl.run.mode import RealMode, Run, Span, Work
from simple_rl.run.state import State
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row

log = logging.getLogger(__name__)


Planned = tuple[float | None, int]  # An episode's temperature, None for random actions, and number.
EPISODES = 10  # The most, unless `Eval.episodes` is set.
FIRST_EPISODES = 3  # Those of the policy that come before any other kind.


class Evaluate(RealMode):
    """Its local steps are the planned episodes, of which it takes those that the budget allows."""

    name = "eval"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._in_flight: dict[Planned, int] = {}  # The steps of the episodes under way.
        self._bound = min(self.settings.eval.max_steps, run.time_limit or sys.maxsize)
        self._taken, self._most = 0, 0  # Steps of this epoch, for its progress.

    def steps(self, epoch: int) -> int:
        every = self.settings.eval.every
        if self.run.envs is None or not (
            self._is_last(epoch) or (every and (epoch + 1) % every == 0)
        ):
            return 0
        return len(self._planned(epoch)) if self._scores(epoch) or self._next(epoch)[0] else 0

    def stored(self, epoch: int) -> int:
        return len(self._scores(epoch))

    def most_steps(self) -> int:
        """That evaluation may still take, in the rest of the run."""
        every, last = self.settings.eval.every, self.settings.n_epochs - 1
        early = range(every - 1, last, every) if every else []
        due = sum(epoch >= self.run.files.counters.epoch for epoch in early)
        episodes = due * len(self._planned(last - 1)) + len(self._to_do(last))
        left = self._left(last)
        if not self._scores(last):
            left = max(
                left, min(self._left(last, first=True), self._bound + max(left, 0) * bool(due))
            )
        return max(min(left, episodes * self._bound), 0)

    def progress(self, span: Span, step: int) -> tuple[int, int]:
        if not self._most:
            self._taken = sum(score["length"] for score in self._scores(span.epoch).values())
            left = max(self._left(span.epoch), self._next(span.epoch)[1])
            self._most = self._taken + min(left, len(self._to_do(span.epoch)) * self._bound)
        return self._taken + sum(self._in_flight.copy().values()), self._most

    def work(self, state: State, span: Span) -> Work:
        envs, files, step = self.run.envs, self.run.files, span.now
        assert envs is not None
        collect, streams = Collect(self.run), range(self.settings.real_streams)
        goes_on = not self._is_last(span.epoch) and any(
            collect.unfinished(span.epoch, stream) for stream in streams
        )
        spare = envs.spare if goes_on else None
        scored = files.scored_steps
        try:
            while (batch := self._next(span.epoch))[0]:
                episode = functools.partial(self._episode, state, span.epoch, goes_on and not spare)
                jobs = [functools.partial(episode, each, batch[1]) for each in batch[0]]
                with closing(envs.run(jobs, on=spare)) as scores:
                    for score in scores:
                        if score:
                            scored, self._taken = (
                                scored + score["length"],
                                self._taken + score["length"],
                            )
                            step = min(step + 1, span.last - 1)
                        files.counters.eval_steps = scored + sum(self._in_flight.copy().values())
                        yield state, step, {}
        finally:
            files.counters.eval_steps = files.scored_steps + sum(self._in_flight.values())
        yield state, span.last, {}
        self._most = 0

    def finish(self, state: State, span: Span) -> Row:
        settings, scores = self.settings.eval, self._scores(span.epoch)
        ours = self._counted(span.epoch, settings.temperature)
        row = {
            "return": _mean(ours),
            "return_std": float(np.std([score["return"] for score in ours])),
            "episodes": len(ours),
            "steps": sum(score["length"] for score in scores.values()),
        }
        others = {f"return_at_{each:g}": each for each in settings.other_temperatures}
        for name, temperature in (*others.items(), ("random_return", None)):
            if counted := self._counted(span.epoch, temperature):
                row[name] = _mean(counted)
        if all("clipped_return" in score for score in ours):
            row["clipped_return"] = _mean(ours, "clipped_return")
        warn_of_cut(ours)
        return row

    def distributions(self, state: State, span: Span) -> Arrays:
        ours = self._counted(span.epoch, self.settings.eval.temperature)
        return {"returns": np.array([score["return"] for score in ours])}

    def _is_last(self, epoch: int) -> bool:
        return epoch + 1 == self.settings.n_epochs

    def _planned(self, epoch: int) -> list[Planned]:
        """In the order in which the budget is spent. A real system is spared random actions."""
        settings = self.settings.eval
        count = EPISODES if settings.episodes is None else settings.episodes
        temperatures = dict.fromkeys([settings.temperature, *settings.other_temperatures])
        planned: list[Planned] = [(each, n) for each in temperatures for n in range(count)]
        if count and self._is_last(epoch) and self.settings.env.repeatable:
            early = min(count, FIRST_EPISODES)
            planned[early:early] = [(None, n) for n in range(settings.random_episodes)]
        return planned

    def _scores(self, epoch: int) -> dict[Planned, Row]:
        scores = self.run.files.scores
        return {(x["temperature"], x["number"]): x for x in scores if x["epoch"] == epoch}

    def _to_do(self, epoch: int) -> list[Planned]:
        scores = self._scores(epoch)
        return [each for each in self._planned(epoch) if each not in scores]

    def _counted(self, epoch: int, temperature: float | None) -> list[Row]:
        """An episode that was cut before the longest one's end says nothing of the mean."""
        scores = [
            x
            for (each, _), x in sorted(self._scores(epoch).items(), key=lambda x: x[0][1])
            if each == temperature
        ]
        longest = max((score["length"] for score in scores), default=0)
        return [score for score in scores if not score["cut"] or score["length"] == longest]

    def _left(self, epoch: int, first: bool = False) -> int:
        """Before the last epoch, evaluation gets half of the share of the steps taken so far."""
        files, settings = self.run.files, self.settings
        spent = (
            sum(x["length"] for x in files.scores)
            if settings.env.repeatable
            else files.scored_steps
        )
        left = budget.for_evaluation(settings, files.counters, spent, first)
        if self._is_last(epoch) or left == sys.maxsize:
            return left
        return min(left, (self.run.earlier_steps + self.run.new_steps) // 8 - spent)

    def _next(self, epoch: int) -> tuple[list[Planned], int]:
        """The episodes that can be taken now, side by side, and the cap on each."""
        to_do, scores, cap = self._to_do(epoch), self._scores(epoch), self.settings.eval.max_steps
        left = self._left(epoch)
        if left >= self._bound:
            return to_do[: left // self._bound], min(cap, left)
        if self._is_last(epoch) and not scores:
            left = self._left(epoch, first=True)
            return to_do[: left > 0], min(cap, left)
        fitting = [each for each in to_do if left >= self._expected_length(epoch, each[0])]
        return fitting[:1], min(cap, left)

    def _expected_length(self, epoch: int, temperature: float | None) -> int:
        """The longest of its kind in this evaluation, or of any kind, or of the epoch before."""
        scores, store = self._scores(epoch), self.run.files.episodes
        alike = [x["length"] for (each, _), x in scores.items() if each == temperature]
        ended = [
            place for place, entry in store.entries(epoch - 1).items() if entry.ended and epoch
        ]
        collected = [sum(x.steps for x in store.pieces(place).values()) for place in ended]
        return int(
            max(alike or [x["length"] for x in scores.values()] or collected or [self._bound])
        )

    def _episode(
        self, state: State, epoch: int, cuts: bool, planned: Planned, cap: int, env: Steppable
    ) -> Iterator[Row | None]:
        """It `cuts` the unfinished episodes of collection, if it has to take their env."""
        temperature, number = planned
        if temperature is None:
            behavior = random_behavior(self.run.codecs.layouts.action)
        else:
            behavior = acting.behavior(state.agent.policy, Sampling(temperature))
        seed = seeds.derive(self.settings.seed, "eval", epoch, number)
        name = f"evaluation episode {number} of epoch {epoch}"
        place = {"epoch": epoch, "temperature": temperature, "number": number}
        place |= {"cuts": True} if cuts else {}
        score: Row = {}
        whole, self._in_flight[planned] = False, 0
        try:
            steps = play(env, self.run.codecs, behavior, seed, cap, name)
            for score in running_score(steps, self.settings.reward_clip):
                self._in_flight[planned] = score["length"]
                if score["cut"] and score["length"] < cap:
                    yield None
            whole = True
        finally:
            if whole or (score and not self.settings.env.repeatable):
                self.run.files.add_score(score | place)
                del self._in_flight[planned]
        yield score


def running_score(steps: Iterable[Step], reward_clip: float | None = None) -> Iterator[Row]:
    """An episode's score after each of its steps."""
    score: Row = {"return": 0.0, "length": 0}
    for step in steps:
        score["return"] += step.reward
        if reward_clip:
            clipped = min(max(step.reward, -reward_clip), reward_clip)
            score["clipped_return"] = score.get("clipped_return", 0.0) + clipped
        score["length"] += 1
        score["cut"] = not (step.terminated or step.truncated)
        score["terminated"] = step.terminated
        yield score


def _mean(scores: list[Row], name: str = "return") -> float:
    return float(np.mean([score[name] for score in scores]))


def warn_of_cut(scores: list[Row]) -> None:
    if cut := [score["length"] for score in scores if score["cut"]]:
        log.warning(
            "%d of %d episodes had not ended at the cap of %d steps",
            len(cut),
            len(scores),
            max(cut),
        )
