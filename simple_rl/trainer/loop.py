"""Trains one model on several tasks."""

import functools
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import optax

from simple_rl.storage import metrics, trees
from simple_rl.storage.journal import Journal
from simple_rl.trainer import devices, update
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.early_stopping import Best, EarlyStopping
from simple_rl.trainer.slices import Clock, Ramp, Reports, Slices
from simple_rl.trainer.static import pinned, unpinned
from simple_rl.trainer.tasks import EvalTask, Scalars, Task


class TrainState(NamedTuple):
    weights: Any
    optimizers: tuple[optax.OptState, ...]  # One for each task.
    best: Best | None = None  # Under early stopping.


class Loop:
    """`which_task` maps a step, counted from 0, to the index of the task that takes it."""

    def __init__(
        self,
        tasks: Sequence[Task],
        eval_tasks: Sequence[EvalTask] = (),
        which_task: Callable[[int], int] = lambda step: 0,
        seed: int = 0,
        name: str = "train",
        shard_weights: bool = False,
    ) -> None:
        self.tasks, self.eval_tasks, self._which_task = tasks, eval_tasks, which_task
        self._layout = devices.Devices(shard_weights)
        self._slices = [
            Slices(
                functools.partial(_step, task, index),
                f"{name}_{index}" if index else name,
                seed,
                self._layout,
            )
            for index, task in enumerate(tasks)
        ]
        self._evaluate = compiled(f"{name}_evaluation", _evaluate, tuple(eval_tasks))

    def start(self, weights: Any) -> TrainState:
        weights = pinned(weights)
        return TrainState(weights, tuple(task.start(weights) for task in self.tasks))

    def advance(
        self, state: TrainState, data: Any, first: int, last: int, ramp: Ramp | None = None
    ) -> Iterator[tuple[TrainState, int, Reports]]:
        """Takes the steps from `first` up to `last`, yielding as `Slices.run` does."""
        for index, steps in itertools.groupby(range(first, last), self._which_task):
            end = first + sum(1 for _ in steps)
            for result in self._slices[index].run(state, data, first, end, ramp):
                state, first, _ = result
                yield result

    def advance_until_stopped(
        self, state: TrainState, data: Any, first: int, ramp: Ramp, stopping: EarlyStopping
    ) -> Iterator[tuple[TrainState, int, Reports]]:
        """As `advance`, to the ramp's end. An early stop skips there, with the best weights.

        It goes by the first evaluation task's term "error", or else by its loss.
        """
        best = state.best if first > ramp.first and state.best else Best.first(state.weights)
        ends = [x for x in range(ramp.first, ramp.last, stopping.every) if x > first]
        name, state = self.eval_tasks[0].name, state._replace(best=None)
        for start, end in itertools.pairwise([first, *ends, ramp.last]):
            for state, step, reports in self.advance(state, data, start, end, ramp):  # noqa: B020
                if step == end:
                    terms = self.evaluate(state.weights, data)
                    best = best.after(
                        state.weights, terms.get(f"{name}_error", terms[f"{name}_loss"])
                    )
                if step == ramp.last or best.misses >= stopping.patience:
                    yield TrainState(best.weights, state.optimizers, best), ramp.last, reports
                    return
                yield state._replace(best=best), step, reports

    def evaluate(self, weights: Any, data: Any) -> dict[str, float]:
        report = self._evaluate(self._layout.placed(pinned(weights)), devices.replicate(data))
        return {name: float(value) for name, value in report.items()}

    def run(
        self,
        weights: Any,
        data: Any,
        steps: int,
        directory: str | os.PathLike[str],
        evaluate_at: Collection[int] = (),
        checkpoint_at: Collection[int] = (),
        histograms: bool = False,
    ) -> Any:
        """Trains up to `steps`, from the directory's checkpoint if any, and returns the weights.

        Each evaluation adds a row to `metrics.jsonl` and `tb/`, with the latest step's report,
        and with `histograms` one of each weight.
        """
        journal = Journal(Path(directory), Path(directory) / "metrics.jsonl")
        state, step = journal.restore(self.start(weights)), journal.step
        board = metrics.Board(Path(directory) / "tb", lambda row: (row["step"], time.time(), row))
        with closing(board):
            journal.rewind(board)
            for end in sorted(
                n for n in {*evaluate_at, *checkpoint_at, steps} if step < n <= steps
            ):
                [(state, step, reports)] = deque(self.advance(state, data, step, end), maxlen=1)
                if step in evaluate_at:
                    latest = {name: float(values[-1]) for name, values in reports.items()}
                    row: metrics.Row = {
                        "step": step,
                        **latest,
                        **self.evaluate(state.weights, data),
                    }
                    if histograms:
                        arrays = trees.to_arrays({"weights": state.weights})
                        row[metrics.HISTOGRAMS] = metrics.histograms(arrays)
                    journal.add_row(row)
                if step in checkpoint_at or step == steps:
                    journal.save(step, state)
        return unpinned(state.weights)


def _step(
    task: Task, index: int, state: TrainState, data: Any, clock: Clock
) -> tuple[TrainState, Scalars]:
    optimizers = list(state.optimizers)
    weights, optimizers[index], report = update.train_step(
        task, state.weights, optimizers[index], data, *clock
    )
    return TrainState(weights, tuple(optimizers), state.best), report


def _evaluate(tasks: Sequence[EvalTask], weights: Any, data: Any) -> Scalars:
    return {
        f"{task.name}_{term}": value
        for task in tasks
        for term, value in update.evaluate(task, weights, data).items()
    }
