"""Which changes a run that has begun can take: of its settings, and of the files behind them."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from simple_rl.core.errors import UsageError
from simple_rl.data.store import INITIAL, EpisodeId
from simple_rl.envs import determinism, making
from simple_rl.envs.client import EnvClient
from simple_rl.envs.pool import EnvPool
from simple_rl.logs.settings import matching
from simple_rl.run import collector
from simple_rl.run.baseline import is_code
from simple_rl.run.context import Run
from simple_rl.run.hidden_state import HIDDEN_STATE
from simple_rl.run.settings import Resolved, SimPLe, stored
from simple_rl.storage import fingerprints
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.fingerprints import Fingerprints
from simple_rl.storage.manifest import Manifest
from simple_rl.storage.status import read_counters

log = logging.getLogger(__name__)
HOSTING = tuple(f"Env.{name}" for name in making.HOSTING)
HARMLESS = ("Eval.", "Saving.", "Devices.", "SimPLe.real_workers", *HOSTING)
# It is too late to change these.
READ_ONCE = ("SimPLe.initial_episodes", "SimPLe.initial_model", "Log.", "Baseline.controller")
FRAME_COUNTS = ".frames", ".history"
# Scores that were taken under other values of these cannot be pooled.
SCORING = ("Env.", "Eval.max_steps", "Eval.temperature", "Eval.reset_options", "Eval.kwargs")


class Changes(NamedTuple):
    lines: tuple[str, ...] = ()  # Those that the user has accepted.
    outdate_scores: bool = False
    more_episodes: bool = False
    env_edited: bool = False  # In its code, with an effect that only its steps can show.


def check(directory: RunDirectory, new: Resolved, accept: bool, names_data: bool) -> Changes:
    """Unless accepted, any change that matters is refused."""
    old, inputs, settings = stored(directory), Manifest.read(directory).inputs, new.settings
    keys = [x for x in sorted({*old.values, *new.values}) if old.values.get(x) != new.values.get(x)]
    # What the first steps have shown is no change, as long as no weights are lost by it.
    if old.settings.hidden_state is None and settings.hidden_state:
        measured = () if read_counters(directory).has_learned else (HIDDEN_STATE, *FRAME_COUNTS)
        keys = [key for key in keys if not key.endswith(measured)]
    differences = {
        key: f"{old.values.get(key, 'unset')} -> {new.values.get(key, 'unset')}"
        for key in keys
        if not key.startswith(HARMLESS)
        and not (key in ("SimPLe.n_epochs", "SimPLe.steps") and _budget(new) >= _budget(old))
    }
    rules, env = (_edited(inputs.get(kind, {})) for kind in ("rules", "env"))
    # A simulator can show whether an edit matters. A real system cannot take a step again.
    doubtful = bool(env) and settings.env.repeatable and not accept
    differences |= dict.fromkeys(rules + env * (not doubtful), "its code was edited")
    baseline = fingerprints.changed(inputs.get("baseline", {}), _baseline(settings))
    differences |= dict.fromkeys(baseline * ("baseline" in inputs), "the baseline has changed")
    fixed = any(key.startswith(READ_ONCE) for key in differences)
    fixed |= bool(settings.recording or (rules and settings.log.files))
    if differences and (fixed or not accept):
        way = "Choose" if fixed else "Pass --accept-changes to go on with the new ones, or choose"
        title = f"{directory.path} holds a run with other settings:"
        raise UsageError("\n".join([title, *_lines(differences), f"{way} another --output-dir"]))
    if "data" in inputs:
        _check_data(directory, fingerprints.changed(inputs["data"], _data(settings)), names_data)
    rescored = any(key.startswith(SCORING) and not key.startswith(HOSTING) for key in keys)
    more = (settings.eval.episodes or 0) > (old.settings.eval.episodes or 0)
    return Changes(_lines(differences), rescored or (bool(env) and accept), more, doubtful)


def inputs(
    settings: SimPLe, envs: EnvPool | None, earlier: dict[str, Fingerprints]
) -> dict[str, Fingerprints]:
    """As `Manifest.inputs`. A run keeps to the data that it read at its start."""
    module = (settings.env.id or "").rpartition(":")[0]
    env = [*envs.clients[0].code, *[module] * module.endswith(".py")] if envs else []
    return {
        "data": earlier["data"] if "data" in earlier else _data(settings),
        "env": fingerprints.of_code(env),
        "baseline": _baseline(settings),
        "rules": fingerprints.of_code(
            fingerprints.source_files([settings.reward_fn, settings.done_fn])
        ),
    }


def check_edited_env(run: Run) -> None:
    """Takes the best and the worst stored episode again, since they show most of the reward."""
    store = run.files.episodes
    ids = [id for epoch in store.epochs if epoch != INITIAL for id in store.index(epoch)]
    continued = {earlier for id in ids for earlier in list(store.segments(id))[:-1]}
    ranked = sorted((id for id in ids if id not in continued), key=store.total_reward)
    log.info("the env's code was edited, so up to two stored episodes are taken again as a check")

    def repeat(id: EpisodeId, env: EnvClient) -> Iterator[determinism.Difference | None]:
        yield collector.repeat(run, env, id)

    assert run.envs is not None
    for id in dict.fromkeys(ranked[:1] + ranked[-1:]):
        [found] = run.envs.run([functools.partial(repeat, id)])
        if found:
            raise collector.changed_env(found, id)


def _check_data(directory: RunDirectory, changed: list[str], names_data: bool) -> None:
    if not changed:
        return
    cause = f"{', '.join(changed)}: new or changed since {directory.path} read its data"
    if names_data:
        raise UsageError(
            f"{cause}. To learn from the data as they are now, choose another --output-dir. To go "
            f"on with the run's own copy, give only --output-dir {directory.path}"
        )
    log.warning("%s. The run keeps to its own copy", cause)


def _data(settings: SimPLe) -> Fingerprints:
    paths = [path for name in settings.log.files for path in matching(name)]
    if settings.initial_episodes:
        source = Path(settings.initial_episodes).expanduser().absolute()
        paths += sorted(RunDirectory(source).episodes.glob("*.shard")) or [source]
    return fingerprints.of_data(paths)


def _baseline(settings: SimPLe) -> Fingerprints:
    name = settings.baseline.controller or ""
    if is_code(name):
        return fingerprints.of_code([name.rpartition(":")[0]])
    return fingerprints.of_data([RunDirectory(name).policy, Path(name)] if name else [])


def _edited(code: Fingerprints) -> list[str]:
    return fingerprints.changed(code, fingerprints.of_code(code))


def _lines(differences: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"  {name}: {change}" for name, change in differences.items())


def _budget(resolved: Resolved) -> tuple[int, int]:
    settings = resolved.settings
    return settings.steps or settings.n_epochs * settings.real_steps_per_epoch, settings.n_epochs
