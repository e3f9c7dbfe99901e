"""The mode that gathers real steps. What it finishes goes straight to disk and is never redone."""

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from simple_rl.core import seeds
from simple_rl.core.errors import Error, Interrupted, Refused
from simple_rl.data.episodes import Episode, EpisodeId
from simple_rl.envs import determinism
from simple_rl.envs.client import EnvClient
from simple_rl.envs.determinism import Difference
from simple_rl.envs.stepping import BadValue, Behavior, Step, begun, play_on, random_behavior
from simple_rl.policies import acting
from simple_rl.run.mode import RealMode, Run, Span, Work
from simple_rl.run.state import State
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row

log = logging.getLogger(__name__)
LONGEST_EPISODE = 10_000  # Under no time limit. It bounds what a resumed run has to repeat.


class Collect(RealMode):
    """Its local steps are real steps."""

    name = "collect"

    def __init__(self, run: Run, behavior: Behavior | None = None) -> None:
        super().__init__(run)
        self._behavior, self._store = behavior, run.files.episodes

    def steps(self, epoch: int) -> int:
        return self.run.new_steps

    def stored(self, epoch: int) -> int:
        return self._store.steps(epoch)

    def work(self, state: State, span: Span) -> Work:
        behavior = self._behavior or self._choose_player(state, span.epoch)
        total, streams = span.last - span.first, self.settings.real_streams
        left, jobs = total - self.stored(span.epoch), []
        done = [sum(self._lengths(span.epoch, stream)) for stream in range(streams)]
        elsewhere = self.stored(span.epoch) - sum(done)  # In streams that the run no longer has.
        for stream, taken in enumerate(done):
            steps = min(max(len(range(stream, total, streams)) - taken, 0), max(left, 0))
            left -= steps
            jobs.append(functools.partial(self._stream, behavior, span.epoch, stream, taken + steps))
        yield state, max(span.first + elsewhere + sum(done), span.now), {}
        assert self.run.envs is not None
        with closing(self.run.envs.run(jobs)) as stored:
            for stream, taken in stored:
                done[stream] = taken
                yield state, max(span.first + elsewhere + sum(done), span.now), {}

    def most_repeats(self) -> int:
        """The steps that may be taken again, to get back to where unfinished episodes stand."""
        settings, counters, envs = self.settings, self.run.files.counters, self.run.envs
        epoch = counters.epoch + ("collect" in counters.modes_done)
        if not (envs and settings.env.repeatable) or epoch >= settings.n_epochs:
            return 0
        places = []
        for stream in range(settings.real_streams):
            if latest := self._store.latest(epoch, stream):
                places.append(latest if self._store.interrupted(latest) else None)
            elif epoch:
                places.append(self.unfinished(epoch - 1, stream))
        steps = sum(x.steps for at in places if at for x in self._store.pieces(at).values())
        if settings.continue_episodes and len(envs.instances) < settings.real_streams:
            longest = settings.real_streams * (self.run.time_limit or self._longest)
            later = range(epoch + 1, settings.n_epochs)
            steps += sum(min(each * settings.real_steps_per_epoch, longest) for each in later)
        return steps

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

    def _choose_player(self, state: State, epoch: int) -> Behavior:
        settings = self.settings
        first = epoch == 0 and not settings.cloning.steps and not settings.on_policy_in(epoch)
        if first or self._tries_luck(epoch):
            observation, action = self.run.codecs.layouts
            # Among discrete states nothing has inertia, and holding only narrows what is tried.
            moves = observation.reals or observation.frame
            return random_behavior(action, settings.longest_hold if moves else 1)
        policy = settings.learner.explorer(state.agent)
        return acting.behavior(policy, settings.collection_sampling, settings.noise_hold)

    def _tries_luck(self, epoch: int) -> bool:
        """A policy that has seen nothing pay has its blind spots, which chance does not share."""
        patience = self.settings.fruitless_steps
        if patience is None or epoch % 2 or not epoch:
            return False
        self.run.ingest(epoch - 1)  # A resumed run has not yet.
        return bool(self.run.buffer.evidence == 0 and self.run.replay.steps >= patience)

    def _lengths(self, epoch: int, stream: int) -> list[int]:
        return [x.steps for at, x in self._store.entries(epoch).items() if at.stream == stream]

    def _stream(
        self, behavior: Behavior, epoch: int, stream: int, total: int, env: EnvClient
    ) -> Iterator[tuple[int, int]]:
        """Yields the stream and the number of its steps, each time that it stores some."""
        lengths = self._lengths(epoch, stream)
        number, done = len(lengths), sum(lengths)
        if done < total and self.settings.env.repeatable:
            last = EpisodeId(epoch, stream, number - 1)
            if self._store.interrupted(last):  # It is taken again, and then goes on.
                number, done = number - 1, done - lengths[-1]
        while done < total:
            for steps in self._episode(behavior, EpisodeId(epoch, stream, number), total - done, env):
                done += steps
                yield stream, done
            number += 1

    def _episode(self, behavior: Behavior, place: EpisodeId, most: int, env: EnvClient) -> Iterator[int]:
        """Yields the number of steps each time that it stores some."""
        codecs, name, seed = self.run.codecs, str(place), seed_at(self.settings.seed, place)
        kept, so_far = self._store.interrupted(place), self._taken_up(env, place)
        if kept and kept.continues != bool(so_far):
            yield kept.steps
            return
        if so_far:
            observation, done = determinism.values_at(so_far, codecs.observation, -1), so_far.steps
            earlier = determinism.latest_steps(so_far, codecs, self.settings.policy.frames - 1)
        else:
            observation, done, earlier = begun(env, codecs, seed, name), 0, []
        choose = behavior(seeds.derive(seed, "actions"), earlier)
        steps = play_on(
            env, codecs, choose, observation, range(done, min(done + most, self._longest)), name
        )
        piece: list[Step] = []

        def store(interrupted: bool = False) -> int:
            self._store.add(place, Episode.of(piece)._replace(continues=bool(so_far)), interrupted)
            return len(piece)

        try:
            for step in steps:
                retaken = kept and len(piece) < kept.steps
                if kept and retaken and (found := determinism.difference(step, kept, len(piece))):
                    piece.clear()
                    self._explain(found, env, place)
                    yield kept.steps
                    return
                piece.append(step)
                if not self.settings.env.repeatable:
                    yield store()
                    piece.clear()
        except (Error, Interrupted) as error:
            if len(piece) >= (kept.steps if kept else 1):
                store(interrupted=not isinstance(error, BadValue))  # That would only recur.
            raise
        if piece:
            yield store()
        env.stands_at = place

    @property
    def _longest(self) -> int:
        endless = self.settings.continue_episodes and not self.run.time_limit
        return LONGEST_EPISODE if endless else sys.maxsize

    def unfinished(self, epoch: int, stream: int) -> EpisodeId | None:
        """Where an episode lies that this epoch left for the next one to go on with."""
        last = self._store.latest(epoch, stream) if self.settings.continue_episodes else None
        if last is None or any(
            x["epoch"] == epoch and x.get("cuts") for x in self.run.files.scores
        ):
            return None
        pieces = self._store.pieces(last)
        too_long = sum(piece.steps for piece in pieces.values()) >= self._longest
        return None if pieces[last].ended or too_long else last

    def _taken_up(self, env: EnvClient, place: EpisodeId) -> Episode | None:
        """The episode that the last epoch left unfinished, with the env standing at its end."""
        last = place.epoch and not place.number and self.unfinished(place.epoch - 1, place.stream)
        if not isinstance(last, EpisodeId) or (
            env.stands_at != last and not self.settings.env.repeatable
        ):
            return None
        if env.stands_at != last and (found := first_difference(self.run, env, last)):
            self._explain(found, env, last)
            return None
        return self._store.whole(last)

    def _explain(self, found: Difference, env: EnvClient, place: EpisodeId) -> None:
        """A reward that differs in the same way twice is no noise: the env has been edited."""
        if found.of_reward and not self.run.accept_changes:
            again = first_difference(self.run, env, place)
            if again and again.what == found.what:
                raise changed_env(again, place)
        log.warning(
            "the env did not repeat step %d of an unfinished episode, so that is cut. If it never "
            "does, set Env.repeatable = False, which spares the attempt",
            found.step,
        )


def first_difference(run: Run, env: EnvClient, place: EpisodeId) -> Difference | None:
    """Takes the episode again, from its beginning up to the end of this piece."""
    first = min(run.files.episodes.pieces(place))
    episode, seed = run.files.episodes.whole(place), seed_at(run.settings.seed, first)
    return determinism.first_difference(env, run.codecs, episode, seed, f"the repeat of {first}")


def changed_env(found: Difference, place: EpisodeId) -> Refused:
    return Refused(
        f"the env has changed since this run's steps were taken: in {place}, {found}. PolicyFunction "
        "another --output-dir, or pass --accept-changes to learn from old and new steps alike"
    )


def seed_at(seed: int, place: EpisodeId) -> int:
    return seeds.derive(seed, "collect", *place)
