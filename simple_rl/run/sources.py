"""A run's spaces, and its sources of steps: an env, a plant's log and recorded episodes."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from simple_rl.core import machine
from simple_rl.core.errors import UsageError
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.data.importing import read_episodes, stored_episodes
from simple_rl.data.split import HeldOut
from simple_rl.data.store import INITIAL, EpisodeId
from simple_rl.envs.client import EnvClient
from simple_rl.envs.pool import EnvPool, PoolCache
from simple_rl.envs.stepping import located
from simple_rl.logs import sequences
from simple_rl.logs.columns import Columns
from simple_rl.policies.saved import LoadedPolicy, load_policy
from simple_rl.run import baseline, collector
from simple_rl.run.run_files import RunFiles
from simple_rl.run.settings import SimPLe, stored_codecs, stored_config
from simple_rl.spaces import images
from simple_rl.spaces.codec import Codec, Codecs
from simple_rl.spaces.fields import flat_mask
from simple_rl.spaces.structure import DESIRED, MASK, Spaces
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest

log = logging.getLogger(__name__)

FIRST = EpisodeId(0, 0, 0)


class Sources(NamedTuple):
    codecs: Codecs
    time_limit: int | None
    initial: list[EpisodeBatch]  # What is to be imported, unless the store has it already.
    log: dict[str, Any] | None  # As `Manifest.log`.


def open_envs(settings: SimPLe, pools: PoolCache) -> EnvPool | None:
    if not (pools.factory or settings.env.id):
        if settings.offline and not settings.eval.episodes:
            return None
        if settings.log.files:
            raise UsageError(
                "a log has no env to step or to evaluate in: give --env too, or start from the "
                "preset log"
            )
    envs = pools(settings.env)
    # An episode that goes on needs its env to itself, or each epoch repeats its steps.
    usual = settings.real_streams if settings.continue_episodes or envs.remote else machine.cores()
    envs.widen(min(settings.real_workers or usual, settings.real_streams))
    return envs


def relabels(settings: SimPLe, envs: EnvPool | None) -> bool:
    return bool(settings.relabel and envs and envs.spaces.has_goals)


def gather(
    settings: SimPLe, envs: EnvPool | None, files: RunFiles, acting: Codecs | None
) -> Sources:
    """The spaces are the env's, or else the log's, or else those that episodes bring along."""
    directory, imported = files.directory, bool(files.episodes.index(INITIAL))
    earlier = stored_codecs(directory) if directory.begun else acting
    facts = Manifest.read(directory).log if directory.begun else None
    table = _read_log(settings) if settings.log.files and not imported else None
    spaces = envs.spaces if envs else table.spaces if table else _stored_spaces(settings, directory)
    rewarded = settings.log.reward or settings.log.track or settings.reward_fn
    if envs and settings.log.files and not rewarded:
        raise UsageError(
            "beside an env, a log's rows need rewards: give Log.reward, Log.track or "
            "SimPLe.reward_fn"
        )
    weights = table.weights if table else earlier.observation.layout.weights if earlier else ()
    codecs = _codecs(settings, spaces, envs, earlier, weights)
    if earlier:
        codecs.check_same(earlier, "the policy" if acting else f"the run {directory.path}")
    name = settings.baseline.controller
    if name and not baseline.is_code(name) and name != baseline.FROM_PYTHON:
        _check_policy(load_policy(name), codecs, settings)
    if rules := settings.rules(codecs):
        rules.check()
    initial: list[EpisodeBatch] = []
    if table:
        columns = Columns.of(settings.log, codecs)
        initial = [columns.episodes(table.batch, codecs)]
        initial = list(map(rules.rewarded, initial)) if rules and rules.knows_reward else initial
        ranges, names = settings.log.valid, enumerate(columns.observations)
        ranges = ranges | {x: ranges[y] for x, (y, _) in settings.log.coming.items() if y in ranges}
        valid = [(dimension, *ranges[name]) for dimension, name in names if name in ranges]
        facts = table.facts | columns._asdict() | {"with_env": bool(envs), "valid": valid}
    if settings.initial_episodes and not imported:
        initial += read_episodes(settings.initial_episodes, codecs)
        source = RunDirectory(settings.initial_episodes)
        facts = facts or (Manifest.read(source).log if source.begun and not envs else None)
    if initial and settings.initial_model:
        initial = settings.trainer.held_out.inherit(initial, _with_split(settings.initial_model))
    return Sources(codecs, spaces.time_limit, initial, facts)


def _check_policy(policy: LoadedPolicy, codecs: Codecs, settings: SimPLe) -> None:
    """Of a baseline. It reads the images in its own way."""
    ours = Codecs.of(
        codecs.observation.space, codecs.action.space, policy.codecs.observation.images
    )
    ours.check_same(policy.codecs, "the baseline")
    if policy.action_repeat != settings.env.action_repeat:
        raise UsageError(f"the baseline needs Env.action_repeat = {policy.action_repeat}")


def _read_log(settings: SimPLe) -> "sequences.LogTable":
    from simple_rl.logs import reading  # Polars is slow to import.

    table, earlier = settings.log, dict[str, Any]()
    if settings.initial_model:
        earlier = Manifest.read(RunDirectory.existing(settings.initial_model)).log or {}
    if table.feedthrough is None:
        table = dataclasses.replace(table, feedthrough=earlier.get("feedthrough"))
    record = reading.read(table)
    log.info("%s", "\n  ".join(record.notes))
    record.check_period(earlier.get("period"), "those of SimPLe.initial_model")
    return sequences.LogTable.of(record, table)


def _stored_spaces(settings: SimPLe, directory: RunDirectory) -> Spaces:
    source = directory if directory.begun else RunDirectory(settings.initial_episodes or "")
    if not source.begun:
        raise UsageError(
            "no env is named: give --env, or set Env.id; or give a plant's log with --log. Only "
            "episodes from a run or from `collect` bring their own spaces"
        )
    observation, action = stored_codecs(source)
    return Spaces(observation.space, action.space, Manifest.read(source).time_limit)


def _with_split(path: str) -> Iterator[EpisodeBatch]:
    """The steps of an earlier run, on the sides where its model had them."""
    run = RunDirectory.existing(path)
    store, config = stored_episodes(run), stored_config(run)
    rule = HeldOut(*(config.value(f"world_model/HeldOut.{name}") for name in ("share", "block")))
    return rule.fitted(store.steps(INITIAL)).split(store.batches())


def _codecs(
    settings: SimPLe,
    spaces: Spaces,
    envs: EnvPool | None,
    earlier: Codecs | None,
    weights: tuple[float, ...],
) -> Codecs:
    """Masks stay as in `earlier`, those of the run itself or of the policy that is to act."""
    given = [*settings.env.given, *[DESIRED] * relabels(settings, envs)]
    read = functools.partial(Codecs.of, spaces.observation, spaces.action, settings.images, given)
    codecs = read()
    if codecs.observation.layout.mixed and (misfits := _misfits(settings)):
        raise UsageError(
            f"{misfits} cannot read images together with other parts, as in {spaces.observation}: "
            "start from the preset images"
        )
    if earlier is None:
        _warn_of_pictures(codecs.observation)
    if earlier is None and settings.initial_model:
        earlier = stored_codecs(RunDirectory.existing(settings.initial_model))
    if earlier.observation.beside if earlier else _has_mask_beside(settings, codecs, envs):
        codecs = read(mask_beside=True)
    if settings.env.track:
        codecs.observation.track(settings.env.track)
    if settings.log.files and not settings.env.track:
        Columns.of(settings.log, codecs).mark(settings.log, codecs.observation, weights)
    settings.limits.mark(codecs)
    return codecs


def _misfits(settings: SimPLe) -> str:
    """The model and the policy, if they cannot read a frame with a flat array beside it."""
    readers = settings.model, settings.policy
    return " and ".join(type(x).__name__ for x in readers if x and not x.reads_mixed)


def _warn_of_pictures(codec: Codec) -> None:
    for field in codec.flat_fields:
        if images.is_picture(field.space) or (field.dtype == np.uint8 and field.size >= 1024):
            log.warning(
                "%s, of shape %s, may be an image, but is read as %s separate numbers. To read it "
                "as one, make it a bounded Box of two to four axes, and pass --config images",
                *(field.name, field.shape, f"{field.size:,}"),
            )


def _has_mask_beside(settings: SimPLe, codecs: Codecs, envs: EnvPool | None) -> bool:
    """Only a reset can tell. It is that of the first episode, which then goes on from it."""
    classes = sum(codecs.layouts.action.classes)
    if not classes or codecs.layouts.action.mask:
        return False
    if envs is None or (settings.offline and settings.eval.episodes == 0):
        source = RunDirectory(settings.initial_episodes or "")
        return source.begun and bool(stored_codecs(source).observation.beside)

    def first_info(env: EnvClient) -> Iterator[dict[str, Any]]:
        with located(f"{FIRST}, at its reset"):
            yield env.reset_early(collector.seed_at(settings.seed, FIRST))[1]

    [info] = envs.run([first_info])
    named = any(part.name == f"observations/{MASK}" for part in codecs.layouts.observation.parts)
    if MASK not in info and not named:
        return False
    if codecs.observation.images and (misfits := _misfits(settings)):
        raise UsageError(
            f"the env has an action mask, and {misfits} would ignore it: start from the preset "
            "images, or take the mask out of the env"
        )
    if named or len(flat_mask(info[MASK])) != classes:
        raise UsageError(f"the env's {MASK} must have {classes} entries, one for each action")
    return True
