"""Tiny envs whose right answers are known, and envs that misbehave."""

import itertools
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv


class Fork(gymnasium.Env):
    """Pays 1 in either of two states, and ends at once: by termination in 0, by the clock in 1."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        return self.state, 1.0, self.state == 0, self.state == 1, {}


class Slope(gymnasium.Env):
    """Linear, and never ends. The best action is the lowest."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(1, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer = self.np_random.normal(size=1).astype(np.float32)
        return self.buffer, {}

    def step(self, action):
        self.buffer[:] = 0.5 * self.buffer + 0.1 * action  # The same array at every step.
        return self.buffer, -action[0], False, False, {}


class Puck(gymnasium.Env):
    """A mass is to be pushed to the origin. Only its position is measured."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.velocity, self.steps = self.np_random.uniform(-1, 1, 1), 0.0, 0
        return np.float32(self.position), {}

    def step(self, action):
        self.position = self.position + self.velocity
        self.velocity, self.steps = self.velocity + 0.05 * action, self.steps + 1
        return np.float32(self.position), -abs(self.position[0]), False, self.steps == 30, {}


class Nested(gymnasium.Env):
    """Every kind of space at once. It fails on an action that is not a member of its space."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            wild=spaces.Box(-np.inf, np.inf, (3,), np.float64),
            parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])]),
        )
        self.action_space = spaces.Dict(
            push=spaces.Box(np.array([-1e3, 2.0]), np.array([10, 2.5]), dtype=np.float64),
            grid=spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[5, 0], [-2, 1]]),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observe(), action["push"][1], self.np_random.random() < 0.2, False, {}

    def observe(self):
        wild = self.np_random.normal(size=3) * [1e-8, 1e12, 0] + [0, 0, 7]
        bits = self.np_random.integers(2, size=(2, 2), dtype=np.int8)
        return {"wild": wild, "parts": (int(self.np_random.integers(-1, 2)), bits)}


class Watched(CartPoleEnv):
    """CartPole that allows one instance at a time, and passes each step's result to `hook`."""

    open = False

    def __init__(self, hook=lambda result: result):
        assert not Watched.open, "a second instance"
        super().__init__()
        Watched.open, self.hook = True, hook

    def step(self, action):
        return self.hook(super().step(action))

    def close(self):
        Watched.open = False


def gated_cartpole(free_steps=100):
    """After some steps, it stalls for as long as the file named by GATE exists."""
    steps = itertools.count()

    def stall(result):
        gate = Path(os.environ.get("GATE", "nowhere"))
        if gate.is_file() and (next(steps) >= free_steps or gate.with_suffix(".reached").exists()):
            gate.with_suffix(".reached").touch()
            while gate.is_file():
                time.sleep(0.05)
        return result

    return gymnasium.wrappers.TimeLimit(Watched(stall), 500)


class Dot(gymnasium.Env):
    """A red dot walks along the top of a channels-first image."""

    observation_space, action_space = spaces.Box(0, 255, (3, 2, 5), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.column = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.column += 1
        image = np.zeros((3, 2, 5), np.uint8)
        image[0, 0, self.column] = 255
        return image, 0, self.column == 4, False, {}


class Coin(gymnasium.Env):
    """After a blank frame, a square appears: three times in ten on the left, else on the right."""

    observation_space, action_space = spaces.Box(0, 255, (8, 8), np.uint8), spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros((8, 8), np.uint8), {}

    def step(self, action):
        left = self.np_random.random() < 0.3
        return self.side(left), float(left), True, False, {}

    @staticmethod
    def side(left):
        image = np.zeros((8, 8), np.uint8)
        image[3:5, slice(1, 3) if left else slice(5, 7)] = 200
        return image


class Catch(gymnasium.Env):
    """A red block falls, and a green one must be under it. In floats, with the channels first."""

    observation_space, action_space = spaces.Box(0, 1, (3, 20, 20)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.hand = 0, int(self.np_random.integers(5)), 2
        return self.observe(), {}

    def step(self, action):
        self.row, self.hand = self.row + 1, int(np.clip(self.hand + action - 1, 0, 4))
        landed = self.row == 4
        return self.observe(), float(landed and self.hand == self.column), landed, False, {}

    def observe(self):
        cells = np.full((3, 5, 5), 0.2, np.float32)
        cells[0, self.row, self.column] = cells[1, 4, self.hand] = 1
        return cells.repeat(4, axis=1).repeat(4, axis=2)


class Courier(gymnasium.Env):
    """One camera shows where the parcel lies, and only a sensor where the hand is. The hand moves
    on a ring, so by either alone one episode in five is won. A second camera is of no use.
    """

    observation_space = spaces.Dict(
        above=spaces.Box(0, 255, (10, 10, 3), np.uint8),
        lamp=spaces.Box(0, 1, (8, 8), np.uint8),
        hand=spaces.Box(-0.5, 4.5, (1,)),
        step=spaces.Discrete(5),
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.parcel, self.hand = self.np_random.integers(5, size=2).tolist()
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        move = action - 1 if np.ndim(action) == 0 else 1.5 * action[0]
        self.hand, self.steps = (self.hand + np.clip(move, -1, 1) + 0.5) % 5 - 0.5, self.steps + 1
        done = self.steps == 4
        return self.observe(), float(done and abs(self.hand - self.parcel) < 0.5), done, False, {}

    def observe(self):
        above = np.full((10, 10, 3), 40, np.uint8)
        above[4:6, 2 * self.parcel : 2 * self.parcel + 2, 0] = 250
        lamp = np.full((8, 8), self.steps % 2, np.uint8)
        return {"above": above, "lamp": lamp, "hand": np.float32([self.hand]), "step": self.steps}


class SmoothCourier(Courier):
    action_space = spaces.Box(-1, 1, (1,))


class Reach(gymnasium.Env):
    """In Gymnasium's goal form: a point on a line must stand at its goal."""

    line = spaces.Box(-9, 9, (1,))
    observation_space = spaces.Dict(observation=line, achieved_goal=line, desired_goal=line)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = np.zeros(1, np.float32), 0
        self.goal = self.np_random.uniform(-3, 3, 1).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        self.place, self.steps = np.clip(self.place + action, -9, 9), self.steps + 1
        return (
            self.observe(),
            self.compute_reward(self.place, self.goal, {}),
            False,
            self.steps == 10,
            {},
        )

    def compute_reward(self, achieved, desired, info):
        return -float(abs(achieved - desired)[0] > 0.2)

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}


class Stopwatch(gymnasium.Env):
    """Shows its step and a number of its episode's own. It notes all that is done to it."""

    observation_space, action_space = spaces.Box(0, 1e9, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, calls=None, seeded=True, max_episode_steps=50):
        self.calls = [] if calls is None else calls
        self.seeded, self.length = seeded, max_episode_steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.calls.append(("reset", options))
        self.steps, self.number = 0, self.np_random.random()
        return np.float32([0, self.number]), {}

    def step(self, action):
        self.calls.append(("step", float(action[0])))
        self.steps += 1
        return np.float32([self.steps, self.number]), 1.0, False, self.steps == self.length, {}


class Seats(gymnasium.Env):
    """Each seat takes one guest, and the last free one pays. A taken one is an error."""

    action_space = spaces.Discrete(3, start=1)

    def __init__(self, way):
        self.way, self.observation_space = way, spaces.Discrete(4)
        if way == "observation":
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3))
        if way == "method":
            self.action_masks = lambda: self.free.astype(bool).tolist()

    def reset(self, *, seed=None, options=None):
        self.free = np.ones(3, np.int8)
        return self.observe()

    def step(self, action):
        assert self.free[action - 1], "that seat is taken"
        self.free[action - 1] = 0
        seen, info = self.observe()
        return seen, float(not self.free[action:].any()), not self.free.any(), False, info

    def observe(self):
        mask = {"action_mask": self.free}
        seen = mask if self.way == "observation" else int(self.free.sum())
        return seen, mask if self.way == "info" else {}
