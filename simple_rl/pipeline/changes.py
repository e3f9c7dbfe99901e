"""Which changes of settings a run that has begun can take."""

from simple_rl.pipeline.request import stored
from simple_rl.pipeline.settings import Resolved
from simple_rl.process.errors import UsageError
from simple_rl.storage.directory import RunDirectory

HARMLESS = ("Eval.", "Saving.", "SimPLe.real_workers")
READ_ONCE = ("SimPLe.initial_episodes", "SimPLe.initial_model")  # Too late to change.


def check(directory: RunDirectory, new: Resolved, accept: bool = False) -> bool:
    """Whether `new` changes the run in a way that matters. Unless accepted, that is refused."""
    old = stored(directory)
    differences = {
        key: f"  {key}: {old.values.get(key, 'unset')} -> {new.values.get(key, 'unset')}"
        for key in sorted({*old.values, *new.values})
        if old.values.get(key) != new.values.get(key)
        and not key.startswith(HARMLESS)
        and not (key == "SimPLe.n_epochs" and new.settings.n_epochs > old.settings.n_epochs)
    }
    fixed = new.settings.recording or any(key in differences for key in READ_ONCE)
    if differences and (fixed or not accept):
        way = "Choose" if fixed else "Pass --accept-changes to go on with the new ones, or choose"
        lines = [f"{directory.path} holds a run with other settings:", *differences.values()]
        raise UsageError("\n".join([*lines, f"{way} another --output-dir"]))
    return bool(differences)
