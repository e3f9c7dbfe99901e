"""What a run records about itself beside its arrays, and how it stands by that."""

from dataclasses import asdict, dataclass, field
from typing import Any

from simple_rl.storage import archive, files, metrics
from simple_rl.storage.checkpoints import Checkpoints
from simple_rl.storage.directory import RunDirectory


@dataclass(frozen=True)
class Manifest:
    """`run.json`. It has the config as it was last accepted, since users may edit `config.gin`."""

    config: str
    n_epochs: int
    import_folders: list[str]
    spaces: dict[str, Any]
    time_limit: int | None

    @classmethod
    def read(cls, directory: RunDirectory) -> "Manifest":
        return cls(**archive.read_json(directory.manifest))

    def write(self, directory: RunDirectory) -> None:
        """The manifest marks the folder as a run, so a new one gets it first; else it goes last."""
        contents = {
            directory.config: self.config.encode(),
            directory.manifest: archive.json_bytes(asdict(self)),
        }
        for path in contents if directory.begun else reversed(contents):
            files.write_if_changed(path, contents[path])


@dataclass
class Ledger:
    """The notes of a run's checkpoint."""

    epoch: int = 0  # Epochs finished.
    local_steps: dict[str, int] = field(default_factory=dict)
    epoch_began_at: dict[str, int] = field(default_factory=dict)  # Local steps, by mode.
    modes_done: list[str] = field(default_factory=list)  # In this epoch.
    eval_steps: int = 0
    eval_return: float | None = None
    score: float | None = None  # Of the epoch's evaluation, or else of its collection.
    best_return: float | None = None
    metrics_size: int = 0
    evaluations_size: int = 0
    episode_sizes: dict[str, int] = field(default_factory=dict)  # By shard.
    # Of the mode under way: its time so far, and the sums of what its steps reported.
    under_way: str | None = None
    seconds: float = 0.0
    totals: dict[str, float] = field(default_factory=dict)

    @property
    def real_steps(self) -> int:
        return self.local_steps.get("collect", 0)

    def target(self, mode: str, steps: int) -> int:
        """The local step at which the mode ends this epoch, even if its settings changed midway."""
        done = self.local_steps.get(mode, 0)
        if mode in self.modes_done:
            return done
        return max(self.epoch_began_at.get(mode, 0) + steps, done + 1)

    def open_mode(self, mode: str) -> None:
        if self.under_way != mode:
            self.under_way, self.seconds, self.totals = mode, 0.0, {}

    def close_mode(self, mode: str, values: metrics.Row, seconds: float) -> metrics.Row:
        """The mode's row of metrics."""
        self.under_way = None
        self.modes_done.append(mode)
        if mode in ("collect", "eval"):
            self.score = values.get("return")
        timing = {"seconds": seconds, "steps_per_second": values["steps"] / seconds}
        return {"mode": mode, "epoch": self.epoch, "real_steps": self.real_steps} | timing | values

    def close_epoch(self) -> None:
        self.epoch, self.epoch_began_at = self.epoch + 1, dict(self.local_steps)
        self.modes_done, self.under_way = [], None


def read_ledger(directory: RunDirectory) -> Ledger:
    newest = Checkpoints(directory.checkpoints).newest()
    return Ledger(**newest.notes) if newest else Ledger()


def read_metrics(directory: RunDirectory) -> list[metrics.Row]:
    """The rows that are final. Safe beside a live run."""
    return metrics.read_rows(directory.metrics, read_ledger(directory).metrics_size)


def status(directory: RunDirectory) -> dict[str, Any]:
    live = directory.live  # Asked first, or a run that ends just now would seem stopped.
    ledger = read_ledger(directory)
    n_epochs = Manifest.read(directory).n_epochs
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
