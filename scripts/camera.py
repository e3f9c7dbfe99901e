"""DeepMind Control seen through its camera alone. Without a screen, set MUJOCO_GL=egl or osmesa."""

from typing import Any

import gymnasium
import numpy as np
import shimmy
from dm_control import suite

from simple_rl.envs.wrappers import RepeatAction

SIDE = 48
PLAIN = {"shadow": False, "reflection": False}  # These would take most of the time of a step.


def filmed(domain: str, task: str) -> gymnasium.Env:
    world = suite.load(domain, task)

    def picture(_: Any) -> Any:
        return world.physics.render(SIDE, SIDE, camera_id=0, render_flag_overrides=PLAIN).copy()

    space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    env = RepeatAction(shimmy.DmControlCompatibilityV0(world), 2)  # Before anything is drawn.
    return gymnasium.wrappers.TransformObservation(env, picture, space)


def cartpole() -> gymnasium.Env:
    return filmed("cartpole", "swingup")
