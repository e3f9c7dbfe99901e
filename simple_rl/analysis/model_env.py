"""The learned model as a Gymnasium env."""

import os
import warnings
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.models.simulator import Dream
from simple_rl.trainer import devices


class ModelEnv(gymnasium.Env[Any, Any]):
    """Each episode begins where a real one did, and follows one of the ensemble's members."""

    def __init__(self, world: TrainedModel) -> None:
        self.observation_space, self.action_space = (codec.space for codec in world.codecs)
        self._world = world
        self._time_limit = world.time_limit or world.replay.longest_episode
        self._dream: Dream | None = None

        def begin(arrays: Any, row: Array) -> Dream:
            return world.recipe.simulator(arrays).at(jnp.full(world.members, row))

        def step(arrays: Any, dream: Dream, action: Array, seed: Array, member: Array) -> Any:
            actions = jnp.tile(action, (world.members, 1))
            dream, prediction = world.recipe.simulator(arrays).step(
                dream, actions, devices.key_at(seed)
            )
            return dream, jax.tree.map(lambda x: x[member], prediction)

        self._begin, self._step = jax.jit(begin), jax.jit(step)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            warnings.warn(
                "options are ignored: a dream starts where a real episode did", stacklevel=2
            )
        world, beginnings = self._world, self._world.buffer.beginnings
        row = beginnings.rows[self.np_random.integers(int(beginnings.size))]
        with devices.single_precision():
            self._dream, self._steps = self._begin(world.arrays, row), 0
        self._member = np.int32(self.np_random.integers(world.members))
        return world.codecs.observation.decode(world.buffer.table.observed(row)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._dream is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        observations, actions = self._world.codecs
        flat = actions.encode_one(actions.split(action))
        seed = np.uint32(self.np_random.integers(2**32))
        with devices.single_precision():
            self._dream, prediction = self._step(
                self._world.arrays, self._dream, flat, seed, self._member
            )
        self._steps += 1
        return (
            observations.decode(jax.device_get(prediction.observation)),
            float(prediction.reward),
            bool(prediction.terminated),
            self._steps >= self._time_limit,
            {name: float(value) for name, value in prediction.info.items()},
        )


def load_world(run: str | os.PathLike[str]) -> gymnasium.Env[Any, Any]:
    """The run's latest world model. Reading the run's config runs the code that it imports."""
    return ModelEnv(TrainedModel(run))
