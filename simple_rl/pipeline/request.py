"""From what the user asked for to the settings of a run, new or resumed."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from simple_rl.config import reading
from simple_rl.config.binding import Builder
from simple_rl.envs import games, images, making, spaces
from simple_rl.pipeline import conflicts
from simple_rl.pipeline.settings import KNOWN, Resolved, resolve
from simple_rl.storage import files
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest


def requested(
    sources: Sequence[reading.Source],
    output_dir: str | os.PathLike[str] | None,
    seed: int | None,
    bindings: Sequence[str],
    env: str | making.Factory | None,
) -> tuple[Resolved, RunDirectory]:
    short: dict[str, Any] = {} if seed is None else {"SimPLe.seed": int(seed)}
    if env is not None:
        short["Env.id"] = None if callable(env) else env
    lines = [*bindings, *(f"{key}={value!r}" for key, value in short.items())]
    directory = RunDirectory(output_dir) if output_dir is not None else None
    if sources:
        table = reading.read(sources, lines)
    else:
        # A run that has begun is asked first, so that no env is made beside a live one.
        asked = _anchored(reading.read([], lines))
        directory = directory or _default_directory(sources, env, asked)
        source = _own_config(directory) if directory.begun else _general_preset(asked, env)
        table = reading.read([source], lines)
    runs = [directory, *(RunDirectory(Path(each).parent) for each in sources)]
    resolved = resolve(_anchored(table), _import_folders([run for run in runs if run]))
    conflicts.check(resolved.settings)
    return resolved, directory or _default_directory(sources, env, table)


def _general_preset(asked: reading.Config, env: str | making.Factory | None) -> str:
    """The games are known by name. Any other env is made for a moment, to see its spaces."""
    settings: making.Env = Builder(asked, KNOWN).build(reading.Reference("Env", call=True))
    if games.is_atari(settings.id) and settings.kwargs.get("obs_type") != "ram":
        return "atari_cpu"
    if "MinAtar/" in (settings.id or ""):
        return "minatar"
    if settings.id is None and not callable(env):  # The spaces will come with the episodes.
        source = asked.bindings.get("SimPLe.initial_episodes")
        run = RunDirectory(str(source.value)) if source else None
        return "images" if run and run.begun and "images" in Manifest.read(run).spaces else "base"
    with closing(making.maker(settings, env if callable(env) else None)()) as made:
        parts = [leaf for _, leaf in spaces.leaves(made.observation_space)]
    return "images" if any(map(images.looks_like_image, parts)) else "base"


def stored(directory: RunDirectory) -> Resolved:
    return resolve(
        reading.read_stored(Manifest.read(directory).config), _import_folders([directory])
    )


def _anchored(table: reading.Config) -> reading.Config:
    """Makes the env's file absolute. A config's own folder is tried before the working one."""
    binding = table.bindings.get("Env.id")
    if binding and isinstance(binding.value, str):
        beside = making.anchored(binding.value, binding.folder)
        table.bindings["Env.id"] = binding._replace(value=beside)
    return table


def _own_config(directory: RunDirectory) -> Path:
    if not directory.config.exists():  # As after a kill in the run's first moment.
        files.write_atomically(directory.config, Manifest.read(directory).config.encode())
    return directory.config


def _import_folders(directories: Sequence[RunDirectory]) -> list[Path]:
    manifests = [Manifest.read(directory) for directory in directories if directory.begun]
    return [Path(folder) for manifest in manifests for folder in manifest.import_folders]


def _default_directory(
    sources: Sequence[reading.Source], env: str | making.Factory | None, table: reading.Config
) -> RunDirectory:
    values = {key: binding.value for key, binding in table.bindings.items()}
    parts = [Path(source).stem for source in sources[-1:]]
    if env or not parts:
        name = values.get("Env.id") or getattr(env, "__name__", "env")
        parts.append(re.split("[:/]", str(name))[-1])
    return RunDirectory(Path("runs") / "-".join([*parts, str(values.get("SimPLe.seed", 0))]))
