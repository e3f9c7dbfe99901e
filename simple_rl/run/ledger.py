"""What a run's checkpoint holds beside its arrays, and how a run stands by that."""

from dataclasses import dataclass, field
from typing import Any

from simple_rl.run import config, metrics
from simple_rl.run.checkpoints import Checkpoints
from simple_rl.run.directory import RunDirectory


@dataclass
class Ledger:
    epoch: int = 0  # Epochs finished.
    local_steps: dict[str, int] = field(default_factory=dict)
    epoch_began_at: dict[str, int] = field(default_factory=dict)  # Local steps, by mode.
    eval_steps: int = 0
    eval_return: float | None = None
    score: float | None = None  # Of the epoch's evaluation, or else of its collection.
    best_return: float | None = None
    metrics_size: int = 0
    evaluations_size: int = 0
    episode_sizes: dict[str, int] = field(default_factory=dict)  # By shard.
    # Of the mode under way: its time so far, and the sums of what its steps reported.
    seconds: float = 0.0
    totals: dict[str, float] = field(default_factory=dict)

    @property
    def real_steps(self) -> int:
        return self.local_steps.get("collect", 0)

    def close_mode(self, mode: str, values: metrics.Row, seconds: float) -> metrics.Row:
        """The mode's row of metrics."""
        self.seconds, self.totals = 0.0, {}
        if mode in ("collect", "eval"):
            self.score = values.get("return")
        timing = {"seconds": seconds, "steps_per_second": values["steps"] / seconds}
        return {"mode": mode, "epoch": self.epoch, "real_steps": self.real_steps} | timing | values

    def close_epoch(self) -> None:
        self.epoch, self.epoch_began_at = self.epoch + 1, dict(self.local_steps)
        self.seconds, self.totals = 0.0, {}


def read_ledger(directory: RunDirectory) -> Ledger:
    newest = Checkpoints(directory.checkpoints).newest()
    return Ledger(**newest.notes) if newest else Ledger()


def read_metrics(directory: RunDirectory) -> list[metrics.Row]:
    """The rows that are final. Safe beside a live run."""
    return metrics.read_rows(directory.metrics, read_ledger(directory).metrics_size)


def status(directory: RunDirectory) -> dict[str, Any]:
    live = directory.live  # Asked first, or a run that ends just now would seem stopped.
    ledger = read_ledger(directory)
    n_epochs = config.read([directory.config]).value("SimPLe.n_epochs")
    if live:
        state = "running"
    elif directory.failure.exists():
        state = "failed"
    else:
        state = "finished" if ledger.epoch >= n_epochs else "stopped"
    return {
        "run": str(directory.path),
        "state": state,
        "epoch": ledger.epoch,
        "n_epochs": n_epochs,
        "real_steps": ledger.real_steps,
        "eval_steps": ledger.eval_steps,
        "local_steps": ledger.local_steps,
        "eval_return": ledger.eval_return,
    }
