"""What `Env`'s settings wrap around an env."""

import copy
from typing import Any

import gymnasium
import numpy as np

from simple_rl.core.errors import missing_extra


class ResetOptions(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], options: dict[str, Any]) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # A copy, because envs pop from it.
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options))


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
