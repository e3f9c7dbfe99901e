"""The mode that trains the world model on real steps."""

import functools
import itertools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from simple_rl.data.batches import Buffer, Sampler, Table
from simple_rl.models.arx import Windows
from simple_rl.models.recurrent import RecurrentModel
from simple_rl.run.mode import Mode, Span, Work
from simple_rl.run.state import State, model_loop, trunk_to_policy
from simple_rl.storage import trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.loop import Loop
from simple_rl.trainer.slices import Ramp
from simple_rl.trainer.stopping import Best
from simple_rl.trainer.tasks import Batches

LINEAR_STEPS, LINEAR_WINDOWS = 20_000, 256


class TrainModel(Mode):
    """Its local steps are gradient steps."""

    name = "world_model"
    _taken: int | None = None  # Of its steps, where held-out error decided that.

    @functools.cached_property
    def _loop(self) -> Loop:
        return model_loop(self.settings)

    def steps(self, epoch: int) -> int:
        run, settings, trainer = self.run, self.settings, self.settings.trainer
        if not settings.dreams_in(epoch):
            return 0
        scaled = math.ceil((trainer.steps_per_real_step or 0) * run.new_steps * run.effort)
        if epoch == settings.model_free_epochs:
            return trainer.first_steps
        return scaled or trainer.steps

    def work(self, state: State, span: Span) -> Work:
        settings, model = self.settings, state.model
        assert model is not None
        if span.now == span.first:
            weights = jax.device_get(model.weights).adapted(self.run.replay.statistics())
            if isinstance(weights, RecurrentModel) and weights.settings.linear:
                weights = weights.with_linear(*linear_windows(weights, self.run.buffer, "training"))
            model = model._replace(weights=weights)
        rate = settings.trainer.later_rate if span.epoch > settings.model_free_epochs else 1.0
        ramp = Ramp(span.first, span.last, rate, rate * settings.trainer.final_rate)
        state = state._replace(model=model)
        if state.best and span.now == span.first:
            state = state._replace(best=Best.first(model.weights))
        for state, step, reports in self._stopping(state, span, ramp):  # noqa: B020
            if step == span.last:
                state = self._calibrated(state)
            yield trunk_to_policy(state) if settings.share_trunk else state, step, reports

    def _stopping(self, state: State, span: Span, ramp: Ramp) -> Work:
        """Trains from one look at the held-out error to the next, and skips the rest once that has
        stayed above its best.
        """
        trainer, buffer = self.settings.trainer, self.run.buffer
        every = trainer.check_every if state.best and int(buffer.held_out.size) else None
        looks = [*range(span.first, span.last, every or span.last), span.last]
        for first, end in itertools.pairwise([span.now, *(x for x in looks if x > span.now)]):
            assert state.model is not None
            for model, step, reports in self._loop.advance(state.model, buffer, first, end, ramp):
                state = state._replace(model=model)
                if every and state.best and step == end:
                    terms = self._loop.evaluate(model.weights, buffer)
                    error = terms.get("held_out_error", terms["held_out_loss"])
                    state = state._replace(best=(best := state.best.after(model.weights, error)))
                    if end == span.last or best.misses >= trainer.patience:
                        self._taken = end - span.first
                        yield (
                            state._replace(model=model._replace(weights=best.weights)),
                            span.last,
                            reports,
                        )
                        return
                yield state, step, reports

    def _calibrated(self, state: State) -> State:
        model, buffer = state.model, self.run.buffer
        if not (model and isinstance(model.weights, RecurrentModel) and int(buffer.held_out.size)):
            return state
        windows = self._loop.eval_tasks[0].batches
        weights = compiled("calibration", _calibrate, windows)(model.weights, buffer)
        return state._replace(model=model._replace(weights=weights))

    def finish(self, state: State, span: Span) -> Row:
        assert state.model is not None
        buffer, taken, self._taken = self.run.buffer, self._taken, None
        row = self._loop.evaluate(state.model.weights, buffer) if int(buffer.held_out.size) else {}
        if taken:  # The driver's means are over all the steps that were planned.
            totals = self.run.files.counters.totals
            row |= {"steps": taken} | {name: total / taken for name, total in totals.items()}
        return row

    def distributions(self, state: State, span: Span) -> Arrays:
        assert state.model is not None
        return trees.to_arrays({"weights": state.model.weights})


def linear_windows(
    model: RecurrentModel, buffer: Buffer, pool: Literal["training", "held_out"]
) -> tuple[Windows, Windows]:
    """Training steps to fit a linear model to, and windows from a pool to try it on."""

    def evenly(pool: Sampler, most: int, steps: int) -> Windows:
        rows = np.asarray(pool.rows)[: int(pool.size)]
        read = compiled("windows", _windows, steps)
        return Windows(*jax.device_get(read(model, buffer.table, rows[:: len(rows) // most + 1])))

    tried = evenly(getattr(buffer, pool), LINEAR_WINDOWS, model.settings.steps)
    return evenly(buffer.training, LINEAR_STEPS, 1), tried


def _windows(
    steps: int, model: RecurrentModel, table: Table, rows: Int[Array, " batch"]
) -> Windows:
    return model.windows(table.batch(rows, model.settings.history, steps, masked=True))


def _calibrate(windows: Batches, model: RecurrentModel, buffer: Buffer) -> RecurrentModel:
    return model.calibrated(windows(buffer, devices.key_at(0), jnp.int32(0)))
