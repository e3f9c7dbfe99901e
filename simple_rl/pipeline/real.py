"""The modes that step the real env. What they finish goes straight to disk and is never redone."""

import functools
import logging
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from simple_rl.data.episodes import Episode, Place
from simple_rl.envs.codec import Codecs
from simple_rl.envs.playing import Player, Steppable, play, random_player
from simple_rl.pipeline.mode import Context, Mode, Span, Work
from simple_rl.pipeline.state import State
from simple_rl.policies.distributions import Sampling
from simple_rl.process import seeds
from simple_rl.storage.archive import Archive
from simple_rl.storage.metrics import Row

log = logging.getLogger(__name__)


class Collect(Mode):
    """Its local steps are real steps."""

    name, learns = "collect", False

    def __init__(self, context: Context, player: Player | None = None) -> None:
        super().__init__(context)
        self._player, self._store = player, context.journal.store

    def steps(self, epoch: int) -> int:
        return self.settings.real_steps_per_epoch

    def work(self, state: State, span: Span) -> Work:
        player = self._player or self._choose_player(state, span.epoch)
        total, streams = span.last - span.first, self.settings.real_streams
        left = total - self._store.steps(span.epoch)
        jobs = []
        for stream in range(streams):
            done = [
                e.steps for at, e in self._store.entries(span.epoch).items() if at.stream == stream
            ]
            steps = min(max(len(range(stream, total, streams)) - sum(done), 0), max(left, 0))
            left -= steps
            place = Place(span.epoch, stream, len(done))
            jobs.append(functools.partial(self._stream, player, place, steps))
        now = span.first + self._store.steps(span.epoch)
        yield state, now, {}
        with closing(self.context.envs.run(jobs)) as stored:
            for steps in stored:
                now += steps
                yield state, now, {}

    def finish(self, state: State, span: Span) -> Row:
        entries = self._store.entries(span.epoch).values()
        returns = [entry.total_reward for entry in entries if entry.ended]
        if not returns and span.epoch == 0:
            log.warning(
                "no episode ended in the epoch's %d steps: each is cut there, as by a time limit",
                span.last - span.first,
            )
        reward = sum(entry.total_reward for entry in entries) / (span.last - span.first)
        cut = sum(entry.steps for entry in entries if not entry.ended)
        row = {"episodes": len(returns), "steps_in_cut_episodes": cut, "reward_per_step": reward}
        return row | ({"return": float(np.mean(returns))} if returns else {})

    def _choose_player(self, state: State, epoch: int) -> Player:
        settings = self.settings
        if epoch == 0 and not settings.cloning.steps and not settings.learns_from_real(epoch):
            observation, action = self.context.codecs.layouts
            # Among discrete states nothing has inertia, and holding only narrows what is tried.
            moves = observation.reals or observation.frame
            return random_player(action, settings.longest_hold if moves else 1)
        return self.context.actor.player(state.agent.policy, settings.collection_sampling)

    def _stream(self, player: Player, place: Place, left: int, env: Steppable) -> Iterator[int]:
        """Yields the number of steps each time that it stores some."""
        while left:
            name = f"episode {place.number} of epoch {place.epoch}, stream {place.stream}"
            seed = seeds.derive(self.settings.seed, "collect", *place)
            steps = play(env, self.context.codecs, player, seed, left, name)
            for piece in [list(steps)] if self.settings.env.repeatable else ([x] for x in steps):
                self._store.add(place, Episode.of(piece))
                left -= len(piece)
                yield len(piece)
            place = place._replace(number=place.number + 1)


class Evaluate(Mode):
    """Its local steps are episodes, which are counted apart and never trained on."""

    name, learns = "eval", False

    def steps(self, epoch: int) -> int:
        every = self.settings.eval.every
        due = epoch + 1 == self.settings.n_epochs or (every and (epoch + 1) % every == 0)
        return len(self._episodes()) if due else 0

    def work(self, state: State, span: Span) -> Work:
        scores = self._scores(span.epoch)
        left = [each for each in self._episodes() if each not in scores]
        now = span.last - len(left)
        yield state, max(now, span.now), {}
        jobs = [functools.partial(self._episode, state, span.epoch, *each) for each in left]
        with closing(self.context.envs.run(jobs)) as stored:
            for _ in stored:
                now += 1
                yield state, max(now, span.now), {}

    def finish(self, state: State, span: Span) -> Row:
        settings, journal = self.settings.eval, self.context.journal
        scores = self._scores(span.epoch)

        def returns(temperature: float) -> list[float]:
            return [scores[temperature, number]["return"] for number in range(settings.episodes)]

        mean = float(np.mean(returns(settings.temperature)))
        row = {
            "return": mean,
            "return_std": float(np.std(returns(settings.temperature))),
            "episodes": settings.episodes,
            "steps": sum(score["length"] for score in scores.values()),
            **{f"return_at_{t:g}": float(np.mean(returns(t))) for t in settings.other_temperatures},
        }
        warn_of_cut(list(scores.values()), settings.max_steps)
        ledger = journal.ledger
        ledger.eval_return = mean
        ledger.eval_steps = sum(score["length"] for score in journal.scores)
        if ledger.best_return is None or mean >= ledger.best_return:
            ledger.best_return = mean
            journal.export(state, best=True)
        return row

    def _episodes(self) -> list[tuple[float, int]]:
        settings = self.settings.eval
        temperatures = dict.fromkeys([settings.temperature, *settings.other_temperatures])
        return [(each, number) for each in temperatures for number in range(settings.episodes)]

    def _scores(self, epoch: int) -> dict[tuple[float, int], Row]:
        scores = self.context.journal.scores
        return {(x["temperature"], x["number"]): x for x in scores if x["epoch"] == epoch}

    def _episode(
        self, state: State, epoch: int, temperature: float, number: int, env: Steppable
    ) -> Iterator[None]:
        context = self.context
        player = context.actor.player(state.agent.policy, Sampling(temperature))
        seed = seeds.derive(self.settings.seed, "eval", epoch, number)
        name = f"evaluation episode {number} of epoch {epoch}"
        result = score(env, context.codecs, player, seed, self.settings.eval.max_steps, name)
        result |= {"epoch": epoch, "temperature": temperature, "number": number}
        context.journal.evaluations.append(Archive({}, result))
        context.journal.scores.append(result)
        yield None


def score(env: Steppable, codecs: Codecs, player: Player, seed: int, limit: int, name: str) -> Row:
    result: Row = {"return": 0.0, "length": 0}
    for step in play(env, codecs, player, seed, limit, name):
        result["return"] += step.reward
        result["length"] += 1
        result["cut"] = not (step.terminated or step.truncated)
    return result


def warn_of_cut(scores: list[Row], limit: int) -> None:
    if cut := sum(score["cut"] for score in scores):
        log.warning(
            "%d of %d episodes had not ended at the cap of %d steps", cut, len(scores), limit
        )
