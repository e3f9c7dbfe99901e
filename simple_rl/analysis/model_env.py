"""The learned model as a Gymnasium env."""

import os
import warnings
from typing import Any

import gymnasium
import jax
import numpy as np
from jaxtyping import Array

from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.models.simulator import Dream, Simulator
from simple_rl.trainer import devices


class ModelEnv(gymnasium.Env[Any, Any]):
    """Each episode begins where a real one did, and follows one of the ensemble's members."""

    def __init__(self, world: TrainedModel) -> None:
        self.observation_space, self.action_space = (codec.space for codec in world.codecs)
        self._world = world
        self._time_limit = world.data.time_limit or world.data.replay.longest_episode
        self._dream: Dream | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            warnings.warn(
                "options are ignored: a dream starts where a real episode did", stacklevel=2
            )
        world, buffer = self._world, self._world.data.buffer
        row = self.np_random.choice(buffer.beginnings.all())
        with devices.single_precision():
            self._dream = _begin(world.simulator, np.full(world.members, row))
        self._member, self._steps = self.np_random.integers(world.members), 0
        return world.codecs.observation.decode(self._own(self._dream.observation)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._dream is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        observations, actions = self._world.codecs
        flat = np.tile(actions.encode_one(actions.split(action)), (self._world.members, 1))
        seed = np.uint32(self.np_random.integers(2**32))
        with devices.single_precision():
            self._dream, predictions = _step(self._world.simulator, self._dream, flat, seed)
        prediction = self._own(predictions)
        self._steps += 1
        return (
            observations.decode(prediction.observation),
            float(prediction.reward),
            bool(prediction.terminated),
            self._steps >= self._time_limit,
            {name: float(value) for name, value in prediction.info.items()},
        )

    def _own(self, batch: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[self._member], batch)


_begin = jax.jit(Simulator.at)


@jax.jit
def _step(simulator: Simulator, dream: Dream, actions: Array, seed: Array) -> Any:
    return simulator.step(dream, actions, devices.key_at(seed))


def load_world(run: str | os.PathLike[str]) -> gymnasium.Env[Any, Any]:
    """The run's latest world model. Reading the run's config runs the code that it imports."""
    return ModelEnv(TrainedModel(run))
