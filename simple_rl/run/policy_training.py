"""The modes that train the policy: with the model, on real steps alone, or by imitation."""

import abc
import functools
import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from simple_rl.agents import rollout
from simple_rl.agents.algorithm import Agent, Algorithm, Experience, Learner
from simple_rl.agents.backprop import Backprop
from simple_rl.agents.sac import SAC
from simple_rl.core import seeds
from simple_rl.data.batches import Buffer
from simple_rl.data.episodes import INITIAL
from simple_rl.run import imagination
from simple_rl.run.imagination import Dreamer, Learned, World
from simple_rl.run.mode import Mode, Span, Work
from simple_rl.run.state import State, trunk_to_model, trunk_to_policy
from simple_rl.storage import trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.slices import Clock, Ramp, Slices, Step
from simple_rl.trainer.tasks import Scalars, Task
from simple_rl.trainer.update import train_step

LONGEST_DREAM = 10_000  # Of the whole episodes that are dreamed to be compared with real ones.


class TrainPolicy(Mode):
    """The part that the policy's modes share. Their local steps are the learner's iterations."""

    changes_policy = True

    @abc.abstractmethod
    def _iteration(self) -> Step:
        """One local step, as a pure function."""

    @functools.cached_property
    def _slices(self) -> Slices:
        return Slices(self._iteration(), self.name, seeds.derive(self.settings.seed, self.name))

    def _replays(self) -> int:
        wanted = self.settings.learner.replays(self.run.new_steps, self.run.earlier_steps)
        return math.ceil((wanted or 0) * self.run.effort)

    def _final_rate(self, epoch: int) -> float:
        learner = self.settings.learner
        return learner.final_rate if isinstance(learner, SAC | Backprop) else 1.0

    def distributions(self, state: State, span: Span) -> Arrays:
        return trees.to_arrays({"weights": state.agent.policy})

    def _train(self, state: State, data: Any, span: Span) -> Work:
        settings = self.settings
        ramp = Ramp(span.first, span.last, 1.0, self._final_rate(span.epoch))
        for agent, step, reports in self._slices.run(state.agent, data, span.now, span.last, ramp):
            state = state._replace(agent=agent)
            # Only at the end, so that the model stays still while the policy dreams in it.
            hands_back = settings.share_trunk and step == span.last
            yield trunk_to_model(state) if hands_back else state, step, reports

    def _adapted(self, state: State, span: Span) -> State:
        if span.now > span.first:
            return state
        steps = self.run.files.counters.local_steps
        trained = any(steps.get(mode.name) for mode in (Clone, TrainOnReal, TrainWithModel))
        policy = jax.device_get(state.agent.policy).adapted(self.run.replay.statistics(), trained)
        return state._replace(agent=state.agent._replace(policy=policy))


class TrainWithModel(TrainPolicy):
    name = "policy"
    _compiling: Future[None] | None = None

    def steps(self, epoch: int) -> int:
        if not self.settings.trains_policy:
            return 0
        if self.settings.off_policy:
            return self._replays() * self.settings.dreams_in(epoch)
        dreams = self.settings.dreams
        multiplier = dreams.multipliers[epoch] if epoch < len(dreams.multipliers) else 1
        return round(multiplier * dreams.iterations) if self.settings.dreams_in(epoch) else 0

    def steps_in_each(self) -> int:
        dreams = self.settings.dreams
        return dreams.count * dreams.horizon if isinstance(self.settings.learner, Learner) else 1

    def _final_rate(self, epoch: int) -> float:
        settings = self.settings
        if settings.final_epoch_decay and epoch + 1 == settings.n_epochs:
            return 0.0
        return super()._final_rate(epoch) if settings.off_policy else settings.dreams.final_rate

    def compile_early(self, state: State, threads: ThreadPoolExecutor) -> None:
        """While the first steps are collected and the model compiles. Only shapes matter here."""
        assert state.model is not None
        data = Learned(state.model.weights, self.run.buffer)

        def compile() -> None:
            with devices.single_precision():
                self._slices.compile(state.agent, data)

        self._compiling = threads.submit(compile)

    def work(self, state: State, span: Span) -> Work:
        assert state.model is not None
        if self._compiling:
            self._compiling.result()
        data = Learned(state.model.weights, self.run.buffer)
        if span.now == 0 and (self.settings.policy_from_model or self.settings.share_trunk):
            state = trunk_to_policy(state, both_torsos=self.settings.policy_from_model)
        return self._train(self._adapted(state, span), data, span)

    def finish(self, state: State, span: Span) -> Row:
        assert state.model is not None
        run = self.run
        if self.settings.log.files:  # It has no episodes to compare a return with.
            return {}
        length = min(run.time_limit or run.replay.longest_episode, LONGEST_DREAM)
        arrays = devices.replicate((Learned(state.model.weights, run.buffer), state.agent.policy))
        seed = np.uint32(seeds.derive(self.settings.seed, "dreamed return", span.epoch))
        return {"dreamed_return": float(self._dreamed_return(*arrays, seed, np.int32(length)))}

    @functools.cached_property
    def _dreamed_return(self) -> Any:
        settings = self.settings
        count = (
            imagination.WHOLE_EPISODES_OF_FRAMES if settings.images else imagination.WHOLE_EPISODES
        )
        world, sampling = World.of(settings, self.run.codecs), settings.collection_sampling
        return compiled("dreamed_return", imagination.whole_episodes, world, sampling, count)

    def _iteration(self) -> Step:
        dreamer = Dreamer.of(self.settings, self.run.codecs)
        return functools.partial(_with_model, self.settings.learner, dreamer)


class TrainOnReal(TrainPolicy):
    """With no model. An on-policy learner gets one iteration, on the steps just collected."""

    name = "real_policy"

    def steps(self, epoch: int) -> int:
        if self.settings.off_policy:
            return self._replays() * (not self.settings.dreams_in(epoch))
        return int(self.settings.on_policy_in(epoch))

    def steps_in_each(self) -> int:
        return 1 if self.settings.off_policy else self.run.new_steps

    def work(self, state: State, span: Span) -> Work:
        newest = 1 if self.settings.off_policy else self.run.new_steps
        rows = self.run.replay.step_rows()[-newest:]
        return self._train(self._adapted(state, span), (self.run.buffer, rows), span)

    def _iteration(self) -> Step:
        return functools.partial(_on_real, self.settings.learner)


class Clone(TrainPolicy):
    """Before all else, the policy imitates the initial episodes. Its steps are gradient steps."""

    name = "cloning"

    def steps(self, epoch: int) -> int:
        return self.settings.cloning.steps if epoch == 0 else 0

    def sees(self, epoch: int) -> int:
        return INITIAL

    def _final_rate(self, epoch: int) -> float:
        return self.settings.cloning.final_rate

    def work(self, state: State, span: Span) -> Work:
        state = self._adapted(state, span)
        # Cloning has an optimiser of its own, whose state stands in for the learner's memory.
        cloner = state._replace(agent=Agent(state.agent.policy, state.cloning))
        for after, step, reports in self._train(cloner, self.run.buffer, span):
            agent = state.agent._replace(policy=after.agent.policy)
            yield after._replace(agent=agent, cloning=after.agent.memory), step, reports

    def _iteration(self) -> Step:
        return functools.partial(_imitate, self.settings.cloning.task(self.settings.policy.frames))


def _with_model(
    learner: Algorithm, dreamer: Dreamer, agent: Agent, learned: Learned, clock: Clock
) -> tuple[Agent, Scalars]:
    return learner.learn_from(agent, dreamer.experience(learned, clock.iteration), clock)


def _on_real(
    learner: Algorithm, agent: Agent, data: tuple[Buffer, Int[Array, " steps"]], clock: Clock
) -> tuple[Agent, Scalars]:
    buffer, newest = data[0].fenced(), data[1]
    rollout = functools.partial(rollout.recorded, buffer.table, newest)
    return learner.learn_from(agent, Experience(buffer, None, rollout), clock)


def _imitate(task: Task, agent: Agent, buffer: Buffer, clock: Clock) -> tuple[Agent, Scalars]:
    policy, memory, report = train_step(task, *agent, buffer, *clock)
    return Agent(policy, memory), report
