"""The mode that trains the world model on real steps."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from simple_rl.core import seeds
from simple_rl.run.dataset import Dataset
from simple_rl.run.mode import Epoch, LearnerMode, Span, Work
from simple_rl.run.settings import SimPLe
from simple_rl.run.state import State, model_loop, trunk_to_policy
from simple_rl.storage import trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices
from simple_rl.trainer.early_stopping import EarlyStopping
from simple_rl.trainer.loop import Loop
from simple_rl.trainer.slices import Ramp

EVALUATED_STEPS = 256


class TrainModel(LearnerMode):
    """Its local steps are gradient steps."""

    name = "world_model"

    @functools.cached_property
    def _loop(self) -> Loop:
        return model_loop(self.settings)

    def steps(self, epoch: Epoch) -> int:
        settings, trainer = self.settings, self.settings.trainer
        if not settings.dreams_in(epoch.round):
            return 0
        if epoch.round == settings.model_free_epochs:
            return trainer.first_steps
        share = (trainer.steps_per_real_step or 0) * epoch.update_share(settings.taper)
        return math.ceil(share * epoch.new_steps) or trainer.steps

    def work(self, state: State, span: Span) -> Work:
        settings, trainer, buffer = self.settings, self.settings.trainer, self.data.buffer
        start = state.model
        assert start is not None
        if span.now == span.first:
            if evaluates_on_new_steps(settings, span.epoch):
                newest = buffer.steps.all()[-span.epoch.new_steps :]
                state = with_trust(self.data, state, newest, span.epoch)
            weights = devices.gathered(start.weights)
            if not settings.baseline.warm_start:  # Or the weights would lose their meaning.
                weights = weights.adapted(self.data.statistics)
            start = start._replace(weights=weights.fitted(buffer))
        rate = trainer.later_rate if span.epoch.round > settings.model_free_epochs else 1.0
        ramp = Ramp(span.first, span.last, rate, rate * trainer.final_rate)
        slices = self._loop.advance(start, buffer, span.now, span.last, ramp)
        if (held_out := bool(buffer.held_out.size)) and trainer.check_every:
            stopping = EarlyStopping(trainer.check_every, trainer.patience)
            slices = self._loop.advance_until_stopped(start, buffer, span.now, ramp, stopping)
        for model, step, reports in slices:
            if step == span.last and held_out:
                model = model._replace(weights=devices.gathered(model.weights).calibrated(buffer))
            state = state._replace(model=model)
            yield trunk_to_policy(state) if settings.share_trunk else state, step, reports

    def finish(self, state: State, span: Span) -> Row:
        assert state.model is not None
        buffer = self.data.buffer
        return self._loop.evaluate(state.model.weights, buffer) if buffer.held_out.size else {}

    def distributions(self, state: State, span: Span) -> Arrays:
        assert state.model is not None
        return trees.to_arrays({"weights": state.model.weights})


def evaluates_on_new_steps(settings: SimPLe, epoch: Epoch) -> bool:
    """Before the model trains on them. A new model, or one with none, has its held-out steps."""
    trains = settings.trainer.steps or settings.trainer.steps_per_real_step
    return bool(trains and epoch.new_steps and epoch.round > settings.model_free_epochs)


def with_trust(data: Dataset, state: State, rows: NDArray[np.int32], epoch: Epoch) -> State:
    """Lets the learner measure the model on these steps."""
    if not len(rows):
        return state
    rows = rows[np.arange(EVALUATED_STEPS) * len(rows) // EVALUATED_STEPS]
    settings, world = data.settings, data.simulator(*state.world)
    seed = seeds.derive(settings.seed, "trust", epoch.number)
    return state._replace(agent=settings.learner.evaluated(state.agent, world, rows, seed))
