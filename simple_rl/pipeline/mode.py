"""What the modes of an epoch have in common."""

import abc
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

from simple_rl.data.batches import Buffer
from simple_rl.data.episodes import INITIAL
from simple_rl.data.replay import Replay
from simple_rl.envs.codec import Codecs
from simple_rl.envs.workers import RealEnvs
from simple_rl.pipeline.journal import Journal
from simple_rl.pipeline.settings import SimPLe
from simple_rl.pipeline.state import State
from simple_rl.policies.acting import Actor
from simple_rl.storage.metrics import Row
from simple_rl.training import devices
from simple_rl.training.slices import Reports


@dataclass
class Context:
    settings: SimPLe
    codecs: Codecs
    envs: RealEnvs
    journal: Journal
    actor: Actor
    replay: Replay
    _next_epoch: int = INITIAL
    _buffer: Buffer | None = None

    def buffer(self, epoch: int) -> Buffer:
        """The real steps up to the end of `epoch`, on the device."""
        while self._next_epoch <= epoch:
            episodes = self.journal.store.episodes(self._next_epoch)
            self.replay.extend(episodes, initial=self._next_epoch == INITIAL)
            self._next_epoch, self._buffer = self._next_epoch + 1, None
        self._buffer = self._buffer or devices.replicate(self.replay.buffer())
        return self._buffer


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
    learns = True  # Whether its progress is lost unless a checkpoint is saved.
    changes_policy = False

    def __init__(self, context: Context) -> None:
        self.context, self.settings = context, context.settings

    @abc.abstractmethod
    def steps(self, epoch: int) -> int:
        """How many local steps the mode takes in this epoch."""

    @abc.abstractmethod
    def work(self, state: State, span: Span) -> Work:
        """Takes the steps that are left, and yields wherever a checkpoint could be saved."""

    def finish(self, state: State, span: Span) -> Row:
        """What the mode's row of metrics holds, beside the means of its steps' reports."""
        return {}

    def steps_in_each(self) -> int:
        """How many env steps one local step stands for, for the rate that is reported."""
        return 1
