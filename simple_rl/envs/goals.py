"""Envs in Gymnasium's goal form."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from simple_rl.spaces.structure import ACHIEVED, DESIRED


def has_goals(env: gymnasium.Env[Any, Any]) -> bool:
    space = env.observation_space
    parts = space.spaces if isinstance(space, gymnasium.spaces.Dict) else {}
    shapes = [parts[name].shape for name in (ACHIEVED, DESIRED) if name in parts]
    alike = len(shapes) == 2 and shapes[0] is not None and shapes[0] == shapes[1]
    return alike and env.has_wrapper_attr("compute_reward")


def relabelled(
    env: gymnasium.Env[Any, Any], achieved: NDArray[Any], desired: NDArray[Any]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Each step's reward and termination. One at a time, as not every env takes a batch."""

    def each(method: str) -> list[Any]:
        rule = env.get_wrapper_attr(method)
        return [np.asarray(rule(*pair, {})).item() for pair in zip(achieved, desired, strict=True)]

    ends = each("compute_terminated") if env.has_wrapper_attr("compute_terminated") else None
    return np.array(each("compute_reward"), float), np.array(ends or [False] * len(achieved), bool)
