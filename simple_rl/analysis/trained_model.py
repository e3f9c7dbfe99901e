"""A run's world model, loaded to be looked at."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.data.episodes import INITIAL, EpisodeStore
from simple_rl.models.model import members_of
from simple_rl.models.simulator import Dream
from simple_rl.run import request
from simple_rl.run.imagination import Learned, World
from simple_rl.run.state import MODEL_WEIGHTS, new_replay, stored_codecs
from simple_rl.storage import trees
from simple_rl.storage.checkpoints import Checkpoints
from simple_rl.storage.counters import Counters
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.static import pinned


class Replayed(NamedTuple):
    """Real steps, and copies of a dream that began alike and took the same actions."""

    start: NDArray[Any]  # [starts, size]
    observations: NDArray[Any]  # [starts, steps, size]
    rewards: NDArray[Any]  # [starts, steps]
    real: NDArray[np.bool_]  # [starts, steps]: False past the episode's end.
    held_out: NDArray[np.bool_]  # [starts, steps]: whether all the steps so far were.
    dreamed_observations: NDArray[Any]  # [starts, copies, steps, size]
    dreamed_rewards: NDArray[Any]  # [starts, copies, steps]
    dreamed_ends: NDArray[np.bool_]  # [starts, copies, steps]

    def part(self, select: Callable[[Any], NDArray[Any]]) -> "Replayed":
        """With only this of each observation."""
        names = "start", "observations", "dreamed_observations"
        return self._replace(**{name: select(getattr(self, name)) for name in names})


class TrainedModel:
    """Only reads, so it is safe beside a live run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        directory = RunDirectory.existing(path)
        self.settings, self.codecs = request.stored(directory).settings, stored_codecs(directory)
        saved = Checkpoints(directory.checkpoints).newest()
        counters = Counters(**saved.notes) if saved else Counters()
        trained = counters.local_steps.get("world_model") or self.settings.initial_model
        if self.settings.model is None or saved is None or not trained or not counters.metrics_size:
            raise UsageError(f"{path} has no trained world model")
        template = pinned(self.settings.model.create(self.codecs.layouts, np.random.default_rng(0)))
        self.members = members_of(self.settings.model)
        store = EpisodeStore(directory.episodes, counters.episode_sizes)
        steps = sum(store.steps(epoch) for epoch in range(INITIAL, counters.epoch + 1))
        manifest = Manifest.read(directory)
        self.time_limit, self.log = manifest.time_limit, manifest.log
        self.replay = new_replay(
            self.settings, self.codecs, steps, store.steps(INITIAL), self.time_limit
        )
        for epoch in range(INITIAL, counters.epoch + 1):
            self.replay.extend(store.records(epoch))
        self.buffer = self.replay.buffer()
        weights = trees.from_arrays(template, trees.under(MODEL_WEIGHTS, saved.arrays))
        self.arrays: Learned = jax.device_put(Learned(weights, self.buffer))
        self.recipe = World.of(self.settings, self.codecs)

    def replayed(self, rows: NDArray[np.int32], steps: int, copies: int) -> Replayed:
        """An ensemble's members each dream the same number of the copies."""
        steps = int(steps)
        copies = -(-copies // self.members) * self.members
        replay = compiled("replay", _replay, self.recipe, steps, copies)
        with devices.single_precision():
            return Replayed(*jax.device_get(replay(self.arrays, rows)))


def _replay(
    world: World, steps: int, copies: int, learned: Learned, rows: Int[Array, " starts"]
) -> Any:
    simulator, table = world.simulator(learned), learned.buffer.table

    def step(dream: Dream, each: tuple[Array, Array]) -> tuple[Dream, Any]:
        action, number = each
        dream, prediction = simulator.step(dream, action, devices.key_at(0, number))
        return dream, (prediction.observation, prediction.reward, prediction.terminated)

    real = table.batch(rows, 1, steps)
    actions = jnp.repeat(real.actions, copies, axis=0).swapaxes(0, 1)
    first = simulator.at(jnp.repeat(rows, copies))
    _, dreamed = jax.lax.scan(step, first, (actions, jnp.arange(steps)))
    by_start = jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(len(rows), copies, steps, *x.shape[2:]), dreamed
    )
    return (
        *(table.observed(rows), real.observations, real.rewards),
        jnp.arange(steps) < table.remaining[rows][:, None],
        jnp.cumprod(real.mask & table.held_out[rows][:, None], axis=1).astype(bool),
        *by_start,
    )
