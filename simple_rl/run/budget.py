"""Splits a budget of real steps into epochs, and between training and evaluation."""

import math
import sys

from simple_rl.config.parsing import Config
from simple_rl.core.errors import UsageError
from simple_rl.run.mode import Epoch
from simple_rl.run.settings import SimPLe, stored_config
from simple_rl.storage.counters import Counters
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.status import read_counters

SHORT_EPOCH = 250  # Where episodes go on across epochs, and so a short one costs nothing.
SHORT_EPOCH_OF_FRAMES = 1000  # Their networks take longer to save, and learn less from a step.
LEAST_EPOCHS = 10  # Beside a baseline, so that a candidate has the time to earn its freedom.
STEPS, EPOCHS, SIZE = "SimPLe.steps", "SimPLe.n_epochs", "SimPLe.real_steps_per_epoch"


def in_epochs(config: Config, settings: SimPLe, directory: RunDirectory) -> dict[str, int | None]:
    """The settings of `SimPLe` that spend its `steps`, from where the run stands.

    The epochs do not depend on the budget, so an extended run equals one that asked for more.
    """
    if settings.training_steps is None:
        return {}
    order = list(config.bindings)
    if EPOCHS in order and order.index(EPOCHS) > order.index(STEPS):
        return {"steps": None}
    if settings.offline:
        raise UsageError(f"--steps counts real steps, and with {SIZE} = 0 there are none")
    before = stored_config(directory) if directory.begun else Config()
    size = settings.real_steps_per_epoch
    if SIZE not in order or config.bindings[SIZE].ours:
        short = (SHORT_EPOCH_OF_FRAMES if settings.images else SHORT_EPOCH) * settings.real_streams
        if settings.baseline.controller:
            short = min(size, max(settings.training_steps // LEAST_EPOCHS, settings.real_streams))
        fitted = settings.continue_episodes or settings.baseline.controller
        size = before.value(SIZE, short if fitted else size)
    done, taken = read_counters(directory).collected
    epochs = done + max(math.ceil((settings.training_steps - taken) / size), 0)
    if (before.value(STEPS), before.value(SIZE)) == (settings.steps, size):
        epochs = max(epochs, before.value(EPOCHS))  # A larger share for evaluation takes none away.
    return {"real_steps_per_epoch": size, "n_epochs": epochs}


def for_training(settings: SimPLe, counters: Counters) -> int:
    """In the whole run. Earlier epochs may have had another size."""
    done, taken = counters.collected
    planned = taken + (settings.n_epochs - done) * settings.real_steps_per_epoch
    return min(planned, settings.training_steps or planned)


def current_epoch(settings: SimPLe, counters: Counters) -> Epoch:
    earlier = counters.epoch_began_at.get("collect", 0)
    return _epoch(settings, counters.epoch, earlier)._replace(skipped=counters.skipped_epochs)


def epochs_to_collect(settings: SimPLe, counters: Counters) -> list[Epoch]:
    epochs, (first, earlier) = [], counters.collected
    for number in range(first, settings.n_epochs):
        epochs.append(_epoch(settings, number, earlier))
        if number == first and (counted := counters.real_steps - earlier):
            # As in `Counters.target`: a mode that is under way takes a step more to end.
            epochs[0] = epochs[0]._replace(new_steps=max(epochs[0].new_steps, counted + 1))
        earlier += epochs[-1].new_steps
    return epochs


def _epoch(settings: SimPLe, number: int, earlier: int) -> Epoch:
    """The budget may cut the last one short."""
    left = (settings.training_steps or sys.maxsize) - earlier
    return Epoch(number, earlier, max(min(settings.real_steps_per_epoch, left), 0))


def for_evaluation(settings: SimPLe, counters: Counters, spent: int, first: bool = False) -> int:
    """The steps that evaluation may still take, after it has `spent` some.

    The `first` episode after the last epoch may take more, so that every run gets a score.
    """
    training = for_training(settings, counters)
    if settings.steps and settings.counts_every_step:
        # A simulator's repeats after a stop do not count, or the stop would change the result.
        lost = 0 if settings.env.repeatable else counters.repeated_steps
        return settings.steps - max(training, counters.real_steps) - lost - spent
    if settings.eval.episodes is not None or settings.offline:
        return sys.maxsize
    if first:
        return training - spent if spent < training else training
    return training // 4 - spent
