"""Envs written for the old `gym` package, with four-value or five-value steps."""

import inspect
from typing import Any

import gym
import gymnasium

from simple_rl.core.errors import missing_extra

try:
    from shimmy.openai_gym_compatibility import _convert_space
except ImportError as error:
    raise missing_extra("an old gym env", "gym") from error


class LegacyEnv(gymnasium.Env[Any, Any]):
    """shimmy has an adapter for each generation of gym, but one env may mix the two."""

    def __init__(self, env: Any) -> None:
        self._env = _without_checker(env)
        self.observation_space = _convert_space(env.observation_space)
        self.action_space = _convert_space(env.action_space)
        self.render_mode = getattr(env, "render_mode", None)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if "seed" in inspect.signature(self._env.unwrapped.reset).parameters:
            result = self._env.reset(seed=seed)
        else:
            if hasattr(self._env, "seed"):
                self._env.seed(seed)
            result = self._env.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if has_info and not self._env.observation_space.contains(result):
            return result[0], result[1]
        return result, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, *ends, info = self._env.step(action)
        if len(ends) == 1:
            truncated = bool(ends[0] and info.get("TimeLimit.truncated"))
            ends = [ends[0] and not truncated, truncated]
        return observation, reward, ends[0], ends[1], info

    def render(self) -> Any:
        by_mode = "mode" in inspect.signature(self._env.unwrapped.render).parameters
        return self._env.unwrapped.render(mode="rgb_array") if by_mode else self._env.render()

    def close(self) -> None:
        self._env.close()


def _without_checker(env: Any) -> Any:
    """The one that `gym.make` adds needs NumPy 1."""
    if isinstance(env, gym.wrappers.env_checker.PassiveEnvChecker):
        return env.env
    if isinstance(env, gym.Wrapper):
        env.env = _without_checker(env.env)
    return env


def make(entry: Any, kwargs: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """`gym.make` adds wrappers that need five values and NumPy 1, so it is left out."""
    create = entry.entry_point
    create = create if callable(create) else gym.envs.registration.load(create)
    kwargs = {"max_episode_steps": entry.max_episode_steps, **entry.kwargs, **kwargs}
    limit = kwargs.pop("max_episode_steps")
    env = LegacyEnv(create(**kwargs))
    return gymnasium.wrappers.TimeLimit(env, limit) if limit else env
