"""The modes that train: the world model on real steps, and the policy on dreamed or real ones."""

import abc
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from simple_rl.data.batches import Table
from simple_rl.data.episodes import INITIAL
from simple_rl.learners import rollouts
from simple_rl.learners.learner import Agent, Clock
from simple_rl.pipeline import dreaming
from simple_rl.pipeline.mode import Context, Mode, Span, Work
from simple_rl.pipeline.state import State, model_loop, trunk_to_model, trunk_to_policy
from simple_rl.process import seeds
from simple_rl.storage.metrics import Row
from simple_rl.training import devices
from simple_rl.training.loop import Loop
from simple_rl.training.slices import Ramp, Slices
from simple_rl.training.tasks import Scalars
from simple_rl.training.update import train_step

LONGEST_DREAM = 10_000  # Of the whole episodes that are dreamed to be compared with real ones.


class TrainModel(Mode):
    """Its local steps are gradient steps."""

    name = "world_model"

    @functools.cached_property
    def _loop(self) -> Loop:
        return model_loop(self.settings)

    def steps(self, epoch: int) -> int:
        settings, trainer = self.settings, self.settings.trainer
        if not settings.dreams_in(epoch):
            return 0
        return trainer.first_steps if epoch == settings.model_free_epochs else trainer.steps

    def work(self, state: State, span: Span) -> Work:
        settings, model = self.settings, state.model
        assert model is not None
        buffer = self.context.buffer(span.epoch)
        if span.now == span.first:
            weights = jax.device_get(model.weights).adapted(self.context.replay.statistics())
            model = model._replace(weights=weights)
        rate = settings.trainer.later_rate if span.epoch > settings.model_free_epochs else 1.0
        ramp = Ramp(span.first, span.last, rate, rate * settings.trainer.final_rate)
        for trained, step, reports in self._loop.advance(model, buffer, span.now, span.last, ramp):
            state = state._replace(model=trained)
            yield trunk_to_policy(state) if settings.share_trunk else state, step, reports

    def finish(self, state: State, span: Span) -> Row:
        assert state.model is not None
        buffer = self.context.buffer(span.epoch)
        return self._loop.evaluate(state.model.weights, buffer) if int(buffer.held_out.size) else {}


class TrainPolicy(Mode):
    """The part that the policy's modes share. Their local steps are the learner's iterations."""

    changes_policy = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        seed = seeds.derive(self.settings.seed, self.name)
        self._slices = Slices(self._iteration, self.name, seed)

    @abc.abstractmethod
    def _iteration(self, agent: Agent, data: Any, *clock: Any) -> tuple[Agent, Scalars]:
        """One local step, as a pure function. `clock` holds the fields of a `Clock`."""

    def _train(self, state: State, data: Any, span: Span) -> Work:
        settings = self.settings
        decays = settings.final_epoch_decay and span.epoch + 1 == settings.n_epochs
        ramp = Ramp(span.first, span.last, 1.0, 0.0 if decays else settings.dreams.final_rate)
        for agent, step, reports in self._slices.run(state.agent, data, span.now, span.last, ramp):
            state = state._replace(agent=agent)
            # Only at the end, so that the model stays still while the policy dreams in it.
            hands_back = settings.share_trunk and step == span.last
            yield trunk_to_model(state) if hands_back else state, step, reports

    def _adapted(self, state: State, span: Span) -> State:
        if span.now > span.first:
            return state
        steps = self.context.journal.ledger.local_steps
        trained = any(steps.get(mode.name) for mode in (Clone, TrainOnReal, TrainInDreams))
        policy = jax.device_get(state.agent.policy).adapted(
            self.context.replay.statistics(), trained
        )
        return state._replace(agent=state.agent._replace(policy=policy))


class TrainInDreams(TrainPolicy):
    name = "policy"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._compiling: Future[None] | None = None

        def dreamed_return(*arguments: Any) -> Array:
            return dreaming.whole_episodes(self.settings, context.codecs, *arguments)

        self._dreamed_return = jax.jit(dreamed_return)

    def steps(self, epoch: int) -> int:
        dreams = self.settings.dreams
        multiplier = dreams.multipliers[epoch] if epoch < len(dreams.multipliers) else 1
        return round(multiplier * dreams.iterations) if self.settings.dreams_in(epoch) else 0

    def steps_in_each(self) -> int:
        return self.settings.dreams.count * self.settings.dreams.horizon

    def compile_early(self, state: State, threads: ThreadPoolExecutor) -> None:
        """While the first steps are collected and the model compiles. Only shapes matter here."""
        assert state.model is not None
        data = state.model.weights, self.context.replay.buffer()
        self._compiling = threads.submit(self._slices.compile, state.agent, data)

    def work(self, state: State, span: Span) -> Work:
        assert state.model is not None
        if self._compiling:
            self._compiling.result()
        data = state.model.weights, self.context.buffer(span.epoch)
        if span.now == 0 and (self.settings.policy_from_model or self.settings.share_trunk):
            state = trunk_to_policy(state, both_towers=self.settings.policy_from_model)
        return self._train(self._adapted(state, span), data, span)

    def finish(self, state: State, span: Span) -> Row:
        assert state.model is not None
        context = self.context
        length = min(context.envs.time_limit or context.replay.longest_episode, LONGEST_DREAM)
        world = state.model.weights, context.buffer(span.epoch)
        arrays = devices.replicate((world, state.agent.policy))
        seed = np.uint32(seeds.derive(self.settings.seed, "dreamed return", span.epoch))
        return {"dreamed_return": float(self._dreamed_return(*arrays, seed, np.int32(length)))}

    def _iteration(self, agent: Agent, data: Any, *clock: Any) -> tuple[Agent, Scalars]:
        dream_key, key = jax.random.split(clock[0])
        rollout = dreaming.dream(
            self.settings, self.context.codecs, data, agent.policy, dream_key, clock[1]
        )
        agent, report = self.settings.learner.update(agent, rollout, Clock(key, *clock[1:]))
        return agent, report | {"reward_per_step": rollout.outcomes.rewards.mean()}


class TrainOnReal(TrainPolicy):
    """One iteration on the steps just collected, before anything else changes the policy."""

    name = "real_policy"

    def steps(self, epoch: int) -> int:
        return int(self.settings.learns_from_real(epoch))

    def steps_in_each(self) -> int:
        return self.settings.real_steps_per_epoch

    def work(self, state: State, span: Span) -> Work:
        table = self.context.buffer(span.epoch).table
        rows = self.context.replay.step_rows()[-self.settings.real_steps_per_epoch :]
        return self._train(self._adapted(state, span), (table, rows), span)

    def _iteration(
        self, agent: Agent, data: tuple[Table, Array], *clock: Any
    ) -> tuple[Agent, Scalars]:
        rollout_key, key = jax.random.split(clock[0])
        rollout = rollouts.recorded(*data, agent.policy, self.settings.policy.frames, rollout_key)
        return self.settings.learner.update(agent, rollout, Clock(key, *clock[1:]))


class Clone(TrainPolicy):
    """Before all else, the policy imitates the initial episodes. Its steps are gradient steps."""

    name = "cloning"

    def steps(self, epoch: int) -> int:
        return self.settings.cloning.steps if epoch == 0 else 0

    def work(self, state: State, span: Span) -> Work:
        buffer = self.context.buffer(INITIAL)
        state = self._adapted(state, span)
        # Cloning has an optimiser of its own, whose state stands in for the learner's memory.
        cloner = state._replace(agent=Agent(state.agent.policy, state.cloning))
        for after, step, reports in self._train(cloner, buffer, span):
            agent = state.agent._replace(policy=after.agent.policy)
            yield after._replace(agent=agent, cloning=after.agent.memory), step, reports

    def _iteration(self, agent: Agent, data: Any, *clock: Any) -> tuple[Agent, Scalars]:
        task = self.settings.cloning.task(self.settings.policy.frames)
        policy, memory, report = train_step(task, *agent, data, *clock)
        return Agent(policy, memory), report
