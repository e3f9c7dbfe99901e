"""The mode that scores the policy in the real env. A finished episode is never redone."""

import functools
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np

from simple_rl.core import seeds
from simple_rl.data.episodes import Step
from simple_rl.envs.stepping import Steppable, play, random_behavior
from simple_rl.policies import acting
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.policy import Policy
from simple_rl.run.collector import unfinished
from simple_rl.run.context import Run
from simple_rl.run.evaluation_plan import Plan, Planned
from simple_rl.run.mode import CollectorMode, Epoch, Span, Work
from simple_rl.run.state import State
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row

log = logging.getLogger(__name__)


class Evaluate(CollectorMode):
    """Its local steps are the planned episodes, of which it takes those that the budget allows."""

    name = "eval"

    def __init__(self, run: Run) -> None:
        self.run, self.settings, self._plan = run, run.settings, Plan(run, run.epoch.number)
        self._in_flight: dict[Planned, int] = {}  # The steps of the episodes under way.
        self._earlier = run.files.scored_steps - sum(
            x["length"] for x in self._plan.scores.values()
        )

    def steps(self, epoch: Epoch) -> int:
        plan = self._plan
        return len(plan.episodes) if plan.is_due and (plan.scores or plan.next()[0]) else 0

    def stored(self, epoch: int) -> int:
        return len(self._plan.scores)

    def progress(self, span: Span, step: int) -> tuple[int, int]:
        return self._steps_taken - self._earlier, self._most

    def work(self, state: State, span: Span) -> Work:
        envs, plan, counters = self.run.envs, self._plan, self.run.files.counters
        assert envs is not None
        streams, step = range(self.settings.real_streams), span.now
        goes_on = not plan.is_last and any(unfinished(self.run, plan.epoch, x) for x in streams)
        spare = envs.spare if goes_on else None
        episode = functools.partial(self._episode, state.agent.policy, goes_on and not spare)
        try:
            while (batch := plan.next())[0]:
                jobs = [functools.partial(episode, each, batch[1]) for each in batch[0]]
                with closing(envs.run(jobs, on=spare)) as scores:
                    for score in scores:
                        step = min(step + bool(score), span.last - 1)
                        counters.eval_steps = self._steps_taken
                        yield state, step, {}
        finally:
            counters.eval_steps = self._steps_taken

    def finish(self, state: State, span: Span) -> Row:
        settings = self.settings.eval
        ours = self._counted(settings.temperature)
        row = {
            "return": _mean(ours),
            "return_std": float(np.std([score["return"] for score in ours])),
            "episodes": len(ours),
            "steps": self.run.files.scored_steps - self._earlier,
        }
        others = {f"return_at_{each:g}": each for each in settings.other_temperatures}
        for name, temperature in (*others.items(), ("random_return", None)):
            if counted := self._counted(temperature):
                row[name] = _mean(counted)
        if all("clipped_return" in score for score in ours):
            row["clipped_return"] = _mean(ours, "clipped_return")
        warn_of_cut(ours)
        return row

    def distributions(self, state: State, span: Span) -> Arrays:
        ours = self._counted(self.settings.eval.temperature)
        return {"returns": np.array([score["return"] for score in ours])}

    @property
    def _steps_taken(self) -> int:
        return self.run.files.scored_steps + sum(self._in_flight.copy().values())

    @functools.cached_property
    def _most(self) -> int:
        plan, taken = self._plan, self.run.files.scored_steps - self._earlier
        return taken + min(max(plan.steps_left(), plan.next()[1]), len(plan.to_do) * plan.longest)

    def _counted(self, temperature: float | None) -> list[Row]:
        """An episode that was cut before the longest one's end says nothing of the mean."""
        scores = [score for (kind, _), score in self._plan.scores.items() if kind == temperature]
        longest = max((score["length"] for score in scores), default=0)
        return [score for score in scores if not score["cut"] or score["length"] == longest]

    def _episode(
        self, policy: Policy, cuts: bool, planned: Planned, cap: int, env: Steppable
    ) -> Iterator[Row | None]:
        """It `cuts` the unfinished episodes of collection, if it has to take their env."""
        (temperature, number), epoch = planned, self._plan.epoch
        behavior = random_behavior(policy.layout)
        if temperature is not None:
            behavior = acting.behavior(policy, Sampling(temperature))
        seed = seeds.derive(self.settings.seed, "eval", epoch, number)
        name = f"evaluation episode {number} of epoch {epoch}"
        notes = {"epoch": epoch, "temperature": temperature, "number": number, "cuts": cuts}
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
                self.run.files.add_score(score | notes)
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
