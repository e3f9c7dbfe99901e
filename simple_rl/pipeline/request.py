"""From what the user asked for to the settings of a run, new or resumed. Nothing is written."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from simple_rl.envs import making
from simple_rl.pipeline.settings import Resolved, SimPLe, resolve
from simple_rl.run import archive, config
from simple_rl.run.directory import RunDirectory
from simple_rl.run.errors import UsageError

GENERAL_PRESET = "base"
HARMLESS = ("Eval.", "Saving.", "SimPLe.real_workers")


def requested(
    sources: Sequence[config.Source],
    output_dir: str | os.PathLike[str] | None,
    seed: int | None,
    bindings: Sequence[str],
    env: str | making.Factory | None,
) -> tuple[Resolved, RunDirectory]:
    short: dict[str, Any] = {} if seed is None else {"SimPLe.seed": int(seed)}
    if env is not None:
        short["Env.id"] = None if callable(env) else env
    lines = [*bindings, *(f"{key}={value!r}" for key, value in short.items())]
    named = RunDirectory(output_dir) if output_dir is not None else None
    begun = named if named and named.begun else None
    base = sources or [begun.config if begun else GENERAL_PRESET]
    table = _anchored(config.read(base, lines))
    resolved = resolve(table, [*_import_folders(begun), *_folders_of_runs(sources)])
    check(resolved.settings)
    if named is None:
        chosen = sources and Path(sources[-1]).stem
        env_name = (
            getattr(env, "__name__", None) or re.split("[:/]", str(resolved.settings.env.id))[-1]
        )
        name = "-".join(filter(None, [chosen or None, env_name if env or not chosen else None]))
        named = RunDirectory(Path("runs") / f"{name}-{resolved.settings.seed}")
    return resolved, named


def stored(directory: RunDirectory) -> Resolved:
    return resolve(config.read([directory.config]), _import_folders(directory))


def check_changes(old: Resolved, new: Resolved, directory: RunDirectory) -> None:
    differences = [
        f"  {key}: {old.values.get(key, 'unset')} -> {new.values.get(key, 'unset')}"
        for key in sorted({*old.values, *new.values})
        if old.values.get(key) != new.values.get(key)
        and not key.startswith(HARMLESS)
        and not (key == "SimPLe.n_epochs" and new.settings.n_epochs > old.settings.n_epochs)
    ]
    if differences:
        raise UsageError(
            "\n".join([f"{directory.path} holds a run with other settings:", *differences])
            + "\nPass --accept-changes to go on with the new ones, or choose another --output-dir"
        )


def check(settings: SimPLe) -> None:
    """Refuses settings that are each in range but cannot work together."""
    s = settings
    has_data = s.initial_episodes is not None
    problems = {
        "with SimPLe.real_steps_per_epoch = 0, the run needs SimPLe.initial_episodes and a model": (
            not s.real_steps_per_epoch and not s.cloning.steps and (not has_data or s.model is None)
        ),
        "SimPLe.real_streams is larger than SimPLe.real_steps_per_epoch": (
            0 < s.real_steps_per_epoch < s.real_streams
        ),
        f"learning from real steps needs SimPLe.temperature = 1, not {s.temperature}": (
            s.learns_from_real(0) and s.temperature != 1
        ),
        "Cloning.steps and SimPLe.initial_share need SimPLe.initial_episodes": (
            not has_data and (s.cloning.steps > 0 or s.initial_share is not None)
        ),
        "initial_model, policy_from_model, share_trunk, reward_fn and done_fn need a SimPLe.model": (
            s.model is None
            and any([s.initial_model, s.policy_from_model, s.share_trunk, s.reward_fn, s.done_fn])
        ),
        "world_model/Trainer.batch_size must be a multiple of its Optimizer.micro_batches": (
            s.trainer.batch_size % s.trainer.optimizer.micro_batches > 0
        ),
    }
    for problem, present in problems.items():
        if present:
            raise UsageError(problem)


def portable(env: making.Env) -> making.Env:
    """The env as a policy file names it: not at all, if that would take code or a path."""
    plain = env.id is not None and not making.names_code(env.id)
    if plain and all(_is_plain(value) for value in env.kwargs.values()):
        return dataclasses.replace(env, repeatable=True)
    return dataclasses.replace(env, id=None, kwargs={}, legacy_gym=False, repeatable=True)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return not re.search(r"[/\\]", value)
    return value is None or isinstance(value, int | float)


def _anchored(table: config.Config) -> config.Config:
    """Makes the env's file absolute. A config's own folder is tried before the working one."""
    binding = table.bindings.get("Env.id")
    if binding and isinstance(binding.value, str):
        beside = making.anchored(binding.value, binding.folder)
        table.bindings["Env.id"] = binding._replace(value=beside)
    return table


def _import_folders(directory: RunDirectory | None) -> list[Path]:
    if directory is None or not directory.manifest.is_file():
        return []
    return [Path(folder) for folder in archive.read_json(directory.manifest)["import_folders"]]


def _folders_of_runs(sources: Sequence[config.Source]) -> list[Path]:
    runs = (RunDirectory(Path(each).parent) for each in sources if Path(each).name == "config.gin")
    return [folder for run in runs for folder in _import_folders(run)]
