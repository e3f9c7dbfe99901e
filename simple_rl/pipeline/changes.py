"""Which changes of settings a run that has begun can take."""

from simple_rl.envs.making import HOSTING
from simple_rl.pipeline.request import stored
from simple_rl.pipeline.settings import Resolved
from simple_rl.process.errors import UsageError
from simple_rl.storage.directory import RunDirectory

HARMLESS = ("Eval.", "Saving.", "SimPLe.real_workers", *(f"Env.{name}" for name in HOSTING))
READ_ONCE = ("SimPLe.initial_episodes", "SimPLe.initial_model", "Log.")  # Too late to change.


def check(directory: RunDirectory, new: Resolved, accept: bool = False) -> list[str]:
    """The changes that matter, a line for each. Unless accepted, any is refused."""
    old = stored(directory)
    differences = {
        key: f"  {key}: {old.values.get(key, 'unset')} -> {new.values.get(key, 'unset')}"
        for key in sorted({*old.values, *new.values})
        if old.values.get(key) != new.values.get(key)
        and not key.startswith(HARMLESS)
        and not (key in ("SimPLe.n_epochs", "SimPLe.steps") and _budget(new) >= _budget(old))
    }
    fixed = new.settings.recording or any(key.startswith(READ_ONCE) for key in differences)
    if differences and (fixed or not accept):
        way = "Choose" if fixed else "Pass --accept-changes to go on with the new ones, or choose"
        lines = [f"{directory.path} holds a run with other settings:", *differences.values()]
        raise UsageError("\n".join([*lines, f"{way} another --output-dir"]))
    return list(differences.values())


def _budget(resolved: Resolved) -> tuple[int, int]:
    settings = resolved.settings
    return settings.steps or settings.n_epochs * settings.real_steps_per_epoch, settings.n_epochs
