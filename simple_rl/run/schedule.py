"""The SimPLe loop (Kaiser et al., 2019): a lock-step schedule over the collector and the learner.

collect --> store --> train the model --> train the policy in it --> evaluate
   ^                                                |
   +-------------- a snapshot of the policy --------+
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from simple_rl.envs.stepping import Behavior
from simple_rl.run import hidden_state
from simple_rl.run.collector import Collect
from simple_rl.run.context import Run
from simple_rl.run.dataset import Dataset, Summary
from simple_rl.run.evaluator import Evaluate
from simple_rl.run.exploration import Snapshot, collection
from simple_rl.run.mode import LearnerMode
from simple_rl.run.model_training import TrainModel
from simple_rl.run.policy_training import Clone, TrainOnReal, TrainWithModel
from simple_rl.run.resumable import run_mode
from simple_rl.run.reward_training import TrainRewards
from simple_rl.run.screening import Screen
from simple_rl.run.state import State

# Gets each finished epoch's number and score, and returns True to stop the run there.
Callback = Callable[[int, float | None], bool | None]


class Learning:
    """The learner's modes: those that come `before` an epoch's steps, and those `after` them."""

    def __init__(self, data: Dataset) -> None:
        self._data, self.policy = data, TrainWithModel(data)
        self.before: list[LearnerMode] = []
        self.after = [TrainOnReal(data), TrainModel(data), TrainRewards(data)]
        self.after += [self.policy, Screen(data)]
        # Demonstrations are there from the start, but a baseline has to act first.
        (self.after if data.settings.baseline.controller else self.before).insert(0, Clone(data))

    def started(self, state: State) -> AbstractContextManager[None]:
        return self.policy.compiling_early(state)

    def read(self, last_epoch: int) -> Summary:
        self._data.read(last_epoch)
        return self._data.summary


def train(run: Run, state: State, learning: Learning, callback: Callback | None = None) -> None:
    """Each mode skips what the Restarter says that it has finished, or what is not set up."""
    counters = run.files.counters
    with learning.started(state):
        data = learning.read(last_epoch=counters.epoch - 1)
        for number in range(counters.epoch, run.settings.n_epochs):
            for mode in learning.before:
                state = run_mode(run, mode, state)
            run_mode(run, collection(run, Snapshot.of(run, state.agent, data), number), state)
            hidden_state.check(run)

            data = learning.read(last_epoch=number)
            learns = run.settings.learns_after(number)
            for mode in learning.after if learns else ():
                state = run_mode(run, mode, state)

            run_mode(run, Evaluate(run, Snapshot.of(run, state.agent, data), number), state)
            run.files.close_epoch(state, skipped=not learns)
            if callback and callback(number, counters.score):
                return


def record(run: Run, state: State, behavior: Behavior) -> None:
    """The schedule of `simple-rl collect`: one epoch, with no learner."""
    run_mode(run, Collect(run, behavior), state)
    run.files.close_epoch(state)
