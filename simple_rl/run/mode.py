"""What the modes of an epoch have in common."""

import abc
import math
import sys
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

from simple_rl.data.batches import Buffer
from simple_rl.data.episodes import INITIAL
from simple_rl.data.replay import Relabel, Replay
from simple_rl.envs.pool import EnvPool
from simple_rl.run.run_files import RunFiles
from simple_rl.run.settings import SimPLe
from simple_rl.run.state import State
from simple_rl.spaces.codec import Codecs
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices
from simple_rl.trainer.slices import Reports


@dataclass
class Run:
    """An open run."""

    settings: SimPLe
    codecs: Codecs
    time_limit: int | None
    envs: EnvPool | None  # None where no real step is to be taken.
    files: RunFiles
    replay: Replay
    buffer: Buffer  # The steps that have been ingested, on the device.
    relabel: Relabel | None = None
    ingested: int = INITIAL - 1
    accept_changes: bool = False

    def __post_init__(self) -> None:
        """A kill may have left steps in the files that no checkpoint has counted."""
        counters, stored = self.files.counters, self.files.episodes.collected_steps
        self._earlier_calls = counters.repeated_steps + max(
            counters.real_steps + counters.eval_steps, stored + self.files.scored_steps
        )

    @property
    def calls(self) -> int:
        """How often the env's `step` has been called, in the whole run."""
        return self._earlier_calls + (self.envs.steps if self.envs else 0)

    def count_steps(self) -> None:
        """While no env is stepping. A call that led to no stored step has to be made again."""
        counters = self.files.counters
        counters.repeated_steps = max(self.calls - counters.real_steps - counters.eval_steps, 0)

    @property
    def earlier_steps(self) -> int:
        """The real steps of the epochs before the current one."""
        return self.files.counters.epoch_began_at.get("collect", 0)

    @property
    def new_steps(self) -> int:
        """The real steps of the current epoch. The budget may cut the last one short."""
        left = (self.settings.training_steps or sys.maxsize) - self.earlier_steps
        return max(min(self.settings.real_steps_per_epoch, left), 0)

    @property
    def effort(self) -> float:
        """The share of its updates that a new step gets: one among many changes less."""
        taper = self.settings.taper
        return math.sqrt(taper / max(self.earlier_steps, taper)) if taper else 1.0

    def ingest(self, epoch: int) -> None:
        """Brings the stored episodes up to the end of `epoch` into the replay and the buffer."""
        epochs = range(self.ingested + 1, epoch + 1)
        for each in epochs:
            self.replay.extend(self.files.episodes.records(each), each == INITIAL, self.relabel)
        if epochs:
            self.buffer, self.ingested = devices.replicate(self.replay.buffer()), epoch


class Span(NamedTuple):
    """A mode's local steps in one epoch: from `first` to `last`, with those before `now` done."""

    epoch: int
    first: int
    now: int
    last: int


# Yields the state, the next local step, and what the steps since the last yield reported.
Work = Generator[tuple[State, int, Reports], None, None]


class Mode(abc.ABC):
    name: str
    learns = True  # Whether it reads the buffer, and its progress is lost unless it is saved.
    changes_policy = False

    def __init__(self, run: Run) -> None:
        self.run, self.settings = run, run.settings

    @abc.abstractmethod
    def steps(self, epoch: int) -> int:
        """How many local steps the mode takes in this epoch."""

    def sees(self, epoch: int) -> int:
        """The last epoch whose real steps it learns from."""
        return epoch

    @abc.abstractmethod
    def work(self, state: State, span: Span) -> Work:
        """Takes the steps that are left, and yields wherever a checkpoint could be saved."""

    def progress(self, span: Span, step: int) -> tuple[int, int]:
        """The steps that are shown as done, and their most."""
        return step - span.first, span.last - span.first

    def finish(self, state: State, span: Span) -> Row:
        """What the mode's row of metrics holds, beside the means of its steps' reports."""
        return {}

    def distributions(self, state: State, span: Span) -> Arrays:
        """What `Saving.histograms` shows of the mode's end."""
        return {}

    def steps_in_each(self) -> int:
        """How many env steps one local step stands for, for the rate that is reported."""
        return 1


class RealMode(Mode):
    """It steps the real env, and what it finishes goes straight to disk."""

    learns = False

    @abc.abstractmethod
    def stored(self, epoch: int) -> int:
        """How many of this epoch's local steps are on disk."""
