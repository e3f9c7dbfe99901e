"""A worked example: a water tank that a pump must hold at a target level.

simple-rl train --env docs/examples/tank.py:Tank
"""

import gymnasium
import numpy as np
from gymnasium import spaces

STEPS = 50


class Tank(gymnasium.Env):
    """Water drains faster the higher it stands, and faster again while a valve is open."""

    def __init__(self, valve_chance=0.05):
        self.valve_chance = valve_chance
        self.observation_space = spaces.Dict(
            {
                "level": spaces.Box(0, 2000, (), np.float64),  # Millimetres.
                "target": spaces.Box(0, 2000, (), np.float64),
                "valve_open": spaces.Discrete(2),
            }
        )
        self.action_space = spaces.Box(0, 200, (1,))  # Millimetres pumped in one step.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # All chance comes from the seed, so a run resumes exactly.
        self.level, self.target = self.np_random.uniform(300, 1200, size=2)
        self.valve_open, self.steps = 0, 0
        return self.observe(), {}

    def step(self, action):
        drained = (1.5 + 1.5 * self.valve_open) * np.sqrt(self.level)
        self.level = np.clip(self.level + action[0] - drained, 0, 2000)
        self.valve_open ^= int(self.np_random.random() < self.valve_chance)
        self.steps += 1
        observation = self.observe()
        return observation, reward(None, action, observation), False, self.steps >= STEPS, {}

    def observe(self):
        level, target = np.array(self.level), np.array(self.target)
        return {"level": level, "target": target, "valve_open": self.valve_open}


def reward(observation, action, next_observation):
    """Plain arithmetic, so JAX can trace it too, as `SimPLe.reward_fn`."""
    return -abs(next_observation["level"] - next_observation["target"]) / 1000


def proportional(observation):
    """The proportional controller that the tank has, as `--baseline`."""
    return [50 + 0.1 * (observation["target"] - observation["level"])]
