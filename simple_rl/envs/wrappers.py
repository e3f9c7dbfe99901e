"""What `Env`'s settings wrap around an env."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from simple_rl.core.errors import UsageError, missing_extra


class ResetOptions(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], options: dict[str, Any]) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # A copy, because envs pop from it.
        options = copy.deepcopy(self._options if options is None else options)
        return self.env.reset(seed=seed, options=options)


class OneOfSeveral(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The envs of a vector env. An episode's seed picks one, so no result depends on the worker."""

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        super().__init__(envs[0])
        self._envs, self.copies = envs, len(envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.env = self._envs[(seed or 0) % self.copies]
        return self.env.reset(seed=seed, options=options)

    def close(self) -> None:
        for env in self._envs:
            env.close()


class BatchOfOne(gymnasium.Env[Any, Any]):
    def __init__(self, batched: VectorEnv[Any, Any, Any]) -> None:
        self._batched = batched
        self.observation_space = batched.single_observation_space
        self.action_space = batched.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._first(*self._batched.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        room: Any = create_empty_array(self.action_space)
        actions = concatenate(self.action_space, [action], room)
        observations, rewards, terminated, truncated, infos = self._batched.step(actions)
        observation, info = self._first(observations, infos)
        return info.get("final_obs", observation), rewards[0], terminated[0], truncated[0], info

    def close(self) -> None:
        self._batched.close()

    def _first(self, observations: Any, infos: dict[str, Any]) -> Any:
        info = {x: y[0] for x, y in infos.items() if isinstance(y, np.ndarray) and x[0] != "_"}
        return next(iterate(self._batched.observation_space, observations)), info


def unbatched(batched: VectorEnv[Any, Any, Any]) -> gymnasium.Env[Any, Any]:
    """Streams step and reset apart, which a vector env as a whole cannot."""
    if isinstance(batched, SyncVectorEnv):
        return OneOfSeveral(batched.envs)
    if isinstance(batched, AsyncVectorEnv):
        batched.close()
        return OneOfSeveral([make() for make in batched.env_fns])
    if batched.num_envs > 1:
        batched.close()
        raise UsageError(
            f"the {batched.num_envs} envs of {batched} cannot be stepped apart. Make it with one "
            f"env, and set SimPLe.real_streams = {batched.num_envs}"
        )
    return BatchOfOne(batched)


class RepeatAction(gymnasium.Wrapper[Any, Any, Any, Any]):
    """One step of ours is several of the env's, and earns their sum."""

    def __init__(self, env: gymnasium.Env[Any, Any], times: int) -> None:
        super().__init__(env)
        self.action_repeat = times

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        for _ in range(self.action_repeat):
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action))
            total = total + reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


def time_limit(env: gymnasium.Env[Any, Any]) -> int | None:
    """In our steps."""
    repeat = env.action_repeat if isinstance(env, RepeatAction) else 1
    spec = env.env.spec if isinstance(env, RepeatAction) else env.spec
    return -(-spec.max_episode_steps // repeat) if spec and spec.max_episode_steps else None


def rendered(env: gymnasium.Env[Any, Any]) -> Any:
    """As bytes, where some envs give shades from 0 to 1."""
    try:
        frame: Any = env.render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra(f"--video ({error})", "render") from error
    if frame is None or isinstance(frame, str):
        return None
    shades = np.asarray(frame)
    return np.uint8(shades * 255 if shades.dtype.kind in "bf" and shades.max() <= 1 else shades)
