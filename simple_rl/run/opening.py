"""Opens a run for training: every check comes first, and only then is anything written."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from simple_rl.core.errors import UsageError
from simple_rl.core.machine import check_memory
from simple_rl.core.signals import stop
from simple_rl.data.hindsight import Hindsight
from simple_rl.data.store import INITIAL
from simple_rl.envs.pool import EnvPool, PoolCache
from simple_rl.run import budget, changes, sources
from simple_rl.run.collector import most_repeats
from simple_rl.run.context import Run
from simple_rl.run.dataset import Dataset
from simple_rl.run.evaluation_plan import most_steps
from simple_rl.run.hidden_state import HiddenState
from simple_rl.run.run_files import RunFiles
from simple_rl.run.settings import Resolved, SimPLe
from simple_rl.run.sources import Sources
from simple_rl.run.state import State, first_state, with_earlier_model, with_earlier_weights
from simple_rl.spaces.codec import Codecs
from simple_rl.storage import trees
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.trainer import devices

log = logging.getLogger(__name__)

BYTES_OF_ACTIVATIONS = 1400  # For one example, at the very least.


@contextmanager
def opened(
    resolved: Resolved,
    directory: RunDirectory,
    pools: PoolCache,
    accept_changes: bool = False,
    acting: Codecs | None = None,
    names_data: bool = True,
    load_controller: Callable[[], Any] | None = None,
) -> Iterator[tuple[Run, State] | None]:
    """The run, locked and ready to go on, or None if it is finished.

    `acting` has the spaces of a policy from elsewhere that is to act in the env. A command that
    `names_data` means the files as they are now, and not the run's copy.
    """
    settings, before, changed = resolved.settings, None, changes.Changes()
    directory.check_usable()
    with devices.set_up_jax(), ExitStack() as stack:
        if directory.begun:
            stack.enter_context(directory.locked())
            before = Manifest.read(directory)
            changed = changes.check(directory, resolved, accept_changes, names_data)
        files = RunFiles(directory, resolved)
        rescoring = files.reopen_evaluation(changed.outdate_scores, changed.more_episodes)
        config: Any = {
            "config": resolved.text,
            "n_epochs": settings.n_epochs,
            "import_folders": list(map(str, resolved.folders)),
        }
        if before and files.finished and not (changed.lines or changed.env_edited or rescoring):
            # It still takes harmless changes, and gets back a policy or a view that it lost.
            with files.writing(dataclasses.replace(before, **config)):
                log.info(
                    "%s is finished; raise --steps or SimPLe.n_epochs to train on", directory.path
                )
            yield None
            return

        def close_envs(error: object, *_: object) -> None:
            """Before the lock is given up. They stay as they stand for a run that opens again."""
            if error is not HiddenState:
                pools.close()

        stack.push(close_envs)
        envs = sources.open_envs(settings, pools)
        if envs and load_controller:
            envs.attach(load_controller)
        found = sources.gather(settings, envs, files, acting)
        data = _dataset(settings, found, files, envs)
        state = _state(data, files, changed)
        stop.check()
        if not before:
            stack.enter_context(directory.locked())
            stack.push(close_envs)
            directory.check_still_new()

        inputs = changes.inputs(settings, envs, before.inputs if before else {})
        manifest = Manifest(found.codecs.to_json(), found.time_limit, found.log, inputs, **config)
        # An edit of the env is recorded only once it has passed its check.
        stack.enter_context(files.writing(before if before and changed.env_edited else manifest))
        if found.initial:
            files.episodes.add_initial(found.initial)
            found.initial.clear()
        if rescoring:
            files.drop_verdicts()
        if rescoring or not files.journal.saved:
            files.save(state)
        run = Run(settings, found.codecs, found.time_limit, envs, files, data, accept_changes)
        if changed.env_edited:
            try:
                changes.check_edited_env(run)
            finally:
                run.count_repeats()
                files.save(state)
            manifest.write(directory)
        _announce(run)
        yield run, state


def _dataset(settings: SimPLe, found: Sources, files: RunFiles, envs: EnvPool | None) -> Dataset:
    """With room for the whole run: the same room, wherever the run was cut."""
    layout, store, epoch = found.codecs.observation.layout, files.episodes, files.counters.epoch
    each = BYTES_OF_ACTIVATIONS + settings.policy.frames * max(4 * layout.features, layout.bytes)
    examples = max(settings.dreams.count * settings.dreams.horizon, settings.trainer.batch_size)
    check_memory(examples * each, f"batches of {examples:,} dreamed or real steps")
    size, later = settings.real_steps_per_epoch, [x for x in store.epochs if x >= epoch]
    to_collect = (settings.n_epochs - epoch) * size - sum(min(store.steps(x), size) for x in later)
    to_import, relabel = sum(batch.steps for batch in found.initial), None
    if envs and sources.relabels(settings, envs):
        relabel = Hindsight(envs.goal_reward, settings.relabel, settings.seed)
    return Dataset(settings, found.codecs, store, found.time_limit, to_import, to_collect, relabel)


def _state(data: Dataset, files: RunFiles, changed: changes.Changes) -> State:
    state = first_state(data.settings, data.codecs)
    try:
        state = files.journal.restore(state)
    except trees.Misfit as error:
        if data.settings.hidden_state and not files.counters.has_learned:
            return state  # The stored networks are untrained, and have no memory.
        if not changed.lines:
            raise
        title = f"{files.directory.path} has weights that do not fit these changes:"
        raise UsageError("\n".join([title, *changed.lines, f"({error})"])) from error
    if (baseline := data.settings.baseline).warm_start and not files.journal.saved:
        state = with_earlier_weights(state, str(baseline.controller))
    if data.settings.initial_model and not files.journal.saved:
        return with_earlier_model(state, data.settings.initial_model, data.codecs)
    return state


def _announce(run: Run) -> None:
    """The most steps that the run will have taken at its end, and the memory that images need."""
    settings, counters, store = run.settings, run.files.counters, run.files.episodes
    stored = store.collected_steps
    training = max(budget.for_training(settings, counters), stored)
    if run.envs:
        evaluation = run.files.scored_steps + most_steps(run)
        repeats = run.calls - stored - run.files.scored_steps + most_repeats(run)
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
