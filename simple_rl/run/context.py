"""An open run: what its modes and its schedule share."""

from dataclasses import dataclass

from simple_rl.envs.pool import EnvPool
from simple_rl.run import budget
from simple_rl.run.dataset import Dataset
from simple_rl.run.mode import Epoch
from simple_rl.run.run_files import RunFiles
from simple_rl.run.settings import SimPLe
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

    def __post_init__(self) -> None:
        """A kill may have left steps in the files that no checkpoint has counted."""
        counters, stored = self.files.counters, self.files.episodes.collected_steps
        self._earlier_calls = counters.repeated_steps + max(
            counters.real_steps + counters.eval_steps, stored + self.files.scored_steps
        )

    @property
    def epoch(self) -> Epoch:
        return budget.current_epoch(self.settings, self.files.counters)

    @property
    def calls(self) -> int:
        """How often the env's `step` has been called, in the whole run."""
        return self._earlier_calls + (self.envs.steps if self.envs else 0)

    def count_repeats(self) -> None:
        """While no env is stepping. A call that led to no stored step has to be made again."""
        counters = self.files.counters
        counters.repeated_steps = max(self.calls - counters.real_steps - counters.eval_steps, 0)
