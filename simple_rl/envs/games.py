"""Atari, MinAtar and DeepMind Control, whose packages are extras."""

import importlib
import os
import re
import sys
from ctypes.util import find_library
from typing import Any

import gymnasium
import numpy as np

from simple_rl.core.errors import UsageError, missing_extra

# The first part of an id: the extra that it needs, and the module that registers it.
FAMILIES = {
    "ALE": ("atari", "ale_py"),
    "MinAtar": ("minatar", "minatar.gym"),
    "dm_control": ("dmc", "dm_control"),
}
# MuJoCo's OpenGL backends that need no display, and the system's library for each.
HEADLESS = {"egl": "EGL", "osmesa": "OSMesa"}
MUJOCO_MODULES = ("shimmy.dm_control", "gymnasium.envs.mujoco")
FRAME_SKIP, MOST_NO_OPS = 4, 30
# The wrapper does the skipping. A game is cut after 30 minutes, at 60 frames a second.
ATARI_100K = {
    "frameskip": 1,
    "repeat_action_probability": 0.0,
    "max_num_frames_per_episode": 108_000,
}


def is_atari(env_id: str | None) -> bool:
    return bool(re.search(r"ALE/|NoFrameskip-v\d$", env_id or ""))


def register(env_id: str) -> None:
    namespace = "ALE" if is_atari(env_id) else env_id.partition("/")[0]
    known = any(spec.namespace == namespace for spec in gymnasium.registry.values())
    if namespace in FAMILIES and not known:
        extra, name = FAMILIES[namespace]
        try:
            if namespace == "dm_control":
                _load_opengl()
                importlib.import_module("shimmy")
            module = importlib.import_module(name)
        except ImportError as error:
            raise missing_extra(f"the env {env_id}", extra) from error
        if namespace == "MinAtar":  # The others register their envs as they are imported.
            module.register_envs()


def choose_opengl(rendering: bool) -> None:
    """MuJoCo's default backend needs a display, which Linux may lack. The user's choice stands."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        usable = (name for name, library in HEADLESS.items() if rendering and find_library(library))
        os.environ.setdefault("MUJOCO_GL", next(usable, "disable"))


def _load_opengl() -> None:
    """dm_control does so as it is imported, and shimmy would hide a failure."""
    choose_opengl(rendering=False)
    try:
        importlib.import_module("dm_control.mujoco")
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise _cannot_render(error) from error


def _cannot_render(error: Exception) -> UsageError:
    return UsageError(
        f"MuJoCo cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')}: {error}\n"
        "Without a display, install EGL or OSMesa, and set MUJOCO_GL to egl or osmesa"
    )


class MuJoCoRendering(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Each OpenGL backend fails in a way of its own, and none says what to do."""

    def render(self) -> Any:
        try:
            return self.env.render()
        except Exception as error:
            raise _cannot_render(error) from error


class Atari100k(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gymnasium's own wrapper needs OpenCV, and shows stale frames where a game ends."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        if not hasattr(env.unwrapped, "ale") or not env.spec or env.spec.kwargs["frameskip"] != 1:
            raise UsageError(
                "Env.atari_100k is for ids such as ALE/Pong-v5, and does its own frame skipping"
            )
        super().__init__(env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        screen, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, MOST_NO_OPS + 1)):
            screen, *_, info = self.env.step(0)
        return screen, info

    def step(self, action: Any) -> Any:
        screens, total = [], 0.0
        for _ in range(FRAME_SKIP):
            screen, reward, terminated, truncated, info = self.env.step(action)
            screens.append(screen)
            total += float(reward)
            if terminated or truncated:
                break
        if np.ndim(screen) == 1:  # The console's memory.
            return screen, total, terminated, truncated, info
        # Some games draw a thing only in every other frame.
        return np.maximum(screens[-2:][0], screen), total, terminated, truncated, info


class FreshMinAtar(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A sticky action could repeat the previous episode's last, which a resumed run never took."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        inner: Any = self.env.unwrapped
        inner.game.last_action = 0
        return self.env.reset(seed=seed, options=options)


def wrapped(env: gymnasium.Env[Any, Any], atari_100k: bool) -> gymnasium.Env[Any, Any]:
    if atari_100k:
        return Atari100k(env)
    module = type(env.unwrapped).__module__
    if module.startswith(MUJOCO_MODULES) and env.render_mode:
        return MuJoCoRendering(env)
    return FreshMinAtar(env) if module == "minatar.gym" else env
