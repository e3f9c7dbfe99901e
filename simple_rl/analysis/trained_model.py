"""A run's world model, loaded to be asked."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.data.batches import Batch, History
from simple_rl.data.store import EpisodeStore
from simple_rl.models.model import Forecast, members_of
from simple_rl.models.simulator import Simulator
from simple_rl.run.dataset import Dataset
from simple_rl.run.settings import stored, stored_codecs
from simple_rl.run.state import CLONE_WEIGHTS, MODEL_WEIGHTS, REWARD_WEIGHTS
from simple_rl.spaces.layouts import vector_of
from simple_rl.storage import trees
from simple_rl.storage.checkpoints import Checkpoints
from simple_rl.storage.counters import Counters
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.static import pinned


class TrainedModel:
    """Only reads, so it is safe beside a live run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        directory = RunDirectory.existing(path)
        settings, codecs = stored(directory).settings, stored_codecs(directory)
        saved, manifest = Checkpoints(directory.checkpoints).newest(), Manifest.read(directory)
        counters = Counters.of(saved)
        trained = counters.local_steps.get("world_model") or settings.initial_model
        if settings.model is None or saved is None or not trained or not counters.metrics_size:
            raise UsageError(f"{path} has no trained world model")
        self.settings, self.codecs, self.log = settings, codecs, manifest.log
        self.members = members_of(settings.model)
        store = EpisodeStore(directory.episodes, counters.episode_sizes)
        self.data = Dataset(settings, codecs, store, manifest.time_limit)
        self.data.read(last_epoch=counters.epoch)

        def loaded(kind: Any, prefix: str) -> Any:
            template = pinned(kind.create(codecs.layouts, np.random.default_rng(0)))
            return trees.from_arrays(template, trees.under(prefix, saved.arrays))

        classes = settings.reward_classes
        rewards = loaded(classes, REWARD_WEIGHTS) if classes else None
        self.simulator = self.data.simulator(loaded(settings.model, MODEL_WEIGHTS), rewards)
        self.clone_weights = trees.under(CLONE_WEIGHTS, saved.arrays)

    @devices.single_precision()
    def forecast(
        self, history: History, actions: Array, given: Array, samples: int = 1, seed: Any = 0
    ) -> Forecast:
        """On flat arrays. An ensemble's members each draw the same number of the samples."""
        samples = math.ceil(samples / self.members) * self.members
        run = compiled("forecast", _forecast, samples)
        return run(self.simulator, history, actions, given, seed)  # type: ignore[no-any-return]

    @devices.single_precision()
    def recorded(self, rows: NDArray[np.int32], steps: int) -> Batch:
        """The real steps from these rows on, after a history as the model reads it."""
        read = compiled("recorded", _recorded, int(steps))
        return jax.device_get(read(self.simulator, rows))  # type: ignore[no-any-return]

    def replayed(self, rows: NDArray[np.int32], steps: int, samples: int) -> tuple[Batch, Forecast]:
        """Real steps, and the model's forecast from the same start and the same actions."""
        real = self.recorded(rows, steps)
        given = vector_of(real.observations) if self.simulator.layout.size else real.actions
        return real, jax.device_get(self.forecast(real.history, real.actions, given, samples))

    def padded(self, history: History) -> History:
        """As long as the model reads. What is lacking is as before an episode's start."""
        frames, blank = self.simulator.frames, self.codecs.action.layout.blank
        lack = max(frames - history.actions.shape[1] - 1, 0)
        first = jax.tree.map(lambda x: x[:, 0], history.observations)
        start = History.first(first, blank * np.nan if self.simulator.masked else blank, lack + 1)
        both = jax.tree.map(
            lambda *x: jnp.concatenate(x, axis=1), tuple(start.past), tuple(history)
        )
        return History(*both).latest(frames)


def evenly(rows: NDArray[np.int32], count: int) -> NDArray[np.int32]:
    return np.asarray(rows[np.linspace(0, len(rows) - 1, count).astype(int)])


def _forecast(
    samples: int, simulator: Simulator, history: History, actions: Array, given: Array, seed: Any
) -> Forecast:
    return simulator.forecast(history, actions, given, devices.key_at(seed), samples)


def _recorded(steps: int, simulator: Simulator, rows: Int[Array, " batch"]) -> Batch:
    """Its mask ends with the episode, whichever side of the split the steps are on."""
    table = simulator.buffer.table
    batch = table.batch(rows, simulator.frames, steps, simulator.masked)
    return batch._replace(mask=jnp.arange(steps) < table.remaining[rows][:, None])
