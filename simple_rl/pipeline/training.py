"""`train` and `collect`: every check comes first, and only then is anything written."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from simple_rl.agents.acting import Actor
from simple_rl.agents.saved import load_policy
from simple_rl.data.episodes import INITIAL
from simple_rl.data.importing import read_episodes
from simple_rl.data.replay import Replay
from simple_rl.envs import making
from simple_rl.envs.codec import Codecs
from simple_rl.envs.playing import random_player
from simple_rl.envs.workers import RealEnvs
from simple_rl.pipeline import driver, request
from simple_rl.pipeline.journal import Journal
from simple_rl.pipeline.mode import Context
from simple_rl.pipeline.real import Collect
from simple_rl.pipeline.settings import Resolved
from simple_rl.pipeline.state import State, first_state, stored_codecs, with_earlier_model
from simple_rl.run import archive, ledger
from simple_rl.run.config import Source
from simple_rl.run.directory import RunDirectory
from simple_rl.run.errors import UsageError
from simple_rl.run.signals import stop
from simple_rl.training import devices
from simple_rl.world.simulator import Rules

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


def train(
    config: Source | Sequence[Source] = (),
    output_dir: PathLike | None = None,
    seed: int | None = None,
    bindings: str | Sequence[str] = (),
    env: str | making.Factory | None = None,
    *,
    accept_changes: bool = False,
    callback: driver.Callback | None = None,
) -> dict[str, Any]:
    """Trains, or resumes, and returns what `simple-rl status --json` would print.

    Args:
      config: presets or gin files; later ones win. With none, the run's own or a general preset.
      output_dir: the run directory; by default `runs/<preset or env>-<seed>`.
      seed: short for a binding of `SimPLe.seed`, whose default is 0.
      bindings: lines such as `"SimPLe.n_epochs = 20"`, which win over every file.
      env: a Gymnasium id, `module:Id`, `file.py:factory`, or a function that makes the env.
      accept_changes: resume under changed settings, if they fit the stored shapes.
      callback: gets each finished epoch's number and score, and returns True to stop there.
    """
    sources = [config] if isinstance(config, str | os.PathLike) else config
    lines = [bindings] if isinstance(bindings, str) else bindings
    with stop.listening():
        resolved, directory = request.requested(sources, output_dir, seed, lines, env)
        if resolved.settings.recording:
            raise UsageError(
                f"{directory.path} is a recording: `collect` resumes it, "
                "and SimPLe.initial_episodes trains on it"
            )
        with _opened(resolved, directory, env if callable(env) else None, accept_changes) as run:
            if run:
                driver.train_epochs(*run, callback)
    return ledger.status(directory)


def collect(
    env: str,
    steps: int,
    output_dir: PathLike,
    policy: PathLike | None = None,
    seed: int | None = None,
    bindings: Sequence[str] = (),
) -> dict[str, Any]:
    """Records episodes as a run of one epoch that has no other mode."""
    only_collecting = [
        *("SimPLe.n_epochs=1", f"SimPLe.real_steps_per_epoch={steps}"),
        *("SimPLe.model=None", "Eval.episodes=0"),
    ]
    with stop.listening():
        loaded = load_policy(policy) if policy else None
        # The policy's checksum is a setting of the run, so that another cannot resume it.
        only_collecting.append(f"SimPLe.recording={loaded.name if loaded else 'random'!r}")
        lines = [*bindings, *only_collecting]
        resolved, directory = request.requested(["base"], output_dir, seed, lines, env)
        with _opened(resolved, directory, acting=loaded and loaded.codecs) as run:
            if run:
                context, state = run
                player = loaded.player if loaded else random_player(context.codecs.layouts.action)
                driver.run_epochs(context, [Collect(context, player)], state)
    return ledger.status(directory)


@contextmanager
def _opened(
    resolved: Resolved,
    directory: RunDirectory,
    factory: making.Factory | None = None,
    accept_changes: bool = False,
    acting: Codecs | None = None,
) -> Iterator[tuple[Context, State] | None]:
    """The run, locked and ready to go on, or None if it is finished."""
    settings = resolved.settings
    devices.set_up_jax()
    directory.check_usable()
    with ExitStack() as stack:
        if resuming := directory.begun:
            stack.enter_context(directory.locked())
            if not accept_changes:
                request.check_changes(request.stored(directory), resolved, directory)
        journal = Journal(directory, resolved)
        if journal.finished:
            log.info("%s is finished; raise SimPLe.n_epochs to train on", directory.path)
            codecs = stored_codecs(directory)
            state = journal.restore(first_state(settings, codecs))
            with journal.writing(codecs, archive.read_json(directory.manifest)["time_limit"]):
                if not settings.recording:
                    journal.export(state)
            yield None
            return

        workers = min(settings.real_workers or os.cpu_count() or 1, settings.real_streams)
        envs = stack.enter_context(closing(RealEnvs(making.maker(settings.env, factory), workers)))
        codecs = Codecs.of(*envs.spaces)
        if resuming:
            codecs.check_same(stored_codecs(directory), f"the run {directory.path}")
        if acting:
            codecs.check_same(acting, "the policy")
        Rules(codecs, settings.reward_fn, settings.done_fn).check()
        state = journal.restore(first_state(settings, codecs))
        if settings.initial_model and not journal.saved:
            state = with_earlier_model(state, settings.initial_model, codecs)
        initial = []
        if settings.initial_episodes and not journal.store.entries(INITIAL):
            initial = read_episodes(settings.initial_episodes, codecs)
        to_come = (settings.n_epochs - journal.ledger.epoch) * settings.real_steps_per_epoch
        past = sum(journal.store.steps(epoch) for epoch in range(INITIAL, journal.ledger.epoch))
        steps = past + sum(episode.steps for episode in initial) + to_come
        replay = Replay(codecs, steps, settings.trainer.held_out, settings.initial_share)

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
