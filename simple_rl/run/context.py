"""An open run: what its modes and its schedule share."""

from dataclasses import dataclass

from simple_rl.envs.pool import EnvPool
from simple_rl.run import budget
from simple_rl.run.dataset import Dataset
from simple_rl.run.mode import Epoch
from simple_rl.run.run_files import RunFiles
from simple_rl.run.settings import SimPLe
from simple_rl.run.trials import Trials
from simple_rl.spaces.codec import Codecs


@dataclass
class Run:
    settings: SimPLe
    codecs: Codecs
    time_limit: int | None
    envs: EnvPool | None  # None where no real step is to be taken.
    files: RunFiles
    data: Dataset
    accept_changes: bool = False
    stepping: bool = False  # Whether the env runs on beside the modes.

    def __post_init__(self) -> None:
        """A kill may have left steps in the files that no checkpoint has counted."""
        counters, stored = self.files.counters, self.files.episodes.collected_steps
        self.trials = Trials(self.files.episodes, self.settings.baseline)
        self._earlier_calls = counters.repeated_steps + max(
            counters.real_steps + counters.eval_steps, stored + self.files.scored_steps
        )
        self._earlier_calls -= self.envs.steps if self.envs else 0  # If it was left open.

    @property
    def epoch(self) -> Epoch:
        return budget.current_epoch(self.settings, self.files.counters)

    @property
    def calls(self) -> int:
        """How often the env's `step` has been called, in the whole run."""
        return self._earlier_calls + (self.envs.steps if self.envs else 0)

    def count_repeats(self) -> None:
        """A call that led to no stored step has to be made again."""
        counters, repeatable = self.files.counters, self.settings.env.repeatable
        stored = counters.real_steps if repeatable else self.files.episodes.collected_steps
        if not self.stepping:  # Or the step in flight would count.
            counters.repeated_steps = max(self.calls - stored - counters.eval_steps, 0)
