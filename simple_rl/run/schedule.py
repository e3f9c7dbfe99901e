"""The SimPLe loop: collect, train the world model, train the policy inside it, evaluate."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress

from simple_rl.core import machine, progress
from simple_rl.core.errors import Error
from simple_rl.core.signals import stop
from simple_rl.run.collector import Collect
from simple_rl.run.evaluator import Evaluate
from simple_rl.run.mode import Mode, RealMode, Run, Span
from simple_rl.run.model_training import TrainModel
from simple_rl.run.policy_training import Clone, TrainOnReal, TrainWithModel
from simple_rl.run.state import State
from simple_rl.storage.metrics import HISTOGRAMS, Row, histograms
from simple_rl.storage.restarter import Restarter
from simple_rl.trainer import devices
from simple_rl.trainer.slices import add_up

# Gets each finished epoch's number and score, and returns True to stop the run there.
Callback = Callable[[int, float | None], bool | None]


def train_epochs(run: Run, state: State, callback: Callback | None = None) -> None:
    policy = TrainWithModel(run)
    modes = [Clone(run), Collect(run), TrainOnReal(run), TrainModel(run), policy, Evaluate(run)]
    with ThreadPoolExecutor(1) as threads:
        # On one core, two compilations at once would save no time and add up their memory.
        if state.model is not None and run.settings.trains_policy and machine.cores() > 1:
            policy.compile_early(state, threads)
        run_epochs(run, modes, state, callback)


def run_epochs(
    run: Run, modes: Sequence[Mode], state: State, callback: Callback | None = None
) -> None:
    counters, first_epoch = run.files.counters, run.files.counters.epoch
    for epoch in range(first_epoch, run.settings.n_epochs):
        due = [mode for mode in modes if mode.steps(epoch)]
        for mode in due:
            stop.check()
            if not mode.steps(epoch):  # Failed steps have used up its budget.
                continue
            first = counters.epoch_began_at.get(mode.name, 0)
            last = counters.target(mode.name, mode.steps(epoch))
            restarter = Restarter(mode.name, run.files.directory.checkpoints, last)
            if restarter.should_skip:
                continue
            if mode.learns:
                run.ingest(mode.sees(epoch))
            # An env may compute in JAX too, at the precision that its user chose.
            precision = devices.single_precision() if mode.learns else nullcontext()
            with restarter.training_loop(), precision:
                span = Span(epoch, first, last - restarter.steps_to_go, last)
                state = _run_mode(mode, state, span, restarter, closes_epoch=mode is due[-1])
            if epoch == first_epoch:
                machine.return_freed_memory()
        if counters.epoch == epoch:  # Nothing was left for its last mode to do.
            counters.close_epoch()
            run.files.save(state)
        if callback and callback(epoch, counters.score):
            return


def _run_mode(
    mode: Mode, state: State, span: Span, restarter: Restarter, closes_epoch: bool
) -> State:
    """Saves on the clock, on a signal, and at the end along with the mode's row of metrics."""
    files, counters, steps = mode.run.files, mode.run.files.counters, span.last - span.first
    label = progress.title(mode.name, span.epoch, mode.settings.n_epochs)
    counters.open_mode(mode.name)
    began, step = time.monotonic() - counters.seconds, span.now
    try:
        with (
            _counting_calls(mode, state, span, restarter),
            progress.bar(label, *mode.progress(span, step), lines=not mode.learns) as show,
            closing(mode.work(state, span)) as work,
        ):
            for state, step, reports in work:
                stop.unsaved_work = mode.learns
                counters.local_steps = restarter.counts_at(step)
                counters.totals = add_up(counters.totals, reports)
                counters.seconds = time.monotonic() - began
                show(mode.progress(span, step)[0])
                if files.due and step < span.last:
                    files.save(state)
                    stop.check()
        row: Row = {name: total / steps for name, total in counters.totals.items()}
        row = {"steps": steps * mode.steps_in_each(), **row, **mode.finish(state, span)}
        row = counters.close_mode(mode.name, row, seconds=time.monotonic() - began)
        if mode.settings.saving.histograms:
            row[HISTOGRAMS] = histograms(mode.distributions(state, span))
        _save_finished(mode, state, row, closes_epoch)
    except FloatingPointError as error:
        raise Error(
            f"in {mode.name}, at its step {getattr(error, 'step', step)} (epoch {span.epoch}): "
            f"{error}. The last good checkpoint and policy are kept"
        ) from error
    progress.announce(label, row)
    return state


@contextmanager
def _counting_calls(mode: Mode, state: State, span: Span, restarter: Restarter) -> Iterator[None]:
    """However a mode leaves the env, a checkpoint gets the count of its steps."""
    try:
        yield
    except BaseException:
        if isinstance(mode, RealMode):
            step = min(max(span.first + mode.stored(span.epoch), span.now), span.last - 1)
            mode.run.files.counters.local_steps = restarter.counts_at(step)
            mode.run.count_steps()
            with suppress(Error):  # The first failure is the one to report.
                mode.run.files.save(state)
        raise
    if isinstance(mode, RealMode):
        mode.run.count_steps()


def _save_finished(mode: Mode, state: State, row: Row, closes_epoch: bool) -> None:
    files, counters = mode.run.files, mode.run.files.counters
    if isinstance(mode, Evaluate) and row["return"] == counters.best_return:
        files.export(state, best=True)
    if mode.changes_policy or closes_epoch:
        files.export(state)
    if closes_epoch:
        counters.close_epoch()
    files.save(state, row)
