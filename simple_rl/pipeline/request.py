"""From what the user asked for to the settings of a run, new or resumed."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from simple_rl.config import reading
from simple_rl.config.binding import Builder
from simple_rl.envs import games, images, making, spaces
from simple_rl.pipeline.settings import KNOWN, Resolved, SimPLe, resolve
from simple_rl.process.errors import UsageError
from simple_rl.storage import files
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.ledger import Manifest

log = logging.getLogger(__name__)
HARMLESS = ("Eval.", "Saving.", "SimPLe.real_workers")
READ_ONCE = ("SimPLe.initial_episodes", "SimPLe.initial_model")  # Too late to change.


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
    check(resolved.settings)
    return resolved, directory or _default_directory(sources, env, table)


def _general_preset(asked: reading.Config, env: str | making.Factory | None) -> str:
    """The games are known by name. Any other env is made for a moment, to see its spaces."""
    settings: making.Env = Builder(asked, KNOWN).build(reading.Reference("Env", call=True))
    if games.is_atari(settings.id) and settings.kwargs.get("obs_type") != "ram":
        return "atari_cpu"
    if "MinAtar/" in (settings.id or ""):
        return "minatar"
    with closing(making.maker(settings, env if callable(env) else None)()) as made:
        parts = [leaf for _, leaf in spaces.leaves(made.observation_space)]
    return "images" if any(map(images.looks_like_image, parts)) else "base"


def stored(directory: RunDirectory) -> Resolved:
    return resolve(
        reading.read_stored(Manifest.read(directory).config), _import_folders([directory])
    )


def check_changes(directory: RunDirectory, new: Resolved, accept: bool = False) -> bool:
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


def check(settings: SimPLe) -> None:
    """Refuses settings that are each in range but cannot work together."""
    has_data, trainer = settings.initial_episodes is not None, settings.trainer
    with_model = ("initial_model", "policy_from_model", "share_trunk", "reward_fn", "done_fn")
    wanting = [name for name in with_model if getattr(settings, name)]
    members, parts = getattr(settings.model, "members", 1), trainer.optimizer.micro_batches
    readers = [each for each in (settings.model, settings.policy) if each]
    misfits = [type(x).__name__ for x in readers if x.reads_images != bool(settings.images)]
    problems = {
        f"{' and '.join(misfits)} cannot read {'images' if settings.images else 'vectors'}: "
        "start from the preset images for images, and from base for vectors": misfits,
        "with SimPLe.real_steps_per_epoch = 0, the run needs SimPLe.initial_episodes and a model": (
            settings.offline and not settings.cloning.steps and not (has_data and settings.model)
        ),
        "SimPLe.real_streams is larger than SimPLe.real_steps_per_epoch": (
            0 < settings.real_steps_per_epoch < settings.real_streams
        ),
        f"learning from real steps needs SimPLe.temperature = 1, not {settings.temperature}": (
            settings.learns_from_real(0) and settings.temperature != 1
        ),
        "Cloning.steps and SimPLe.initial_share need SimPLe.initial_episodes": (
            not has_data and (settings.cloning.steps or settings.initial_share is not None)
        ),
        f"SimPLe.{', '.join(wanting)} needs a SimPLe.model": wanting and settings.model is None,
        f"each batch, and equally each micro-batch, must serve all {members} ensemble members": (
            trainer.batch_size < members or (parts > 1 and trainer.batch_size % (parts * members))
        ),
        "SimPLe.policy_from_model would overwrite what cloning or model-free epochs taught": (
            settings.policy_from_model and (settings.cloning.steps or settings.model_free_epochs)
        ),
        "SimPLe.final_epoch_decay acts on dreamed iterations, and the last epoch has none": (
            settings.final_epoch_decay and not settings.dreams_in(settings.n_epochs - 1)
        ),
        "this learner does not sample, so SimPLe.temperature would have no effect": (
            settings.temperature != 1 and not settings.learner.sampling.temperature
        ),
    }
    for problem, present in problems.items():
        if present:
            raise UsageError(problem)
    if settings.model and members == 1 and settings.offline:
        log.warning("dreams go unpenalised unless the model reports its disagreement")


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
