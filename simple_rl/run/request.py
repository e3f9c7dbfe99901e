"""From what the user asked for to the settings of a run, new or resumed."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from simple_rl.config import parsing
from simple_rl.core.errors import UsageError
from simple_rl.envs import making
from simple_rl.envs.pool import PoolCache
from simple_rl.run import budget, conflicts, presets
from simple_rl.run.settings import Resolved, resolve
from simple_rl.storage import files
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.storage.status import read_counters


def requested(
    sources: Sequence[parsing.Source],
    output_dir: str | os.PathLike[str] | None,
    seed: int | None,
    bindings: Sequence[str],
    env: str | making.Factory | None,
    steps: int | None = None,
    log: Sequence[parsing.Source] = (),
    opener: PoolCache | None = None,
) -> tuple[Resolved, RunDirectory]:
    """If the env has to be looked at, it stays open in `opener`."""
    short: dict[str, Any] = {} if seed is None else {"SimPLe.seed": int(seed)}
    if steps is not None:
        if budget.EPOCHS in parsing.read([], bindings).bindings:
            raise UsageError(f"give --steps or {budget.EPOCHS}, not both")
        short[budget.STEPS] = int(steps)
    if log:
        short["Log.files"] = [os.fspath(each) for each in log]
    if env is not None:
        short["Env.id"] = None if callable(env) else env
    lines = [*bindings, *(f"{key}={value!r}" for key, value in short.items())]
    directory = RunDirectory(output_dir) if output_dir is not None else None
    if sources:
        table = parsing.read(sources, lines)
        if presets.lacks_one(table):
            table = parsing.read(["log", *sources], lines)
    else:
        # A run that has begun is asked first, so that no env is made beside a live one.
        asked = _anchored(parsing.read([], lines))
        directory = directory or _default_directory(sources, env, asked)
        with closing(PoolCache(env if callable(env) else None)) as own:
            begun = directory.begun
            source = _own_config(directory) if begun else presets.fitting(asked, opener or own)
        table = parsing.read([source], [*_upgrades(directory), *lines])
    runs = [directory, *(RunDirectory(Path(each).parent) for each in sources)]
    folders = _import_folders([run for run in runs if run])
    resolved = resolve(_anchored(table), folders)
    directory = directory or _default_directory(sources, env, table)
    if resolved.settings.steps:
        before = stored(directory).settings if directory.begun else None
        epochs = budget.in_epochs(table, resolved.settings, before, read_counters(directory))
        table.bindings |= {key: parsing.Binding(x, "--steps", True) for key, x in epochs.items()}
        resolved = resolve(table, folders)
    if resolved.settings.limits.rate and resolved.settings.policy.frames < 2:
        # A policy can keep a rate only if it remembers its last action.
        name = type(resolved.settings.policy).__name__
        key = "Transformer.history" if name == "TransformerPolicy" else f"{name}.frames"
        table.bindings[key] = parsing.Binding(2, "Limits.rate", True)
        resolved = resolve(table, folders)
    conflicts.check(resolved.settings)
    return resolved, directory


def stored(directory: RunDirectory) -> Resolved:
    return resolve(
        parsing.read_stored(Manifest.read(directory).config), _import_folders([directory])
    )


def _anchored(table: parsing.Config) -> parsing.Config:
    """Makes files absolute. A config's own folder is tried for the env's before the working one."""
    if (named := table.bindings.get("Log.files")) and isinstance(named.value, str | list | tuple):
        names = [named.value] if isinstance(named.value, str) else named.value
        paths = [
            os.path.abspath(named.folder / Path(x).expanduser()) if isinstance(x, str) else x
            for x in names
        ]
        table.bindings["Log.files"] = named._replace(value=paths)
    binding = table.bindings.get("Env.id")
    if binding and isinstance(binding.value, str):
        beside = making.anchored(binding.value, binding.folder)
        table.bindings["Env.id"] = binding._replace(value=beside)
    return table


def _own_config(directory: RunDirectory) -> Path:
    if not directory.config.exists():  # As after a kill in the run's first moment.
        files.write_atomically(directory.config, Manifest.read(directory).config.encode())
    return directory.config


def _upgrades(directory: RunDirectory) -> list[str]:
    """Up to version 2, a run's config held 10 evaluation episodes as the default."""
    old = directory.begun and Manifest.read(directory).version < 3
    episodes = parsing.read([directory.config], []).bindings.get("Eval.episodes") if old else None
    return ["Eval.episodes = None"] if episodes and episodes.value == 10 else []


def _import_folders(directories: Sequence[RunDirectory]) -> list[Path]:
    manifests = [Manifest.read(directory) for directory in directories if directory.begun]
    return [Path(folder) for manifest in manifests for folder in manifest.import_folders]


def _default_directory(
    sources: Sequence[parsing.Source], env: str | making.Factory | None, table: parsing.Config
) -> RunDirectory:
    values = {key: binding.value for key, binding in table.bindings.items()}
    parts = [Path(source).stem for source in sources[-1:]]
    if env or not parts:
        logs = [Path(str(each)).stem for each in values.get("Log.files") or ()]
        name = values.get("Env.id") or (logs[0] if logs else getattr(env, "__name__", "env"))
        parts.append(re.split("[:/]", str(name))[-1])
    return RunDirectory(Path("runs") / "-".join([*parts, str(values.get("SimPLe.seed", 0))]))
