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
        size = before.value(SIZE, short if settings.continue_episodes else size)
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
    """The budget may cut the last one short."""
    earlier = counters.epoch_began_at.get("collect", 0)
    left = (settings.training_steps or sys.maxsize) - earlier
    return Epoch(counters.epoch, earlier, max(min(settings.real_steps_per_epoch, left), 0))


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
