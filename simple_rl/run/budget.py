"""Splits a budget of real steps into epochs, and between training and evaluation."""

import sys

from simple_rl.config import parsing
from simple_rl.core.errors import UsageError
from simple_rl.run.settings import SimPLe
from simple_rl.storage.counters import Counters

SHORT_EPOCH = 250  # Where episodes go on across epochs, and so a short one costs nothing.
SHORT_EPOCH_OF_FRAMES = 1000  # Their networks take longer to save, and learn less from a step.
STEPS, EPOCHS, SIZE = "SimPLe.steps", "SimPLe.n_epochs", "SimPLe.real_steps_per_epoch"


def in_epochs(
    table: parsing.Config, settings: SimPLe, before: SimPLe | None, counters: Counters
) -> dict[str, int | None]:
    """The bindings that spend `SimPLe.steps`. A run that has begun brings `before` and `counters`.

    The epochs do not depend on the budget, so an extended run equals one that asked for more.
    """
    if settings.training_steps is None:
        return {}
    order = list(table.bindings)
    if EPOCHS in order and order.index(EPOCHS) > order.index(STEPS):
        return {STEPS: None}
    if settings.offline:
        raise UsageError(f"--steps counts real steps, and with {SIZE} = 0 there are none")
    size = settings.real_steps_per_epoch
    if SIZE not in order or table.bindings[SIZE].ours:
        short = (SHORT_EPOCH_OF_FRAMES if settings.images else SHORT_EPOCH) * settings.real_streams
        short = short if settings.continue_episodes else size
        size = before.real_steps_per_epoch if before else short
    collected, taken = "collect" in counters.modes_done, _taken(counters)
    epochs = counters.epoch + collected + max(-(-(settings.training_steps - taken) // size), 0)
    if before and (before.steps, before.real_steps_per_epoch) == (settings.steps, size):
        epochs = max(epochs, before.n_epochs)  # A larger share for evaluation takes no epoch away.
    return {SIZE: size, EPOCHS: epochs}


def for_training(settings: SimPLe, counters: Counters) -> int:
    """In the whole run. Earlier epochs may have had another size."""
    collected = "collect" in counters.modes_done
    epochs = settings.n_epochs - counters.epoch - collected
    planned = _taken(counters) + epochs * settings.real_steps_per_epoch
    return min(planned, settings.training_steps or planned)


def _taken(counters: Counters) -> int:
    """By the collections that are complete."""
    collected = "collect" in counters.modes_done
    return counters.real_steps if collected else counters.epoch_began_at.get("collect", 0)


def for_evaluation(settings: SimPLe, counters: Counters, spent: int, first: bool = False) -> int:
    """The steps that evaluation may still take, after it has `spent` some.

    The `first` episode after the last epoch may take more, so that every run gets a score.
    """
    training = for_training(settings, counters)
    if settings.steps and not settings.env.repeatable:
        return settings.steps - max(training, counters.real_steps) - counters.repeated_steps - spent
    if settings.eval.episodes is not None or settings.offline:
        return sys.maxsize
    if first:
        return training - spent if spent < training else training
    return training // 4 - spent
