"""A mode is one kind of work, such as collecting or training the model, with its own steps.

A mode knows nothing of the schedule that runs it. Those that learn see only a `Dataset`.
"""

import abc
import math
from collections.abc import Generator, Mapping
from typing import NamedTuple

from simple_rl.run.dataset import Dataset
from simple_rl.run.state import State
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer.slices import Reports


class Epoch(NamedTuple):
    number: int
    earlier_steps: int  # Real steps, before this epoch and in it.
    new_steps: int
    skipped: int = 0  # Earlier epochs after which nothing was learned.

    @property
    def round(self) -> int:
        """The number of earlier rounds of learning."""
        return self.number - self.skipped

    def update_share(self, taper: int | None) -> float:
        """The share of its updates that a new step gets: one among many changes less."""
        return math.sqrt(taper / max(self.earlier_steps, taper)) if taper else 1.0


class Span(NamedTuple):
    """A mode's local steps in one epoch: from `first` to `last`, with those before `now` done."""

    epoch: Epoch
    first: int
    now: int
    last: int
    local_steps: Mapping[str, int]  # Every mode's, as this one was entered.


# Yields the state, the next local step, and what the steps since the last yield reported.
Work = Generator[tuple[State, int, Reports], None, None]


class Mode(abc.ABC):
    name: str
    changes_policy = False

    @abc.abstractmethod
    def steps(self, epoch: Epoch) -> int:
        """How many local steps the mode takes in this epoch."""

    @abc.abstractmethod
    def work(self, state: State, span: Span) -> Work:
        """Takes the steps that are left, and yields wherever a checkpoint could be saved."""

    def placed(self, state: State) -> State:
        """As `work` is to get it."""
        return state

    def gathered(self, state: State) -> State:
        """What `work` has yielded last, as it can be saved."""
        return state

    def progress(self, span: Span, step: int) -> tuple[int, int]:
        """The steps that are shown as done, and their most."""
        return step - span.first, span.last - span.first

    def finish(self, state: State, span: Span) -> Row:
        """What the mode's row of metrics holds, beside the means of its steps' reports."""
        return {}

    def distributions(self, state: State, span: Span) -> Arrays:
        """What `Saving.histograms` shows of the mode's end."""
        return {}


class LearnerMode(Mode):
    """It learns from a fixed prefix of the store. Its progress is lost unless it is saved."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.settings = data, data.settings

    def placed(self, state: State) -> State:
        return self.settings.devices.placed(state)


class CollectorMode(Mode):
    """It runs a snapshot of the policy in the real env. What it finishes goes straight to disk."""

    @abc.abstractmethod
    def stored(self, epoch: int) -> int:
        """How many of this epoch's local steps are on disk."""
