"""A policy acting in a real env, one step at a time."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from simple_rl.data.batches import History
from simple_rl.envs.playing import Choose, Player
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.policy import Policy


class Actor:
    """Compiles once for all weights of one architecture, and for all temperatures."""

    def __init__(self, template: Policy, frames: int) -> None:
        structure = jax.tree.structure(template)

        # Flat leaves, because taking a module apart at each step costs more than running it.
        def act(leaves: list[jax.Array], history: History, noise: Noise) -> jax.Array:
            policy: Policy = jax.tree.unflatten(structure, leaves)
            actions, _ = policy(history)
            return actions.clip(actions.given(noise))[0]

        self._act, self._frames, self._layout = jax.jit(act), frames, template.layout

    def player(self, policy: Policy, sampling: Sampling) -> Player:
        leaves = jax.device_put(jax.device_get(jax.tree.leaves(policy)), jax.local_devices()[0])

        def begin(seed: int) -> Choose:
            generator = np.random.default_rng(seed)
            observations: list[NDArray[Any]] = []
            actions = [self._layout.blank] * self._frames

            def choose(observation: NDArray[Any]) -> NDArray[Any]:
                observations[:] = [*(observations or [observation] * self._frames)[1:], observation]
                if generator.random() < sampling.epsilon:
                    action = self._layout.uniform(generator)
                else:
                    history: Any = np.array([observations]), np.array([actions])[:, 1:]
                    noise = Noise.on_host(self._layout, generator, sampling.temperature)
                    action = np.asarray(self._act(leaves, History(*history), noise))
                actions[:] = [*actions[1:], action]
                return action

            return choose

        return begin
