"""How a run stands, as of its newest checkpoint. It only reads, so it is safe beside a live run."""

from typing import Any

from simple_rl.core.errors import DamageError
from simple_rl.storage import archive, metrics
from simple_rl.storage.checkpoints import Checkpoints
from simple_rl.storage.counters import Counters
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest


def read_counters(directory: RunDirectory) -> Counters:
    return Counters.of(Checkpoints(directory.checkpoints).newest())


def read_metrics(directory: RunDirectory) -> list[metrics.Row]:
    """The rows that are final. Safe beside a live run."""
    counters, path = read_counters(directory), directory.metrics
    content = metrics.read_record(path, counters.metrics_size, counters.metrics_checksum)
    rows = metrics.rows_of(content, path)
    if not all({"mode", "epoch", "real_steps", "seconds", "steps"} <= {*row} for row in rows):
        raise DamageError(f"{path} is damaged: a row lacks a field")
    return rows


def read_verdict(directory: RunDirectory) -> str | None:
    """That which the policy's file carries."""
    try:
        notes = archive.unpack("policy", directory.policy.read_bytes(), directory.policy).notes
    except (FileNotFoundError, DamageError):
        return None
    verdict: str | None = notes["verdict"]
    return verdict


def status(directory: RunDirectory) -> dict[str, Any]:
    live = directory.live  # Asked first, or a run that ends just now would seem stopped.
    counters = read_counters(directory)
    n_epochs = Manifest.read(directory).n_epochs
    if live:
        state = "running"
    elif directory.failure.exists():
        state = "failed"
    else:
        state = "finished" if counters.epoch >= n_epochs else "stopped"
    return {
        "run": str(directory.path),
        "state": state,
        "epoch": counters.epoch,
        "n_epochs": n_epochs,
        "real_steps": counters.real_steps + counters.steps_ahead,
        "eval_steps": counters.eval_steps,
        "repeated_steps": counters.repeated_steps,
        "local_steps": counters.local_steps,
        "eval_return": counters.eval_return,
        "verdict": read_verdict(directory),
    }
