"""Classic tasks with their velocities hidden, so that only a policy with memory can solve them."""

import gymnasium
from gymnasium.spaces import Box


def showing(name: str, entries: list[int]) -> gymnasium.Env:
    env = gymnasium.make(name)
    space = Box(env.observation_space.low[entries], env.observation_space.high[entries])
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[entries], space)


def pendulum() -> gymnasium.Env:
    return showing("Pendulum-v1", [0, 1])


def cartpole() -> gymnasium.Env:
    return showing("CartPole-v1", [0, 2])
