"""The SimPLe loop (Kaiser et al., 2019): a lock-step schedule over the collector and the learner.

collect --> store --> train the model --> train the policy in it --> evaluate
   ^                                                |
   +-------------- a snapshot of the policy --------+
"""

from collections.abc import Callable

from simple_rl.envs.stepping import Behavior
from simple_rl.run import exploration
from simple_rl.run.collector import Collect
from simple_rl.run.context import Run
from simple_rl.run.evaluator import Evaluate
from simple_rl.run.model_training import TrainModel
from simple_rl.run.policy_training import Clone, TrainOnReal, TrainWithModel
from simple_rl.run.resumable import run_mode
from simple_rl.run.state import State

# Gets each finished epoch's number and score, and returns True to stop the run there.
Callback = Callable[[int, float | None], bool | None]


def train(run: Run, state: State, callback: Callback | None = None) -> None:
    """Each mode skips what the Restarter says that it has finished, or what is not set up."""
    data, counters, first = run.data, run.files.counters, run.files.counters.epoch
    clone, train_on_real = Clone(data), TrainOnReal(data)
    train_model, train_policy = TrainModel(data), TrainWithModel(data)
    with train_policy.compiling_early(state):
        for number in range(first, run.settings.n_epochs):
            data.read(last_epoch=number - 1)
            state = run_mode(run, clone, state)
            run_mode(run, Collect(run, exploration.behavior(data, state.agent, run.epoch)), state)

            data.read(last_epoch=number)
            state = run_mode(run, train_on_real, state)
            state = run_mode(run, train_model, state)
            state = run_mode(run, train_policy, state)

            run_mode(run, Evaluate(run), state)
            run.files.close_epoch(state)
            if callback and callback(number, counters.score):
                return


def record(run: Run, state: State, behavior: Behavior) -> None:
    """The schedule of `simple-rl collect`: one epoch, with no learner."""
    run_mode(run, Collect(run, behavior), state)
    run.files.close_epoch(state)
