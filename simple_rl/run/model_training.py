"""The mode that trains the world model on real steps."""

import functools
import math

from simple_rl.run.mode import Epoch, LearnerMode, Span, Work
from simple_rl.run.state import State, model_loop, trunk_to_policy
from simple_rl.storage import trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices
from simple_rl.trainer.early_stopping import EarlyStopping
from simple_rl.trainer.loop import Loop
from simple_rl.trainer.slices import Ramp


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
            weights = devices.gathered(start.weights)
            if not settings.baseline.warm_start:  # Or the weights would lose their meaning.
                weights = weights.adapted(self.data.replay.statistics())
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
