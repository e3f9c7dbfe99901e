"""The mode that gathers real steps. What it finishes goes straight to disk and is never redone."""

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from simple_rl.data.episodes import Episode, Place
from simple_rl.envs.codec import Codecs
from simple_rl.envs.instances import Instance
from simple_rl.envs.playing import Earlier, Player, begun, play_on, random_player, stepped
from simple_rl.pipeline.mode import Mode, Run, Span, Work
from simple_rl.pipeline.state import State
from simple_rl.policies import acting
from simple_rl.process import seeds
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row

log = logging.getLogger(__name__)
LONGEST_EPISODE = 10_000  # Under no time limit. It bounds what a resumed run has to repeat.


class Collect(Mode):
    """Its local steps are real steps."""

    name, learns = "collect", False

    def __init__(self, run: Run, player: Player | None = None) -> None:
        super().__init__(run)
        self._player, self._store = player, run.files.episodes

    def steps(self, epoch: int) -> int:
        return self.run.new_steps

    def work(self, state: State, span: Span) -> Work:
        player = self._player or self._choose_player(state, span.epoch)
        total, streams = span.last - span.first, self.settings.real_streams
        left = total - self._store.steps(span.epoch)
        jobs = []
        for stream in range(streams):
            done = sum(self._stored(span.epoch, stream))
            steps = min(max(len(range(stream, total, streams)) - done, 0), max(left, 0))
            left -= steps
            jobs.append(functools.partial(self._stream, player, span.epoch, stream, done + steps))
        now = span.first + self._store.steps(span.epoch)
        yield state, now, {}
        assert self.run.envs is not None
        with closing(self.run.envs.run(jobs)) as stored:
            for steps in stored:
                now += steps
                yield state, now, {}

    def finish(self, state: State, span: Span) -> Row:
        entries = self._store.entries(span.epoch).values()
        returns = self._store.returns(span.epoch)
        if not returns and span.epoch == 0 and not self.settings.continue_episodes:
            log.warning(
                "no episode ended in the epoch's %d steps: each is cut there, as by a time limit",
                span.last - span.first,
            )
        reward = sum(entry.total_reward for entry in entries) / (span.last - span.first)
        cut = sum(entry.steps for entry in entries if not entry.ended)
        cut *= not self.settings.continue_episodes
        row = {"episodes": len(returns), "steps_in_cut_episodes": cut, "reward_per_step": reward}
        if returns:
            row["return"] = float(np.mean(returns))
        if returns and (clip := self.settings.reward_clip):
            places = self._store.entries(span.epoch).items()
            ended = (self._store.whole(place) for place, entry in places if entry.ended)
            clipped = [x.arrays["rewards"].clip(-clip, clip).sum() for x in ended]
            row["clipped_return"] = float(np.mean(clipped))
        return row

    def distributions(self, state: State, span: Span) -> Arrays:
        rewards = [each.arrays["rewards"] for each in self._store.episodes(span.epoch)]
        returns = np.array(self._store.returns(span.epoch))
        return {"rewards": np.concatenate(rewards), "returns": returns}

    def _choose_player(self, state: State, epoch: int) -> Player:
        settings = self.settings
        first = epoch == 0 and not settings.cloning.steps and not settings.on_policy_in(epoch)
        if first or self._tries_luck(epoch):
            observation, action = self.run.codecs.layouts
            # Among discrete states nothing has inertia, and holding only narrows what is tried.
            moves = observation.reals or observation.frame
            return random_player(action, settings.longest_hold if moves else 1)
        policy = settings.learner.explorer(state.agent)
        return acting.player(policy, settings.collection_sampling, settings.noise_hold)

    def _tries_luck(self, epoch: int) -> bool:
        """A policy that has seen nothing pay has its blind spots, which chance does not share."""
        patience = self.settings.fruitless_steps
        if patience is None or epoch % 2 or not epoch:
            return False
        self.run.ingest(epoch - 1)  # A resumed run has not yet.
        return bool(self.run.buffer.evidence == 0 and self.run.replay.steps >= patience)

    def _stored(self, epoch: int, stream: int) -> list[int]:
        """The steps of each of a stream's episodes."""
        return [x.steps for at, x in self._store.entries(epoch).items() if at.stream == stream]

    def _stream(
        self, player: Player, epoch: int, stream: int, total: int, env: Instance
    ) -> Iterator[int]:
        """Yields the number of steps each time that it stores some."""
        stored = self._stored(epoch, stream)
        place, left = Place(epoch, stream, len(stored)), total - sum(stored)
        codecs, limit = self.run.codecs, sys.maxsize
        if self.settings.continue_episodes and not self.run.time_limit:
            limit = LONGEST_EPISODE
        while left:
            name, seed = str(place), seed_at(self.settings.seed, place)
            if so_far := self._taken_up(env, place, limit):
                observation, done = _observation(so_far, codecs, -1), so_far.steps
                earlier = _latest_steps(so_far, codecs, self.settings.policy.frames - 1)
            else:
                observation, done, earlier = begun(env, codecs, seed, name), 0, []
            choose = player(seeds.derive(seed, "actions"), earlier)
            steps = play_on(
                env, codecs, choose, observation, range(done, min(done + left, limit)), name
            )
            for piece in [list(steps)] if self.settings.env.repeatable else ([x] for x in steps):
                self._store.add(place, Episode.of(piece)._replace(continues=bool(so_far)))
                left -= len(piece)
                yield len(piece)
            env.stands_at, place = place, place._replace(number=place.number + 1)

    def _taken_up(self, env: Instance, place: Place, limit: int) -> Episode | None:
        """The episode that the last epoch left unfinished, with the env standing at its end."""
        if not self.settings.continue_episodes or place.number or not place.epoch:
            return None
        last = self._store.latest(place.epoch - 1, place.stream)
        if last is None or self._store.pieces(last)[last].ended:
            return None
        episode = self._store.whole(last)
        if episode.steps >= limit:
            return None
        if env.stands_at == last:
            return episode
        first = min(self._store.pieces(last))
        return (
            episode
            if self.settings.env.repeatable and self._retraced(env, episode, first)
            else None
        )

    def _retraced(self, env: Instance, episode: Episode, place: Place) -> bool:
        """An env's state cannot be saved, but its seed and the stored actions lead back to it."""
        codecs, name = self.run.codecs, f"the repeat of {place}"
        observation = begun(env, codecs, seed_at(self.settings.seed, place), name)
        for index in range(episode.steps + 1):
            stored = _observation(episode, codecs, index)
            if any((observation[part] != stored[part]).any() for part in stored):
                log.warning(
                    "the env did not repeat step %d of an unfinished episode, so that is cut. If "
                    "it never does, set Env.repeatable = False, which spares the attempt",
                    index,
                )
                return False
            if index < episode.steps:
                action = codecs.action.member(_action(episode, codecs, index))
                step = stepped(env, codecs, observation, action, f"{name}, step {index}")
                observation = step.next_observation
                self.run.repeated_steps[place.stream] += 1
        return True


def seed_at(seed: int, place: Place) -> int:
    return seeds.derive(seed, "collect", *place)


def _observation(episode: Episode, codecs: Codecs, index: int) -> Arrays:
    return {field.name: episode.arrays[field.name][index] for field in codecs.observation.fields}


def _action(episode: Episode, codecs: Codecs, index: int) -> Arrays:
    return {field.name: episode.arrays[field.name][index] for field in codecs.action.fields}


def _latest_steps(episode: Episode, codecs: Codecs, count: int) -> Earlier:
    return [
        (
            codecs.observation.encode_one(_observation(episode, codecs, index)),
            codecs.action.encode_one(_action(episode, codecs, index)),
        )
        for index in range(max(episode.steps - count, 0), episode.steps)
    ]
