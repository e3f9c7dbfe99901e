"""The schedule for a real system: the env runs on, and the learner follows as fast as it can.

this thread:  collect --> collect --> collect --> collect --> evaluate --> close the env
                 |           ^  |                    ^           ^
another:         +--> learn -+  +--> learn ----------+-> learn --+       (in `LearnerProcess`)

The learner skips the epochs that it has fallen behind on, but reads all their steps. If at the end
it has not seen half of the steps, the env is closed, the learner finishes, and evaluation opens the
env again.
"""

import gc
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

from simple_rl.core.errors import Error
from simple_rl.core.signals import stop
from simple_rl.envs.stepping import controller_behavior
from simple_rl.policies import acting
from simple_rl.policies.distributions import Sampling
from simple_rl.run import budget, hidden_state
from simple_rl.run.collector import Collect
from simple_rl.run.context import Run
from simple_rl.run.evaluator import Evaluate
from simple_rl.run.exploration import Snapshot, collection
from simple_rl.run.learner_process import WATCH_SECONDS, Cancelled, LearnerProcess, RemoteLearning
from simple_rl.run.mode import CollectorMode, Epoch, Span, Work
from simple_rl.run.resumable import run_mode
from simple_rl.run.schedule import Callback, Learning
from simple_rl.run.state import State
from simple_rl.storage.shards import SYNC_SECONDS

SWITCH_SECONDS = 0.0002  # The longest that the control loop waits for the interpreter each time.


def train(run: Run, state: State, process: LearnerProcess, callback: Callback | None) -> None:
    process.give_way()
    _Schedule(run, state, callback).train(process)


class _Schedule:
    def __init__(self, run: Run, state: State, callback: Callback | None) -> None:
        self.run, self.state, self.callback = run, state, callback
        self.last = run.settings.n_epochs - 1
        self.collected = run.files.counters.collected[0]  # Epochs.
        self.final: Snapshot | None = None  # Once it is chosen, nothing more is learned.
        self.stopping = False

    def train(self, process: LearnerProcess) -> None:
        run, files = self.run, self.run.files
        learner = RemoteLearning(process, run, self._check)
        try:
            with learner.started(self.state):
                self._prepare(learner)
                if not self._side_by_side(learner):
                    return
        finally:
            self._settle()
        snapshot = self.final or self.snapshot
        run_mode(run, Evaluate(run, snapshot, self.last), self.state)
        files.close_epoch(self.state)
        if self.callback:
            self.callback(self.last, files.counters.score)

    def _check(self) -> None:
        stop.check()
        if self.stopping or self.final:
            raise Cancelled

    def _prepare(self, learner: Learning) -> None:
        """All that can be done before the env's first reset."""
        run, settings = self.run, self.run.settings
        summary = learner.read(run.files.counters.epoch - 1)
        for mode in learner.before:
            self.state = run_mode(run, mode, self.state)
        self.snapshot = Snapshot.of(run, self.state.agent, summary)
        if any(score["epoch"] == self.last for score in run.files.scores):
            self.final = self.snapshot  # It is the one whose evaluation was under way.
        explorer = settings.learner.explorer(self.state.agent)
        for sampling in settings.collection_sampling, Sampling(0):
            acting.warm_up(acting.behavior(explorer, sampling), run.codecs.layouts)

    def _side_by_side(self, learner: Learning) -> bool:
        """Whether the run is to go on to its end."""
        assert self.run.envs is not None
        epochs = budget.epochs_to_collect(self.run.settings, self.run.files.counters)
        with ThreadPoolExecutor(1) as threads:
            learning = threads.submit(self._learn, learner)
            try:
                with _real_time(self.run), suppress(Cancelled):
                    self._control(epochs, learning)
                self.run.envs.close_envs()
                return learning.result()
            finally:
                self.stopping = True
                self.run.envs.close_envs()

    def _control(self, epochs: list[Epoch], learning: Future[bool]) -> None:
        run = self.run

        def step_through(mode: CollectorMode, epoch: Epoch) -> None:
            span = Span(epoch, 0, 0, mode.steps(epoch), {})
            with closing(mode.work(self.state, span)) as work:
                for _ in work:
                    if learning.done() and not learning.result():
                        raise Cancelled

        for epoch in epochs:
            step_through(collection(run, self.snapshot, epoch.number), epoch)
            self.collected = epoch.number + 1
        snapshot = self.final or self.snapshot
        evaluate, epoch = Evaluate(run, snapshot, self.last), Epoch(self.last, 0, 0)
        kept_up = snapshot.learned and snapshot.data.steps >= run.files.episodes.collected_steps / 2
        if (self.final or (epochs and kept_up)) and evaluate.steps(epoch):
            self.final = snapshot
            step_through(evaluate, epoch)

    def _learn(self, learner: Learning) -> bool:
        """Keeps the books of every epoch but for closing the last. False if it was stopped."""
        run, files = self.run, self.run.files
        for number in range(files.counters.epoch, self.last + 1):
            while self.collected <= number:
                if self.stopping:
                    return False
                time.sleep(WATCH_SECONDS)
            behind = number + 1 < self.collected <= self.last
            run_mode(run, _Stored(run), self.state)
            hidden_state.check(run)
            learns = run.settings.learns_after(number) and not behind and not self.final
            if learns:
                with suppress(Cancelled):
                    summary = learner.read(number)
                    for mode in learner.after:
                        self.state = run_mode(run, mode, self.state)
                    self.snapshot = Snapshot.of(run, self.state.agent, summary)
            if self.stopping:
                return False
            if self.final:
                self.state = self.state._replace(agent=self.final.agent)
                files.counters.cleared = self.final.cleared
                files.save(self.state)
            if number < self.last:
                files.close_epoch(self.state, skipped=not learns)
                if self.callback and self.callback(number, files.counters.score):
                    return False
        return True

    def _settle(self) -> None:
        """However the env was left, a checkpoint gets the count of its steps."""
        with suppress(Error):  # The first failure is the one to report.
            self.run.count_repeats()
            self.run.files.save(self.run.files.saved_state or self.state)


class _Stored(Collect):
    """The books of an epoch whose steps the control loop has stored."""

    def __init__(self, run: Run) -> None:
        super().__init__(run, controller_behavior)

    def work(self, state: State, span: Span) -> Work:
        yield state, span.last, {}


@contextmanager
def _real_time(run: Run) -> Iterator[None]:
    """Spares the control loop three long waits: for the disk, the interpreter and its collector."""
    done, interval = threading.Event(), sys.getswitchinterval()

    def keep_syncing() -> None:
        with suppress(Error):  # The next checkpoint reports it.
            while not done.wait(SYNC_SECONDS):
                run.files.sync()

    syncing = threading.Thread(target=keep_syncing)
    syncing.start()
    run.stepping, run.files.episodes.syncs_itself = True, False
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)
        run.stepping, run.files.episodes.syncs_itself = False, True
        done.set()
        syncing.join()
