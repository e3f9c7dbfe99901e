"""Where a run stands in its schedule. It is saved as the notes of each checkpoint."""

from dataclasses import dataclass, field
from typing import Self

from simple_rl.storage import metrics
from simple_rl.storage.checkpoints import Checkpoint

ACTING = "collect", "eval"  # The modes that do not learn.


@dataclass
class Counters:
    epoch: int = 0  # Epochs finished.
    local_steps: dict[str, int] = field(default_factory=dict)  # The checkpoint's own.
    epoch_began_at: dict[str, int] = field(default_factory=dict)  # Local steps, by mode.
    modes_done: list[str] = field(default_factory=list)  # In this epoch.
    skipped_epochs: int = 0  # Those after which nothing was learned.
    cleared: bool = False  # Whether the policy has passed its screening.
    steps_ahead: int = 0  # Stored, on a real system, beyond the learner's count.
    eval_steps: int = 0
    repeated_steps: int = 0
    eval_return: float | None = None
    score: float | None = None  # Of the epoch's evaluation, or else of its collection.
    best_return: float | None = None
    metrics_size: int = 0
    metrics_checksum: int | None = None
    evaluations_size: int = 0
    scores_from: int = 0  # Evaluation episodes before this one were taken under other settings.
    episode_sizes: dict[str, int] = field(default_factory=dict)  # By shard.
    # Of the mode under way: its time so far, and the sums of what its steps reported.
    under_way: str | None = None
    seconds: float = 0.0
    totals: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint | None) -> Self:
        return cls(local_steps=checkpoint.local_steps, **checkpoint.notes) if checkpoint else cls()

    @property
    def real_steps(self) -> int:
        return self.local_steps.get("collect", 0)

    @property
    def has_learned(self) -> bool:
        return any(steps for mode, steps in self.local_steps.items() if mode not in ACTING)

    @property
    def collected(self) -> tuple[int, int]:
        """The epochs whose collection is complete, and their real steps."""
        if "collect" in self.modes_done:
            return self.epoch + 1, self.real_steps
        return self.epoch, self.epoch_began_at.get("collect", 0)

    def target(self, mode: str, steps: int) -> int:
        """The local step at which the mode ends this epoch, even if its settings changed midway."""
        done = self.local_steps.get(mode, 0)
        if mode in self.modes_done:
            return done
        return max(self.epoch_began_at.get(mode, 0) + steps, done + 1)

    def open_mode(self, mode: str) -> None:
        self.cleared &= mode in ACTING
        if self.under_way != mode:
            self.under_way, self.seconds, self.totals = mode, 0.0, {}

    def close_mode(self, mode: str, values: metrics.Row, seconds: float) -> metrics.Row:
        """The mode's row of metrics."""
        self.under_way = None
        self.modes_done.append(mode)
        if mode in ACTING:
            self.score = values.get("return")
        self.cleared |= bool(values.get("cleared"))
        if mode == "eval":
            self.eval_return = values["return"]
            if self.best_return is None or values["return"] > self.best_return:
                self.best_return = values["return"]
        timing = {"seconds": seconds, "steps_per_second": values["steps"] / seconds}
        return {"mode": mode, "epoch": self.epoch, "real_steps": self.real_steps} | timing | values

    def close_epoch(self, skipped: bool = False) -> None:
        self.skipped_epochs += skipped
        if not {*ACTING} & {*self.modes_done}:
            self.score = None
        self.epoch, self.epoch_began_at = self.epoch + 1, dict(self.local_steps)
        self.modes_done, self.under_way = [], None

    def reopen_evaluation(self) -> None:
        """Undoes `close_epoch`, with only the evaluation left to do."""
        self.epoch, self.modes_done = self.epoch - 1, sorted({*self.local_steps} - {"eval"})
