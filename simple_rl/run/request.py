"""From what the user asked for to the settings of a run, new or resumed."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from simple_rl.config import parsing
from simple_rl.config.parsing import Binding, Config, Source
from simple_rl.core.errors import UsageError
from simple_rl.envs import making
from simple_rl.envs.making import Factory
from simple_rl.envs.pool import PoolCache
from simple_rl.logs.settings import Log
from simple_rl.run import baseline, budget, conflicts, presets
from simple_rl.run.hidden_state import FRAMES, HIDDEN_STATE
from simple_rl.run.settings import Resolved, import_folders, resolve, stored_config
from simple_rl.storage import files
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest

BASELINE = "Baseline.controller"
CLONING_STEPS, TRIAL_STEPS = 2000, 500


def requested(
    sources: Sequence[Source],
    output_dir: str | os.PathLike[str] | None,
    seed: int | None,
    bindings: Sequence[str],
    env: str | Factory | None,
    steps: int | None = None,
    log: Sequence[Source] = (),
    *,
    pools: PoolCache,
    recording: bool = False,
    controller: str | None = None,
) -> tuple[Resolved, RunDirectory]:
    """If the env has to be looked at, it stays open in `pools`."""
    lines = [*bindings, *_options(seed, bindings, env, steps, log)]
    lines += [f"{BASELINE}={controller!r}"] if controller else []
    config = _read(sources, lines)
    directory = RunDirectory(
        _default_path(sources, env, config) if output_dir is None else output_dir
    )
    # A run that has begun is asked first, so that no env is made beside a live one.
    if directory.begun and not sources:
        config = _read([_own_config(directory)], lines)
    elif not sources and (earlier := _baseline_run(config)):
        config = _from_run(earlier, config)
    elif not sources or presets.lacks_one(config):
        directory.check_usable()
        fitting = presets.fitting(config, pools)
        config = _read([fitting.ppo if recording else fitting.default, *sources], lines)
        _bind(config, "SimPLe.real_streams", pools.copies)
    stored = stored_config(directory) if directory.begun else None
    _remember(config, stored)
    _start_from_expert(config, stored)
    runs = [directory, *(RunDirectory(Path(each).parent) for each in sources)]
    resolved = resolve(config, import_folders([*runs, *filter(None, [_baseline_run(config)])]))
    resolved = resolved.replace(**budget.in_epochs(config, resolved.settings, directory))
    conflicts.check(resolved.settings)
    if not directory.begun:
        conflicts.check_in_use(resolved.settings, config)
    return resolved, directory


def log_settings(sources: Sequence[Source], bindings: Sequence[str], log: Sequence[Source]) -> Log:
    """As `train` would have them."""
    config = _read(sources, [*bindings, *_options(None, bindings, None, None, log)])
    found = resolve(config, import_folders([])).settings.log
    if not found.files:
        raise UsageError("no log is named: give --log, or set Log.files")
    return found


def _options(
    seed: int | None,
    bindings: Sequence[str],
    env: str | Factory | None,
    steps: int | None,
    log: Sequence[Source],
) -> Iterator[str]:
    """The options that are short for bindings."""
    if seed is not None:
        yield f"SimPLe.seed={int(seed)}"
    if steps is not None:
        if budget.EPOCHS in parsing.read([], bindings).bindings:
            raise UsageError(f"give --steps or {budget.EPOCHS}, not both")
        yield f"{budget.STEPS}={int(steps)}"
    if log:
        yield f"Log.files={[os.fspath(each) for each in log]!r}"
    if env is not None:
        yield f"Env.id={None if callable(env) else env!r}"


def _read(sources: Sequence[Source], lines: Sequence[str]) -> Config:
    """Makes files absolute. A config's own folder is tried for the env's before the working one."""
    config = parsing.read(sources, lines)
    if (named := config.bindings.get("Log.files")) and isinstance(named.value, str | list | tuple):
        names = [named.value] if isinstance(named.value, str) else named.value
        paths = [
            os.path.abspath(named.folder / Path(x).expanduser()) if isinstance(x, str) else x
            for x in names
        ]
        config.bindings["Log.files"] = named._replace(value=paths)
    if (named := config.bindings.get("Env.id")) and isinstance(named.value, str):
        config.bindings["Env.id"] = named._replace(value=making.anchored(named.value, named.folder))
    if (named := config.bindings.get(BASELINE)) and isinstance(named.value, str):
        config.bindings[BASELINE] = named._replace(
            value=baseline.anchored(named.value, named.folder)
        )
    return config


def _bind(config: Config, key: str, value: Any) -> None:
    """A default that depends on the rest. It yields to any binding."""
    config.bindings.setdefault(key, Binding(value, "a default", ours=True))


def _baseline_run(config: Config) -> RunDirectory | None:
    name = config.value(BASELINE)
    return RunDirectory.existing(name) if isinstance(name, str) and Path(name).is_dir() else None


def _from_run(earlier: RunDirectory, asked: Config) -> Config:
    config = stored_config(earlier)
    config.bindings = presets.inherited(earlier) | asked.bindings
    config.imports += asked.imports
    _bind(config, "Baseline.warm_start", True)
    _bind(config, "SimPLe.real_steps_per_epoch", TRIAL_STEPS)
    return config


def _start_from_expert(config: Config, stored: Config | None) -> None:
    """With demonstrations or a baseline, the policy is cloned first. A run keeps its choice."""
    has_baseline = config.value(BASELINE) and not config.value("Baseline.warm_start")
    has_episodes = config.value("SimPLe.initial_episodes") or config.value("Log.files")
    acts = config.value("SimPLe.real_steps_per_epoch") != 0
    clones = (
        (has_baseline or has_episodes) and acts and not config.value("SimPLe.policy_from_model")
    )
    defaults = {"Cloning.steps": CLONING_STEPS if clones else 0}
    if has_baseline and config.value("Ensemble.members", 0) != 1:
        defaults["Ensemble.held_out_members"] = 1
        if (members := config.bindings.get("Ensemble.members")) and members.ours:
            # Two must be left to disagree.
            config.bindings["Ensemble.members"] = members._replace(value=max(members.value, 3))
    for key, value in defaults.items():
        _bind(config, key, stored.value(key, 0) if stored else value)


def _remember(config: Config, stored: Config | None) -> None:
    """Under a rate limit a policy needs its last action, and under hidden state a history."""

    def at_least(key: str, frames: int, default: int = 1) -> None:
        if isinstance(value := config.value(key, default), int) and value < frames:
            config.bindings[key] = Binding(frames, "a default", ours=True)

    earlier = config.value("SimPLe.initial_model")
    if not stored and isinstance(earlier, str) and RunDirectory(earlier).begun:
        stored = stored_config(RunDirectory(earlier))
    if stored and stored.value(HIDDEN_STATE) and config.value(HIDDEN_STATE, False) is None:
        config.bindings[HIDDEN_STATE] = stored.bindings[HIDDEN_STATE]  # As it was measured.
    policy = getattr(config.value("SimPLe.policy"), "name", "MLPPolicy").rpartition("/")[2]
    key = "Transformer.history" if policy == "TransformerPolicy" else f"{policy}.frames"
    default = 1 if policy in ("MLPPolicy", "SquashedPolicy", "TransformerPolicy") else 2
    if config.value("Limits.rate"):
        at_least(key, 2, default)
    if config.value(HIDDEN_STATE):
        at_least(key, FRAMES, default)
        at_least("Ensemble.history", FRAMES)


def _own_config(directory: RunDirectory) -> Path:
    if not directory.config.exists():  # As after a kill in the run's first moment.
        files.write_atomically(directory.config, Manifest.read(directory).config.encode())
    return directory.config


def _default_path(sources: Sequence[Source], env: str | Factory | None, config: Config) -> Path:
    parts = [Path(source).stem for source in sources[-1:]]
    if env or not parts:
        logs = [Path(str(each)).stem for each in config.value("Log.files") or ()]
        name = config.value("Env.id") or (logs[0] if logs else getattr(env, "__name__", "env"))
        parts.append(re.split("[:/]", str(name))[-1])
    return Path("runs") / "-".join([*parts, str(config.value("SimPLe.seed", 0))])
