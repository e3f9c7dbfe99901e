"""The mode that trains the reward classifier on real steps, after the world model."""

import functools

import numpy as np

from simple_rl.run.mode import Epoch, LearnerMode, Span, Work
from simple_rl.run.model_training import TrainModel
from simple_rl.run.state import State, reward_loop
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices
from simple_rl.trainer.loop import Loop
from simple_rl.trainer.slices import Ramp

FINAL_RATE = 0.1
FIRST_STEPS = 1000  # Where the world model begins with none, because it comes from another run.


class TrainRewards(LearnerMode):
    """It takes as many gradient steps as the world model."""

    name = "reward_model"

    @functools.cached_property
    def _loop(self) -> Loop:
        return reward_loop(self.settings)

    def steps(self, epoch: Epoch) -> int:
        settings = self.settings
        if not (settings.reward_classes and settings.dreams_in(epoch.round)):
            return 0
        is_first = epoch.round == settings.model_free_epochs
        return TrainModel(self.data).steps(epoch) or FIRST_STEPS * is_first

    def work(self, state: State, span: Span) -> Work:
        start, buffer = state.rewards, self.data.buffer
        assert start is not None
        if span.now == span.first:
            seen = np.asarray(buffer.table.rewards)[buffer.steps.all()]
            weights = devices.gathered(start.weights).adapted(self.data.statistics, seen)
            start = start._replace(weights=weights)
        ramp = Ramp(span.first, span.last, 1.0, FINAL_RATE)
        for rewards, step, reports in self._loop.advance(start, buffer, span.now, span.last, ramp):
            yield state._replace(rewards=rewards), step, reports

    def finish(self, state: State, span: Span) -> Row:
        assert state.rewards is not None
        buffer = self.data.buffer
        return self._loop.evaluate(state.rewards.weights, buffer) if buffer.held_out.size else {}
