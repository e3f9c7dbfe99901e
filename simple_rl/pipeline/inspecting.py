"""A run's world model, loaded to be looked at."""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from simple_rl.data.episodes import INITIAL, EpisodeStore
from simple_rl.data.replay import Replay
from simple_rl.pipeline import dreaming, request
from simple_rl.pipeline.state import MODEL_WEIGHTS, stored_codecs
from simple_rl.process.errors import UsageError
from simple_rl.storage import trees
from simple_rl.storage.checkpoints import Checkpoints
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.ledger import Ledger, Manifest
from simple_rl.training import devices
from simple_rl.world.simulator import Dream, Simulator


class Replayed(NamedTuple):
    """Real steps, and copies of a dream that began alike and took the same actions."""

    start: NDArray[Any]  # [starts, size]
    observations: NDArray[Any]  # [starts, steps, size]
    rewards: NDArray[Any]  # [starts, steps]
    real: NDArray[np.bool_]  # [starts, steps]: False past the episode's end.
    dreamed_observations: NDArray[Any]  # [starts, copies, steps, size]
    dreamed_rewards: NDArray[Any]  # [starts, copies, steps]
    dreamed_ends: NDArray[np.bool_]  # [starts, copies, steps]


class TrainedWorld:
    """Only reads, so it is safe beside a live run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        devices.set_up_jax()
        directory = RunDirectory.existing(path)
        self.settings, self.codecs = request.stored(directory).settings, stored_codecs(directory)
        saved = Checkpoints(directory.checkpoints).newest()
        ledger = Ledger(**saved.notes) if saved else Ledger()
        trained = ledger.local_steps.get("world_model") or self.settings.initial_model
        if self.settings.model is None or saved is None or not trained or not ledger.metrics_size:
            raise UsageError(f"{path} has no trained world model")
        template = self.settings.model.create(self.codecs.layouts, np.random.default_rng(0))
        self.members: int = getattr(self.settings.model, "members", 1)
        store = EpisodeStore(directory.episodes, ledger.episode_sizes)
        steps = sum(store.steps(epoch) for epoch in range(INITIAL, ledger.epoch + 1))
        held_out, clip = self.settings.trainer.held_out, self.settings.reward_clip
        self.replay = Replay(self.codecs, steps, held_out, reward_clip=clip)
        for epoch in range(INITIAL, ledger.epoch + 1):
            self.replay.extend(store.episodes(epoch))
        self.buffer = self.replay.buffer()
        weights = trees.from_arrays(template, trees.under(MODEL_WEIGHTS, saved.arrays))
        self.arrays: dreaming.Learned = jax.device_put((weights, self.buffer))
        self.time_limit: int | None = Manifest.read(directory).time_limit

    def simulator(self, arrays: dreaming.Learned) -> Simulator:
        return dreaming.simulator(self.settings, self.codecs, arrays)

    def replayed(self, rows: NDArray[np.int32], steps: int, copies: int) -> Replayed:
        """An ensemble's members each dream the same number of the copies."""
        copies = -(-copies // self.members) * self.members

        def replay(arrays: dreaming.Learned, rows: Int[Array, " starts"]) -> Any:
            world, table = self.simulator(arrays), arrays[1].table

            def step(dream: Dream, each: tuple[Array, Array]) -> tuple[Dream, Any]:
                dream, prediction = world.step(dream, each[0], devices.key_at(0, each[1]))
                return dream, prediction[:3]

            real = table.batch(rows, 1, steps)
            actions = jnp.repeat(real.actions, copies, axis=0).swapaxes(0, 1)
            first = world.at(jnp.repeat(rows, copies))
            dreamed = jax.lax.scan(step, first, (actions, jnp.arange(steps)))[1]
            return (
                *(table.observations[rows], real.observations, real.rewards),
                jnp.arange(steps) < table.remaining[rows][:, None],
                *(
                    x.swapaxes(0, 1).reshape(len(rows), copies, steps, *x.shape[2:])
                    for x in dreamed
                ),
            )

        return Replayed(*jax.device_get(jax.jit(replay)(self.arrays, rows)))
