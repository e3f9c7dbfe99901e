"""The collector: it runs a behaviour policy in the real env, and appends to the store."""

import functools
import logging
import math
import sys
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from simple_rl.core import seeds
from simple_rl.core.errors import Error, Interrupted, Refused
from simple_rl.data.episodes import FLAGS, FREEDOM, INFO, TEST_SIGNAL, EpisodeBatch, Step
from simple_rl.data.store import INITIAL, EpisodeId
from simple_rl.envs import determinism
from simple_rl.envs.client import EnvClient
from simple_rl.envs.determinism import Difference
from simple_rl.envs.stepping import BadValue, Behavior, controller_behavior, play, play_on
from simple_rl.run.context import Run
from simple_rl.run.mode import CollectorMode, Epoch, Span, Work
from simple_rl.run.state import State
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row

log = logging.getLogger(__name__)

LONGEST_EPISODE = 10_000  # Under no time limit. It bounds what a resumed run has to repeat.


class Collect(CollectorMode):
    """Its local steps are real steps."""

    name = "collect"

    def __init__(self, run: Run, behavior: Behavior, resets: bool = False) -> None:
        """If it `resets`, it does not take up an episode that has filled the last epoch."""
        self.run, self.settings = run, run.settings
        self._behavior, self._resets, self._store = behavior, resets, run.files.episodes

    def steps(self, epoch: Epoch) -> int:
        """A kill may have left more in the store than a changed setting now asks for."""
        return max(epoch.new_steps, self.stored(epoch.number))

    def stored(self, epoch: int) -> int:
        return self._store.steps(epoch)

    def work(self, state: State, span: Span) -> Work:
        epoch = span.epoch.number
        total = span.last - span.first
        streams = self.settings.real_streams
        left, jobs = total - self.stored(epoch), []
        done = [self._store.steps(epoch, stream) for stream in range(streams)]
        elsewhere = self.stored(epoch) - sum(done)  # In streams that the run no longer has.
        for stream, taken in enumerate(done):
            steps = min(max(len(range(stream, total, streams)) - taken, 0), max(left, 0))
            left -= steps
            jobs.append(functools.partial(self._stream, epoch, stream, taken + steps))
        yield state, max(span.first + elsewhere + sum(done), span.now), {}
        assert self.run.envs is not None
        with closing(self.run.envs.run(jobs)) as stored:
            for stream, taken in stored:
                done[stream] = taken
                yield state, max(span.first + elsewhere + sum(done), span.now), {}
        for stream in {id.stream for id in self._store.index(epoch)}:
            self._store.keep_interrupted(stream)

    def finish(self, state: State, span: Span) -> Row:
        store, epoch, steps = self._store, span.epoch.number, span.last - span.first
        segments, ended = store.index(epoch).values(), store.ended(epoch)
        cuts = not self.settings.continue_episodes
        if cuts and not ended and epoch == 0:
            log.warning(
                "no episode ended in the epoch's %d steps: each is cut there, as by a time limit",
                steps,
            )
        row = {
            "episodes": len(ended),
            "steps_in_cut_episodes": sum(x.steps for x in segments if cuts and not x.ended),
            "reward_per_step": sum(x.total_reward for x in segments) / steps,
        }
        if ended:
            row["return"] = float(np.mean([store.total_reward(id) for id in ended]))
        if successes := [x.success for x in segments if x.ended and not math.isnan(x.success)]:
            row["success_rate"] = float(np.mean(successes))
        for name, tally in sorted(store.notes(epoch).items()):
            if name.startswith(INFO) or name in (FREEDOM, TEST_SIGNAL):
                row[name.removeprefix(FLAGS)] = tally.total / tally.steps
            else:
                row[f"{name.removeprefix(FLAGS)}_steps"] = tally.steps
        if ended and (clip := self.settings.reward_clip):
            clipped = [store.episode(id).arrays["rewards"].clip(-clip, clip).sum() for id in ended]
            row["clipped_return"] = float(np.mean(clipped))
        return row

    def distributions(self, state: State, span: Span) -> Arrays:
        store, epoch = self._store, span.epoch.number
        return {
            "rewards": np.concatenate([each.arrays["rewards"] for each in store.batches(epoch)]),
            "returns": np.array([store.total_reward(id) for id in store.ended(epoch)]),
        }

    def _stream(
        self, epoch: int, stream: int, total: int, env: EnvClient
    ) -> Iterator[tuple[int, int]]:
        """Yields the stream and the number of its steps, each time that it stores some."""
        number, done = len(self._store.index(epoch, stream)), self._store.steps(epoch, stream)
        kept = self._store.interrupted(EpisodeId(epoch, stream, number - 1))
        if kept and done < total and self.settings.env.repeatable:  # It is taken again.
            number, done = number - 1, done - kept.steps
        while done < total:
            for steps in self._segment(EpisodeId(epoch, stream, number), total - done, env):
                done += steps
                yield stream, done
            number += 1

    def _segment(self, id: EpisodeId, most: int, env: EnvClient) -> Iterator[int]:
        """Yields the number of steps each time that it stores some."""
        kept, so_far = self._store.interrupted(id), self._taken_up(env, id)
        if kept and kept.continues != bool(so_far):
            yield kept.steps
            return
        taken: list[Step] = []

        def store(interrupted: bool = False) -> int:
            segment = EpisodeBatch.of_steps(taken)._replace(continues=bool(so_far))
            self._store.add(id, segment, interrupted)
            return len(taken)

        try:
            for step in self._play(id, so_far, most, env):
                retaken = kept and len(taken) < kept.steps
                if kept and retaken and (found := determinism.difference(step, kept, len(taken))):
                    taken.clear()
                    self._explain(found, env, id)
                    yield kept.steps
                    return
                taken.append(step)
                if not self.settings.env.repeatable:
                    yield store()
                    taken.clear()
        except (Error, Interrupted) as error:
            if len(taken) >= (kept.steps if kept else 1):
                store(interrupted=not isinstance(error, BadValue))  # That would only recur.
            raise
        if taken:
            yield store()
        env.stands_at = id

    def _play(
        self, id: EpisodeId, so_far: EpisodeId | None, most: int, env: EnvClient
    ) -> Iterator[Step]:
        codecs, seed, longest = self.run.codecs, seed_at(self.settings.seed, id), _longest(self.run)
        behavior, supervised = self._behavior, bool(self.settings.baseline.controller)
        if supervised and self.run.trials.tripped_before(id):
            behavior = controller_behavior
        if so_far is None:
            return play(env, codecs, behavior, seed, min(most, longest), str(id))
        # A supervisor wants the last step, even where the policy does not.
        count = max(self.settings.policy.frames - 1, supervised)
        tail, length = self._store.tail(so_far, count), self._store.length(so_far)
        earlier = determinism.latest_steps(tail, codecs, count)
        policy = behavior(seeds.derive(seed, "actions"), earlier)
        observation, action = (determinism.values_at(tail, codec, -1) for codec in codecs)
        steps = range(length, min(length + most, longest))
        return play_on(env, codecs, policy, observation, action, steps, str(id))

    def _taken_up(self, env: EnvClient, id: EpisodeId) -> EpisodeId | None:
        """The episode that the last epoch left unfinished, with the env standing at its end."""
        last = unfinished(self.run, id.epoch - 1, id.stream) if id.number == 0 else None
        if last is None or (env.stands_at != last and not self.settings.env.repeatable):
            return None
        if self._resets and last.number == 0:
            return None
        if env.stands_at != last and (found := repeat(self.run, env, last)):
            self._explain(found, env, last)
            return None
        return last

    def _explain(self, found: Difference, env: EnvClient, id: EpisodeId) -> None:
        """A reward that differs in the same way twice is no noise: the env has been edited."""
        if found.of_reward and not self.run.accept_changes:
            again = repeat(self.run, env, id)
            if again and again.what == found.what:
                raise changed_env(again, id)
        log.warning(
            "the env did not repeat step %d of an unfinished episode, so that is cut. If it never "
            "does, set Env.repeatable = False, which spares the attempt",
            found.step,
        )


def unfinished(run: Run, epoch: int, stream: int) -> EpisodeId | None:
    """The episode that this epoch left for the next one to go on with."""
    store = run.files.episodes
    cut = any(score["epoch"] == epoch and score.get("cuts") for score in run.files.scores)
    last = store.latest(epoch, stream)
    if last is None or epoch == INITIAL or cut or not run.settings.continue_episodes:
        return None
    return None if last in store.ended(epoch) or store.length(last) >= _longest(run) else last


def most_repeats(run: Run) -> int:
    """The steps that may be taken again, to get back to where unfinished episodes stand."""
    settings, store, (epoch, _) = run.settings, run.files.episodes, run.files.counters.collected
    if not (run.envs and settings.env.repeatable) or epoch >= settings.n_epochs:
        return 0
    steps = 0
    for stream in range(settings.real_streams):
        if latest := store.latest(epoch, stream):
            steps += store.length(latest) if store.interrupted(latest) else 0
        elif earlier := unfinished(run, epoch - 1, stream):
            steps += store.length(earlier)
    if settings.continue_episodes and len(run.envs.clients) < settings.real_streams:
        longest = settings.real_streams * (run.time_limit or _longest(run))
        later = range(epoch + 1, settings.n_epochs)
        steps += sum(min(each * settings.real_steps_per_epoch, longest) for each in later)
    return steps


def repeat(run: Run, env: EnvClient, id: EpisodeId) -> Difference | None:
    """Takes the episode again, from its beginning up to the end of this segment."""
    first = min(run.files.episodes.segments(id))
    episode, seed = run.files.episodes.episode(id), seed_at(run.settings.seed, first)
    return determinism.first_difference(env, run.codecs, episode, seed, f"the repeat of {first}")


def changed_env(found: Difference, id: EpisodeId) -> Refused:
    return Refused(
        f"the env has changed since this run's steps were taken: in {id}, {found}. Choose "
        "another --output-dir, or pass --accept-changes to learn from old and new steps alike"
    )


def seed_at(seed: int, id: EpisodeId) -> int:
    return seeds.derive(seed, "collect", *id)


def _longest(run: Run) -> int:
    endless = run.settings.continue_episodes and run.settings.env.repeatable and not run.time_limit
    return LONGEST_EPISODE if endless else sys.maxsize
