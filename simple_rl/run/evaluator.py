"""The mode that scores the policy in the real env. A finished episode is never redone."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from simple_rl.core import seeds
from simple_rl.data.episodes import INFO, SUCCESS, TAKEOVER, Step
from simple_rl.envs.client import EnvClient
from simple_rl.envs.stepping import Steppable, play
from simple_rl.run import exploration
from simple_rl.run.collector import unfinished
from simple_rl.run.context import Run
from simple_rl.run.evaluation_plan import Planned, plan_of
from simple_rl.run.exploration import Snapshot
from simple_rl.run.mode import CollectorMode, Epoch, Span, Work
from simple_rl.run.state import State
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row

log = logging.getLogger(__name__)


class Evaluate(CollectorMode):
    """Its local steps are the planned episodes, of which it takes those that the budget allows."""

    name = "eval"

    def __init__(self, run: Run, snapshot: Snapshot, epoch: int) -> None:
        self.run, self.settings, self._snapshot = run, run.settings, snapshot
        self._plan, self._paired = plan_of(run, epoch), bool(run.settings.baseline.controller)
        self._in_flight: dict[Planned, int] = {}  # The steps of the episodes under way.
        self._earlier = run.files.scored_steps - sum(
            x["length"] for x in self._plan.scores.values()
        )

    def steps(self, epoch: Epoch) -> int:
        """Beside a baseline, a policy must have earned its evaluation."""
        plan = self._plan
        if not plan.is_due:
            return 0
        proven = self._paired and self.run.trials.standing(plan.epoch + 1).proven
        allowed = not self._paired or (proven and self._snapshot.cleared)
        return len(plan.episodes) if plan.scores or (allowed and plan.next()[0]) else 0

    def stored(self, epoch: int) -> int:
        return len(self._plan.scores)

    def progress(self, span: Span, step: int) -> tuple[int, int]:
        return self._steps_taken - self._earlier, self._most

    def work(self, state: State, span: Span) -> Work:
        envs, plan, counters = self.run.envs, self._plan, self.run.files.counters
        assert envs is not None
        streams, step = range(self.settings.real_streams), span.now
        goes_on = not plan.is_last and any(unfinished(self.run, plan.epoch, x) for x in streams)
        with ExitStack() as stack:
            stack.callback(lambda: setattr(counters, "eval_steps", self._steps_taken))
            if kwargs := self.settings.eval.kwargs:
                if plan.is_last:
                    envs.close_envs()
                spare: EnvClient | None = stack.enter_context(envs.variant(kwargs))
            else:
                spare = envs.spare if goes_on else None
            episode = functools.partial(self._episode, goes_on and not spare)
            while (batch := plan.next())[0]:
                jobs = [functools.partial(episode, each, batch[1]) for each in batch[0]]
                with closing(envs.run(jobs, on=spare)) as scores:
                    for score in scores:
                        step = min(step + bool(score), span.last - 1)
                        counters.eval_steps = self._steps_taken
                        yield state, step, {}

    def finish(self, state: State, span: Span) -> Row:
        settings = self.settings.eval
        ours = self._counted(settings.temperature)
        row = {
            "return": _mean(ours),
            "return_std": float(np.std([score["return"] for score in ours])),
            "episodes": len(ours),
            "steps": self.run.files.scored_steps - self._earlier,
        }
        others: dict[str, float | None] = {
            f"return_at_{each:g}": each for each in settings.other_temperatures
        }
        others["baseline_return" if self._paired else "random_return"] = None
        for name, temperature in others.items():
            if counted := self._counted(temperature):
                row[name] = _mean(counted)
        if all("clipped_return" in score for score in ours):
            row["clipped_return"] = _mean(ours, "clipped_return")
        warn_of_cut(ours)
        return row | info_of(ours)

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
        self, cuts: bool, planned: Planned, cap: int, env: Steppable
    ) -> Iterator[Row | None]:
        """It `cuts` the unfinished episodes of collection, if it has to take their env."""
        (temperature, number), epoch = planned, self._plan.epoch
        behavior = exploration.for_evaluation(self.run, self._snapshot, temperature)
        seed = seeds.derive(self.settings.seed, "eval", epoch, number)
        name = f"evaluation episode {number} of epoch {epoch}"
        notes = {"epoch": epoch, "temperature": temperature, "number": number, "cuts": cuts}
        score: Row = {}
        whole, self._in_flight[planned] = False, 0
        try:
            options = self.settings.eval.reset_options
            steps = play(env, self.run.codecs, behavior, seed, cap, name, options)
            for score in running_score(steps, self.settings.reward_clip, self._paired):
                self._in_flight[planned] = score["length"]
                if score["cut"] and score["length"] < cap:
                    yield None
            whole = True
        finally:
            if whole or (score and not self.settings.env.repeatable):
                self.run.files.add_score(score | notes)
                del self._in_flight[planned]
        yield score


def running_score(
    steps: Iterable[Step], reward_clip: float | None = None, paired: bool = False
) -> Iterator[Row]:
    """An episode's score after each of its steps. Under "info" are each number's sum and count."""
    score: Row = {"return": 0.0, "length": 0}
    score |= {"rewards": [], "takeover_steps": 0} if paired else {}
    for step in steps:
        if paired:
            score["rewards"].append(step.reward)
            score["takeover_steps"] += TAKEOVER in step.notes
        for name in (name for name in step.notes if name.startswith(INFO)):
            total, count = score.setdefault("info", {}).get(name, (0.0, 0))
            score["info"][name] = total + step.notes[name], count + 1
        if SUCCESS in step.notes:
            score["success"] = step.notes[SUCCESS]
        score["return"] += step.reward
        if reward_clip:
            clipped = min(max(step.reward, -reward_clip), reward_clip)
            score["clipped_return"] = score.get("clipped_return", 0.0) + clipped
        score["length"] += 1
        score["cut"] = not (step.terminated or step.truncated)
        score["terminated"] = step.terminated
        yield score


def info_of(scores: list[Row]) -> Row:
    """The mean over the steps of each number in the env's info, and the success rate."""
    sums: dict[str, Any] = defaultdict(float)
    for name, pair in (item for score in scores for item in score.get("info", {}).items()):
        sums[name] += np.array(pair)
    row = {name: float(total / count) for name, (total, count) in sorted(sums.items())}
    if any("success" in score for score in scores):
        row["success_rate"] = float(np.mean([score.get("success", 0) for score in scores]))
    return row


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
