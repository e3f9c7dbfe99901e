"""The SimPLe loop: collect, train the world model, train the policy inside it, evaluate."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from simple_rl.pipeline.journal import Journal
from simple_rl.pipeline.learning import Clone, TrainInDreams, TrainModel, TrainOnReal
from simple_rl.pipeline.mode import Context, Mode, Span
from simple_rl.pipeline.real import Collect, Evaluate
from simple_rl.pipeline.state import State
from simple_rl.process import progress
from simple_rl.process.errors import Error
from simple_rl.process.signals import stop
from simple_rl.storage.restarter import Restarter
from simple_rl.training.slices import add_up

# Gets each finished epoch's number and score, and returns True to stop the run there.
Callback = Callable[[int, float | None], bool | None]


def train_epochs(context: Context, state: State, callback: Callback | None = None) -> None:
    in_dreams = TrainInDreams(context)
    modes = [
        Clone(context),
        Collect(context),
        TrainOnReal(context),
        TrainModel(context),
        in_dreams,
        Evaluate(context),
    ]
    with ThreadPoolExecutor(1) as threads:
        if state.model is not None:
            in_dreams.compile_early(state, threads)
        run_epochs(context, modes, state, callback)


def run_epochs(
    context: Context, modes: Sequence[Mode], state: State, callback: Callback | None = None
) -> None:
    journal, ledger = context.journal, context.journal.ledger
    for epoch in range(ledger.epoch, context.settings.n_epochs):
        due = [mode for mode in modes if mode.steps(epoch)]
        for mode in due:
            stop.check()
            first = ledger.epoch_began_at.get(mode.name, 0)
            last = ledger.target(mode.name, mode.steps(epoch))
            restarter = Restarter(mode.name, journal.directory.checkpoints, last)
            if not restarter.should_skip:
                with restarter.training_loop():
                    span = Span(epoch, first, last - restarter.steps_to_go, last)
                    state = _run_mode(journal, mode, state, span, closes_epoch=mode is due[-1])
        if ledger.epoch == epoch:  # Nothing was left for its last mode to do.
            ledger.close_epoch()
            journal.save(state)
        if callback and callback(epoch, ledger.score):
            return


def _run_mode(journal: Journal, mode: Mode, state: State, span: Span, closes_epoch: bool) -> State:
    """Saves on the clock, on a signal, and at the end along with the mode's row of metrics."""
    ledger, steps = journal.ledger, span.last - span.first
    label = progress.title(mode.name, span.epoch, mode.settings.n_epochs)
    ledger.open_mode(mode.name)
    began, step = time.monotonic() - ledger.seconds, span.now
    try:
        with (
            progress.bar(label, span.now - span.first, steps) as show,
            closing(mode.work(state, span)) as work,
        ):
            for state, step, reports in work:
                stop.unsaved_work = mode.learns
                ledger.local_steps[mode.name] = step
                ledger.totals = add_up(ledger.totals, reports)
                ledger.seconds = time.monotonic() - began
                show(step - span.first)
                if journal.due and step < span.last:
                    journal.save(state)
                    stop.check()
        row = {name: total / steps for name, total in ledger.totals.items()}
        row = {"steps": steps * mode.steps_in_each(), **row, **mode.finish(state, span)}
        row = ledger.close_mode(mode.name, row, seconds=time.monotonic() - began)
        if mode.changes_policy or closes_epoch:
            journal.export(state)
        if closes_epoch:
            ledger.close_epoch()
        journal.save(state, row)
    except FloatingPointError as error:
        raise Error(
            f"in {mode.name}, at its step {getattr(error, 'step', step)} (epoch {span.epoch}): "
            f"{error}. The last good checkpoint and policy are kept"
        ) from error
    progress.announce(label, row)
    return state
