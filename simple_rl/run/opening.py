"""Opens a run for training: every check comes first, and only then is anything written."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from simple_rl.core import machine
from simple_rl.core.errors import UsageError
from simple_rl.core.machine import check_memory
from simple_rl.core.signals import stop
from simple_rl.data.episodes import INITIAL
from simple_rl.data.hindsight import Hindsight
from simple_rl.data.importing import read_episodes
from simple_rl.data.replay import Replay
from simple_rl.envs.pool import PoolCache, EnvPool
from simple_rl.models.simulator import Rules
from simple_rl.run import budget, changes, sources
from simple_rl.run.collector import Collect
from simple_rl.run.evaluator import Evaluate
from simple_rl.run.mode import Run
from simple_rl.run.run_files import RunFiles
from simple_rl.run.settings import Resolved, SimPLe
from simple_rl.run.sources import Source
from simple_rl.run.state import (
    State,
    first_state,
    new_replay,
    stored_codecs,
    with_earlier_model,
)
from simple_rl.spaces.codec import Codecs
from simple_rl.storage import trees
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.fingerprints import Fingerprints
from simple_rl.storage.manifest import Manifest
from simple_rl.trainer import devices

log = logging.getLogger(__name__)
BYTES_OF_ACTIVATIONS = 1400  # For one example, at the very least.


@contextmanager
def opened(
    resolved: Resolved,
    directory: RunDirectory,
    opener: PoolCache,
    accept_changes: bool = False,
    acting: Codecs | None = None,
    names_data: bool = True,
) -> Iterator[tuple[Run, State] | None]:
    """The run, locked and ready to go on, or None if it is finished.

    `acting` has the spaces of a policy from elsewhere that is to act in the env. A command that
    `names_data` means the files as they are now, and not the run's copy.
    """
    settings = resolved.settings
    directory.check_usable()
    with devices.set_up_jax(), ExitStack() as stack:
        changed, inputs = changes.Changes(), {}
        if resuming := directory.begun:
            stack.enter_context(directory.locked())
            changed = changes.check(directory, resolved, accept_changes, names_data)
            inputs = Manifest.read(directory).inputs
        files = RunFiles(directory, resolved)
        rescoring = _reopen_evaluation(files, settings, changed)
        if files.finished and not (changed.lines or changed.env_edited or rescoring):
            # It still takes harmless changes, and gets back a policy or a view that it lost.
            manifest = Manifest.read(directory)
            with files.writing(stored_codecs(directory), manifest.time_limit, manifest.log, inputs):
                log.info(
                    "%s is finished; raise --steps or SimPLe.n_epochs to train on", directory.path
                )
            yield None
            return

        stack.callback(opener.close)  # Before the lock is given up.
        envs = _envs(settings, opener)
        has_episodes = bool(files.episodes.entries(INITIAL))
        source = (
            Source(envs.spaces) if envs else sources.without_env(settings, directory, has_episodes)
        )
        relabel, time_limit = _hindsight(settings, envs), source.spaces.time_limit
        earlier = stored_codecs(directory) if resuming else acting
        codecs = sources.codecs_of(settings, source.spaces, bool(relabel), envs, earlier)
        if earlier:
            codecs.check_same(earlier, f"the run {directory.path}" if resuming else "the policy")
        initial, facts = list(source.bundles), source.log
        del source
        if settings.initial_episodes and not has_episodes:
            initial += read_episodes(settings.initial_episodes, codecs)
        initial_steps, copies = sum(x.steps for x in initial), settings.relabel * bool(relabel)
        replay = _replay(settings, codecs, files, initial_steps, copies, time_limit)
        try:
            state = _state(settings, codecs, files)
        except trees.Misfit as error:
            lines = [f"{directory.path} has weights that do not fit these changes:", *changed.lines]
            raise UsageError(
                "\n".join([*lines, f"({error})"]) if changed.lines else str(error)
            ) from error

        if settings.log.files and settings.reward_fn:
            rules = Rules(codecs, settings.reward_fn)
            initial = [sources.rewarded(bundle, codecs, rules) for bundle in initial]

        stop.check()
        if not resuming:
            stack.enter_context(directory.locked())
            stack.callback(opener.close)
            directory.check_still_new()
        current = changes.inputs(settings, envs, inputs)
        before = Manifest.read(directory) if changed.env_edited else None
        stack.enter_context(files.writing(codecs, time_limit, facts, inputs if before else current))
        if initial:
            files.episodes.add_initial(initial)
            initial.clear()
        if rescoring:
            files.drop_verdicts()
        if rescoring or not files.journal.saved:
            files.save(state)
        run = Run(settings, codecs, time_limit, envs, files, replay, replay.buffer(), relabel)
        run.accept_changes = accept_changes
        if before:
            _check_edit(run, state, before, current)
        _announce(run)
        yield run, state


def _reopen_evaluation(files: RunFiles, settings: SimPLe, changed: changes.Changes) -> bool:
    """Whether scores are outdated or too few. If so, a finished run is to be evaluated again."""
    ours = [x for x in files.scores if x["temperature"] == settings.eval.temperature]
    last = [x for x in ours if x["epoch"] + 1 == settings.n_epochs]
    outdated = changed.outdate_scores and bool(files.scores)
    too_few = files.finished and changed.more_episodes and len(last) < (settings.eval.episodes or 0)
    if outdated:
        files.forget_scores()
    if files.finished and (outdated or too_few):
        files.counters.reopen_evaluation()
    return outdated or too_few


def _check_edit(run: Run, state: State, before: Manifest, inputs: dict[str, Fingerprints]) -> None:
    """An edit of the env is recorded only once it has passed. Its check's steps count anyway."""
    directory = run.files.directory
    manifest = dataclasses.replace(Manifest.read(directory), inputs=inputs)
    before.write(directory)
    try:
        changes.check_edited_env(run)
    finally:
        run.count_steps()
        run.files.save(state)
    manifest.write(directory)


def _announce(run: Run) -> None:
    """The most steps that the run will have taken at its end, and the memory that images need."""
    settings, counters, store = run.settings, run.files.counters, run.files.episodes
    stored = store.collected_steps
    training = max(budget.for_training(settings, counters), stored)
    if run.envs:
        evaluation = run.files.scored_steps + Evaluate(run).most_steps()
        repeats = run.calls - stored - run.files.scored_steps + Collect(run).most_repeats()
        parts = {"training": training, "evaluation": evaluation, "repeats": repeats}
        uses = ", ".join(f"{steps:,} for {name}" for name, steps in parts.items() if steps)
        total, repeat = sum(parts.values()), settings.env.action_repeat
        each = f"; each is {repeat} steps of the env" if repeat > 1 else ""
        log.info("at most %s real steps%s%s", f"{total:,}", uses and f": {uses}", each)
    if cameras := run.codecs.observation.cameras:
        steps = training + store.steps(INITIAL)
        megabytes = steps * run.codecs.observation.layout.bytes / 1e6
        size = f"the run's {steps:,} steps will take {megabytes:,.0f} MB of memory"
        log.info("%s", "; ".join([*(str(camera.framing) for camera in cameras), size]))


def _envs(settings: SimPLe, opener: PoolCache) -> EnvPool | None:
    named = opener.factory or settings.env.id
    if settings.log.files and named:
        raise UsageError(
            "give a log or an env, not both; an env's steps go in SimPLe.initial_episodes"
        )
    if not named and settings.offline and not settings.eval.episodes:
        return None
    envs = opener(settings.env)
    # An episode that goes on needs its env to itself, or each epoch repeats its steps.
    usual = settings.real_streams if settings.continue_episodes or envs.remote else machine.cores()
    envs.widen(min(settings.real_workers or usual, settings.real_streams))
    return envs


def _hindsight(settings: SimPLe, envs: EnvPool | None) -> Hindsight | None:
    if not (settings.relabel and envs and envs.spaces.has_goals):
        return None

    def judge(achieved: Any, desired: Any) -> Any:
        [found] = envs.run([lambda env: iter([env.judge(achieved, desired)])])
        return found

    return Hindsight(judge, settings.relabel, settings.seed)


def _state(settings: SimPLe, codecs: Codecs, files: RunFiles) -> State:
    Rules(codecs, settings.known_reward, settings.done_fn).check()
    state = files.journal.restore(first_state(settings, codecs))
    if settings.initial_model and not files.journal.saved:
        return with_earlier_model(state, settings.initial_model, codecs)
    return state


def _replay(
    settings: SimPLe,
    codecs: Codecs,
    files: RunFiles,
    initial_steps: int,
    copies: int,
    time_limit: int | None,
) -> Replay:
    """With room for the whole run: the same room, wherever the run was cut."""
    layout = codecs.observation.layout
    each = BYTES_OF_ACTIVATIONS + settings.policy.frames * max(4 * layout.features, layout.bytes)
    examples = max(settings.dreams.count * settings.dreams.horizon, settings.trainer.batch_size)
    check_memory(examples * each, f"batches of {examples:,} dreamed or real steps")
    store, now, per_epoch = files.episodes, files.counters.epoch, settings.real_steps_per_epoch
    beyond = (max(store.steps(epoch) - per_epoch * (epoch >= now), 0) for epoch in store.epochs)
    steps = initial_steps + sum(beyond) + (settings.n_epochs - now) * per_epoch
    initial_steps += store.steps(INITIAL)
    return new_replay(settings, codecs, steps * (1 + copies), initial_steps, time_limit)
