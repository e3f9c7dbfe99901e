"""The modes that train the policy: with the model, on real steps alone, or by imitation."""

import abc
import functools
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from jaxtyping import Array, Int

from simple_rl.agents.algorithm import Agent, Algorithm, Experience
from simple_rl.agents.on_policy import Learner, recorded
from simple_rl.core import machine, seeds
from simple_rl.data.batches import Buffer
from simple_rl.models.simulator import Simulator
from simple_rl.run.imagination import Imagination, dreamed_return
from simple_rl.run.mode import Epoch, LearnerMode, Span, Work
from simple_rl.run.model_training import evaluates_on_new_steps, with_trust
from simple_rl.run.state import State, trunk_to_model, trunk_to_policy
from simple_rl.storage import trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.slices import Clock, Iteration, Ramp, Slices
from simple_rl.trainer.tasks import Scalars, Task
from simple_rl.trainer.update import train_step

# Of the whole episodes that are dreamed to be compared with real ones.
LONGEST_DREAM, WHOLE_EPISODES, WHOLE_EPISODES_OF_FRAMES = 10_000, 20, 2


class TrainPolicy(LearnerMode):
    """The part that the policy's modes share. Their local steps are the algorithm's iterations."""

    changes_policy = True

    @abc.abstractmethod
    def _iteration(self) -> Iteration:
        """One local step, as a pure function."""

    @functools.cached_property
    def _slices(self) -> Slices:
        seed = seeds.derive(self.settings.seed, self.name)
        return Slices(self._iteration(), self.name, seed, self.settings.devices)

    def distributions(self, state: State, span: Span) -> Arrays:
        return trees.to_arrays({"weights": state.agent.policy})

    def _replays(self, epoch: Epoch) -> int:
        wanted = self.settings.learner.replays(epoch.new_steps, epoch.earlier_steps)
        return math.ceil((wanted or 0) * epoch.update_share(self.settings.taper))

    def _train(self, state: State, data: Any, span: Span, final_rate: float) -> Work:
        agent, ramp = state.agent, Ramp(span.first, span.last, 1.0, final_rate)
        if span.now == span.first and not self.settings.baseline.warm_start:
            trained = any(
                span.local_steps.get(x.name) for x in (Clone, TrainOnReal, TrainWithModel)
            )
            policy = devices.gathered(agent.policy).adapted(self.data.statistics, trained)
            adapted = self.settings.learner.adapted
            agent = (
                adapted(agent, policy, self.data.buffer)
                if trained
                else agent._replace(policy=policy)
            )
        for learned, step, reports in self._slices.run(agent, data, span.now, span.last, ramp):
            state = state._replace(agent=learned)
            # Only at the end, so that the model stays still while the policy dreams in it.
            hands_back = self.settings.share_trunk and step == span.last
            yield trunk_to_model(state) if hands_back else state, step, reports


class TrainWithModel(TrainPolicy):
    name = "policy"
    _compiling: Future[None] | None = None

    def steps(self, epoch: Epoch) -> int:
        settings, dreams = self.settings, self.settings.dreams
        if not (settings.trains_policy and settings.dreams_in(epoch.round)):
            return 0
        if settings.off_policy:
            return self._replays(epoch)
        return round(dict(enumerate(dreams.multipliers)).get(epoch.round, 1) * dreams.iterations)

    def compile(self, state: State) -> None:
        """Only shapes matter here."""
        if state.model and self.settings.trains_policy:
            with devices.single_precision():
                self._slices.compile(state.agent, self._simulator(state))

    @contextmanager
    def compiling_early(self, state: State) -> Iterator[None]:
        """While the first steps are collected and the model compiles."""
        with ThreadPoolExecutor(1) as threads:
            # On one core, two compilations at once would save no time and add up their memory.
            if machine.cores() > 1:
                self._compiling = threads.submit(self.compile, state)
            yield

    def work(self, state: State, span: Span) -> Work:
        settings = self.settings
        if self._compiling:
            self._compiling.result()
        if span.now == 0 and (settings.policy_from_model or settings.share_trunk):
            state = trunk_to_policy(state, both_torsos=settings.policy_from_model)
        if span.now == span.first and not evaluates_on_new_steps(settings, span.epoch):
            state = with_trust(self.data, state, self.data.buffer.held_out.all(), span.epoch)
        final_rate = (settings.learner if settings.off_policy else settings.dreams).final_rate
        if settings.final_epoch_decay and span.epoch.number + 1 == settings.n_epochs:
            final_rate = 0.0
        return self._train(state, self._simulator(state), span, final_rate)

    def finish(self, state: State, span: Span) -> Row:
        settings, data, row = self.settings, self.data, Row()
        if isinstance(settings.learner, Learner):
            row["steps"] = (
                (span.last - span.first) * settings.dreams.count * settings.dreams.horizon
            )
        if settings.log.files and settings.offline:  # It has no episodes to compare a return with.
            return row
        count = WHOLE_EPISODES_OF_FRAMES if settings.images else WHOLE_EPISODES
        length = np.int32(min(data.time_limit or data.replay.longest_episode, LONGEST_DREAM))
        # Where an episode spans several epochs, it is dreamed only before the one that ends it.
        new_steps = span.epoch.new_steps * settings.continue_episodes
        if new_steps and (span.epoch.number + 2) % max(int(length) // new_steps, 1):
            return row
        seed = np.uint32(seeds.derive(settings.seed, "dreamed return", span.epoch.number))
        dream = compiled("dreamed_return", dreamed_return, settings.collection_sampling, count)
        arrays = devices.replicate((self._simulator(state), state.agent.policy))
        return row | {"dreamed_return": float(dream(*arrays, seed, length))}

    def _simulator(self, state: State) -> Simulator:
        return self.data.simulator(*state.world)

    def _iteration(self) -> Iteration:
        settings = self.settings
        imagination = Imagination(settings.dreams, settings.learner.sampling, settings.offline)
        return functools.partial(_with_model, settings.learner, imagination)


class TrainOnReal(TrainPolicy):
    """With no model. An on-policy learner gets one iteration, on the steps just collected."""

    name = "real_policy"

    def steps(self, epoch: Epoch) -> int:
        if self.settings.off_policy:
            return self._replays(epoch) * (not self.settings.dreams_in(epoch.round))
        return int(self.settings.on_policy_in(epoch.round))

    def work(self, state: State, span: Span) -> Work:
        buffer, newest = self.data.buffer, 1 if self.settings.off_policy else span.epoch.new_steps
        data = buffer, buffer.steps.all()[-newest:]
        return self._train(state, data, span, self.settings.learner.final_rate)

    def finish(self, state: State, span: Span) -> Row:
        return {} if self.settings.off_policy else {"steps": span.epoch.new_steps}

    def _iteration(self) -> Iteration:
        return functools.partial(_on_real, self.settings.learner)


class Clone(TrainPolicy):
    """Before all else, the policy imitates the expert. Its steps are gradient steps."""

    name = "cloning"

    def steps(self, epoch: Epoch) -> int:
        return self.settings.cloning.steps * (epoch.round == 0 and self.settings.trains_policy)

    def work(self, state: State, span: Span) -> Work:
        # Cloning has an optimiser of its own, whose state stands in for the learner's.
        cloner = state._replace(agent=Agent(state.agent.policy, state.cloning))
        final_rate = self.settings.cloning.final_rate
        for after, step, reports in self._train(cloner, self.data.buffer, span, final_rate):
            agent = state.agent._replace(policy=after.agent.policy)
            agent = self.settings.learner.after_cloning(agent)
            clone = state.clone and agent.policy
            yield (
                after._replace(agent=agent, cloning=after.agent.memory, clone=clone),
                step,
                reports,
            )

    def _iteration(self) -> Iteration:
        return functools.partial(_imitate, self.settings.cloning.task(self.settings.policy.frames))


def _with_model(
    learner: Algorithm, imagination: Imagination, agent: Agent, simulator: Simulator, clock: Clock
) -> tuple[Agent, Scalars]:
    return learner.learn_from(agent, imagination.experience(simulator, clock.iteration), clock)


def _on_real(
    learner: Algorithm, agent: Agent, data: tuple[Buffer, Int[Array, " steps"]], clock: Clock
) -> tuple[Agent, Scalars]:
    buffer, newest = data[0].penalized(), data[1]
    steps = functools.partial(recorded, buffer.table, newest)
    return learner.learn_from(agent, Experience(buffer, None, steps), clock)


def _imitate(task: Task, agent: Agent, buffer: Buffer, clock: Clock) -> tuple[Agent, Scalars]:
    policy, memory, report = train_step(task, *agent, buffer, *clock)
    return Agent(policy, memory), report
