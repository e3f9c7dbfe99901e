"""The mode that scores the policy in the real env. A finished episode is never redone."""

import functools
import logging
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from simple_rl.envs.codec import Codecs
from simple_rl.envs.playing import Player, Steppable, play, random_player
from simple_rl.pipeline.mode import Mode, Span, Work
from simple_rl.pipeline.state import State
from simple_rl.policies import acting
from simple_rl.policies.distributions import Sampling
from simple_rl.process import seeds
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row

log = logging.getLogger(__name__)


class Evaluate(Mode):
    """Its local steps are episodes, which are counted apart and never trained on."""

    name, learns = "eval", False

    def steps(self, epoch: int) -> int:
        every = self.settings.eval.every
        due = epoch + 1 == self.settings.n_epochs or (every and (epoch + 1) % every == 0)
        return len(self._episodes(epoch)) if due else 0

    def work(self, state: State, span: Span) -> Work:
        scores = self._scores(span.epoch)
        left = [each for each in self._episodes(span.epoch) if each not in scores]
        now = span.last - len(left)
        yield state, max(now, span.now), {}
        jobs = [functools.partial(self._episode, state, span.epoch, *each) for each in left]
        assert self.run.envs is not None
        with closing(self.run.envs.run(jobs)) as stored:
            for _ in stored:
                now += 1
                yield state, max(now, span.now), {}

    def finish(self, state: State, span: Span) -> Row:
        settings, scores = self.settings.eval, self._scores(span.epoch)

        def returns(temperature: float, name: str = "return") -> list[Any]:
            return [scores[temperature, number].get(name) for number in range(settings.episodes)]

        row = {
            "return": float(np.mean(returns(settings.temperature))),
            "return_std": float(np.std(returns(settings.temperature))),
            "episodes": settings.episodes,
            "steps": sum(score["length"] for score in scores.values()),
            **{f"return_at_{t:g}": float(np.mean(returns(t))) for t in settings.other_temperatures},
        }
        if None not in (clipped := returns(settings.temperature, "clipped_return")):
            row["clipped_return"] = float(np.mean(clipped))
        if random := [score["return"] for (each, _), score in scores.items() if each is None]:
            row["random_return"] = float(np.mean(random))
        warn_of_cut(list(scores.values()), settings.max_steps)
        return row

    def distributions(self, state: State, span: Span) -> Arrays:
        scores, temperature = self._scores(span.epoch), self.settings.eval.temperature
        returns = [score["return"] for (each, _), score in scores.items() if each == temperature]
        return {"returns": np.array(returns)}

    def _episodes(self, epoch: int) -> list[tuple[float | None, int]]:
        """The temperature and the number of each. Random actions have no temperature."""
        settings = self.settings.eval
        temperatures = dict.fromkeys([settings.temperature, *settings.other_temperatures])
        counts: dict[float | None, int] = dict.fromkeys(temperatures, settings.episodes)
        if settings.episodes and epoch + 1 == self.settings.n_epochs:
            counts[None] = settings.random_episodes
        return [(each, number) for each, count in counts.items() for number in range(count)]

    def _scores(self, epoch: int) -> dict[tuple[float | None, int], Row]:
        scores = self.run.files.scores
        return {(x["temperature"], x["number"]): x for x in scores if x["epoch"] == epoch}

    def _episode(
        self, state: State, epoch: int, temperature: float | None, number: int, env: Steppable
    ) -> Iterator[None]:
        if temperature is None:
            player = random_player(self.run.codecs.layouts.action)
        else:
            player = acting.player(state.agent.policy, Sampling(temperature))
        seed = seeds.derive(self.settings.seed, "eval", epoch, number)
        name = f"evaluation episode {number} of epoch {epoch}"
        limit, clip = self.settings.eval.max_steps, self.settings.reward_clip
        result = score(env, self.run.codecs, player, seed, limit, name, clip)
        place = {"epoch": epoch, "temperature": temperature, "number": number}
        self.run.files.add_score(result | place)
        yield None


def score(
    env: Steppable,
    codecs: Codecs,
    player: Player,
    seed: int,
    limit: int,
    name: str,
    reward_clip: float | None = None,
) -> Row:
    result: Row = {"return": 0.0, "length": 0}
    for step in play(env, codecs, player, seed, limit, name):
        result["return"] += step.reward
        if reward_clip:
            clipped = min(max(step.reward, -reward_clip), reward_clip)
            result["clipped_return"] = result.get("clipped_return", 0.0) + clipped
        result["length"] += 1
        result["cut"] = not (step.terminated or step.truncated)
    return result


def warn_of_cut(scores: list[Row], limit: int) -> None:
    if cut := sum(score["cut"] for score in scores):
        log.warning(
            "%d of %d episodes had not ended at the cap of %d steps", cut, len(scores), limit
        )
