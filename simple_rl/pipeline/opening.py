"""Opens a run for training: every check comes first, and only then is anything written."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from simple_rl.data.episodes import INITIAL
from simple_rl.data.importing import read_episodes
from simple_rl.data.replay import Replay
from simple_rl.envs import making
from simple_rl.envs.codec import Codecs, ImageCodec
from simple_rl.envs.workers import RealEnvs
from simple_rl.pipeline import request
from simple_rl.pipeline.journal import Journal
from simple_rl.pipeline.mode import Context
from simple_rl.pipeline.settings import Resolved, SimPLe
from simple_rl.pipeline.state import State, first_state, stored_codecs, with_earlier_model
from simple_rl.policies.acting import Actor
from simple_rl.process.errors import check_memory
from simple_rl.process.signals import stop
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.ledger import Manifest
from simple_rl.training import devices
from simple_rl.world.simulator import Rules

log = logging.getLogger(__name__)
BYTES_OF_ACTIVATIONS = 1000  # For one example, at the very least.


@contextmanager
def opened(
    resolved: Resolved,
    directory: RunDirectory,
    factory: making.Factory | None = None,
    accept_changes: bool = False,
    acting: Codecs | None = None,
) -> Iterator[tuple[Context, State] | None]:
    """The run, locked and ready to go on, or None if it is finished.

    `acting` has the spaces of a policy from elsewhere that is to act in the env.
    """
    settings = resolved.settings
    devices.set_up_jax()
    directory.check_usable()
    with ExitStack() as stack:
        changed = False
        if resuming := directory.begun:
            stack.enter_context(directory.locked())
            changed = request.check_changes(directory, resolved, accept_changes)
        journal = Journal(directory, resolved)
        if journal.finished and not changed:
            # It still takes harmless changes, and gets back a policy or a view that it lost.
            with journal.writing(stored_codecs(directory), Manifest.read(directory).time_limit):
                log.info("%s is finished; raise SimPLe.n_epochs to train on", directory.path)
            yield None
            return

        workers = min(settings.real_workers or os.cpu_count() or 1, settings.real_streams)
        envs = stack.enter_context(closing(RealEnvs(making.maker(settings.env, factory), workers)))
        codecs = Codecs.of(*envs.spaces, settings.images)
        if resuming:
            codecs.check_same(stored_codecs(directory), f"the run {directory.path}")
        if acting:
            codecs.check_same(acting, "the policy")
        initial = []
        if settings.initial_episodes and not journal.store.entries(INITIAL):
            initial = read_episodes(settings.initial_episodes, codecs)
        replay = _replay(settings, codecs, journal, sum(episode.steps for episode in initial))
        state = _state(settings, codecs, journal)

        stop.check()
        if not resuming:
            stack.enter_context(directory.locked())
            directory.check_still_new()
        stack.enter_context(journal.writing(codecs, envs.time_limit))
        if initial:
            journal.store.add_initial(initial)
            initial.clear()
        if not journal.saved:
            journal.save(state)
        actor = Actor(state.agent.policy, settings.policy.frames)
        yield Context(settings, codecs, envs, journal, actor, replay), state


def _state(settings: SimPLe, codecs: Codecs, journal: Journal) -> State:
    Rules(codecs, settings.reward_fn, settings.done_fn).check()
    state = journal.restore(first_state(settings, codecs))
    if settings.initial_model and not journal.saved:
        return with_earlier_model(state, settings.initial_model, codecs)
    return state


def _replay(settings: SimPLe, codecs: Codecs, journal: Journal, initial_steps: int) -> Replay:
    """With room for the whole run: the same room, wherever the run was cut."""
    layout = codecs.observation.layout
    each = BYTES_OF_ACTIVATIONS + settings.policy.frames * max(4 * layout.features, layout.bytes)
    examples = max(settings.dreams.count * settings.dreams.horizon, settings.trainer.batch_size)
    check_memory(examples * each, f"batches of {examples:,} dreamed or real steps")
    store, now, per_epoch = journal.store, journal.ledger.epoch, settings.real_steps_per_epoch
    beyond = (max(store.steps(epoch) - per_epoch * (epoch >= now), 0) for epoch in store.epochs)
    steps = initial_steps + sum(beyond) + (settings.n_epochs - now) * per_epoch
    if isinstance(codecs.observation, ImageCodec):
        size = f"the run's {steps:,} steps will take {steps * layout.bytes / 1e6:,.0f} MB of memory"
        log.info("%s; %s", codecs.observation.framing, size)
    options = settings.initial_share, settings.reward_clip, settings.recency
    return Replay(codecs, steps, settings.trainer.held_out, *options)
