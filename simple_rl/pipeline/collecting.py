"""The mode that gathers real steps. What it finishes goes straight to disk and is never redone."""

import functools
import logging
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from simple_rl.data.episodes import Episode, Place
from simple_rl.envs.playing import Player, Steppable, play, random_player
from simple_rl.pipeline.mode import Mode, Run, Span, Work
from simple_rl.pipeline.state import State
from simple_rl.policies import acting
from simple_rl.process import seeds
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row

log = logging.getLogger(__name__)


class Collect(Mode):
    """Its local steps are real steps."""

    name, learns = "collect", False

    def __init__(self, run: Run, player: Player | None = None) -> None:
        super().__init__(run)
        self._player, self._store = player, run.files.episodes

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
        assert self.run.envs is not None
        with closing(self.run.envs.run(jobs)) as stored:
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
        if returns:
            row["return"] = float(np.mean(returns))
        if returns and (clip := self.settings.reward_clip):
            ended = (x for x in self._store.episodes(span.epoch) if x.terminated or x.truncated)
            clipped = [x.arrays["rewards"].clip(-clip, clip).sum() for x in ended]
            row["clipped_return"] = float(np.mean(clipped))
        return row

    def distributions(self, state: State, span: Span) -> Arrays:
        episodes = list(self._store.episodes(span.epoch))
        returns = [x.arrays["rewards"].sum() for x in episodes if x.terminated or x.truncated]
        rewards = np.concatenate([each.arrays["rewards"] for each in episodes])
        return {"rewards": rewards, "returns": np.array(returns)}

    def _choose_player(self, state: State, epoch: int) -> Player:
        settings = self.settings
        if epoch == 0 and not settings.cloning.steps and not settings.on_policy_in(epoch):
            observation, action = self.run.codecs.layouts
            # Among discrete states nothing has inertia, and holding only narrows what is tried.
            moves = observation.reals or observation.frame
            return random_player(action, settings.longest_hold if moves else 1)
        return acting.player(state.agent.policy, settings.collection_sampling)

    def _stream(self, player: Player, place: Place, left: int, env: Steppable) -> Iterator[int]:
        """Yields the number of steps each time that it stores some."""
        while left:
            name = f"episode {place.number} of epoch {place.epoch}, stream {place.stream}"
            seed = seeds.derive(self.settings.seed, "collect", *place)
            steps = play(env, self.run.codecs, player, seed, left, name)
            for piece in [list(steps)] if self.settings.env.repeatable else ([x] for x in steps):
                self._store.add(place, Episode.of(piece))
                left -= len(piece)
                yield len(piece)
            place = place._replace(number=place.number + 1)
