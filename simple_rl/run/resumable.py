"""Runs one mode of an epoch under the Restarter, with checkpoints, progress and metrics."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress

from simple_rl.core import machine, progress
from simple_rl.core.errors import Error
from simple_rl.core.signals import stop
from simple_rl.run.context import Run
from simple_rl.run.mode import CollectorMode, LearnerMode, Mode, Span
from simple_rl.run.state import State
from simple_rl.storage.metrics import HISTOGRAMS, Row, histograms
from simple_rl.storage.restarter import Restarter
from simple_rl.trainer import devices
from simple_rl.trainer.slices import add_up


def run_mode(run: Run, mode: Mode, state: State) -> State:
    files, counters, epoch = run.files, run.files.counters, run.epoch
    if not (steps := mode.steps(epoch)):
        return state
    stop.check()
    last = counters.target(mode.name, steps)
    restarter = Restarter(mode.name, files.directory.checkpoints, last)
    if restarter.should_skip:
        return state
    first, now = counters.epoch_began_at.get(mode.name, 0), last - restarter.steps_to_go
    span = Span(epoch, first, now, last, counters.local_steps)
    # An env may compute in JAX too, at the precision that its user chose.
    precision = devices.single_precision() if isinstance(mode, LearnerMode) else nullcontext()
    with restarter.training_loop(), precision:
        state = _work(run, mode, state, span, others=restarter.target_global_step - last)
    machine.return_freed_memory()
    return state


def _work(run: Run, mode: Mode, state: State, span: Span, others: int) -> State:
    """Saves on the clock, on a signal, and at the end. A global step is `others` + a local one."""
    files, counters, learns = run.files, run.files.counters, isinstance(mode, LearnerMode)
    label = progress.title(mode.name, span.epoch.number, run.settings.n_epochs)
    counters.open_mode(mode.name)
    began, step = time.monotonic() - counters.seconds, span.now
    try:
        with (
            _counting_calls(run, mode, state, span, others),
            progress.bar(label, *mode.progress(span, step), lines=not learns) as show,
            closing(mode.work(mode.placed(state), span)) as work,
        ):
            for state, step, reports in work:
                stop.unsaved_work = learns
                counters.totals = add_up(counters.totals, reports)
                counters.seconds = time.monotonic() - began
                show(mode.progress(span, step)[0])
                if files.due and step < span.last:
                    gathered = mode.gathered(state)
                    files.advance(others + step)
                    files.save(gathered)
                    stop.check()
        # A remote learner can be interrupted, so it is asked before its steps are counted as done.
        state = mode.gathered(state)
        findings = mode.finish(state, span) if learns else {}
        files.advance(others + span.last)
        if not learns:
            run.count_repeats()
            findings = mode.finish(state, span)
        steps = counters.totals.get("steps", span.last - span.first)
        row: Row = {name: total / steps for name, total in counters.totals.items()}
        row |= {"steps": steps} | findings
        row = counters.close_mode(mode.name, row, seconds=time.monotonic() - began)
        if run.settings.saving.histograms:
            row[HISTOGRAMS] = histograms(mode.distributions(state, span))
        if mode.changes_policy:
            files.export(state)
        if mode.name == "eval" and row["return"] == counters.best_return:
            files.export(state, best=True)
        files.save(state, row)
    except FloatingPointError as error:
        raise Error(
            f"in {mode.name}, at its step {getattr(error, 'step', step)} (epoch "
            f"{span.epoch.number}): {error}. The last good checkpoint and policy are kept"
        ) from error
    progress.announce(label, row)
    return state


@contextmanager
def _counting_calls(run: Run, mode: Mode, state: State, span: Span, others: int) -> Iterator[None]:
    """However a mode leaves the env, a checkpoint gets the count of its steps."""
    try:
        yield
    except BaseException:
        if isinstance(mode, CollectorMode):
            stored = span.first + mode.stored(span.epoch.number)
            with suppress(Error):  # The first failure is the one to report.
                run.files.advance(others + min(max(stored, span.now), span.last - 1))
                run.count_repeats()
                run.files.save(state)
        raise
