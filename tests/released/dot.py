"""A tiny env of images, under an id, so that a stored run names no path."""

import gymnasium
import numpy as np


class Dot(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column = 0, int(self.np_random.integers(2, 6))
        return self.look(), {}

    def step(self, action):
        self.row, self.column = self.row + 1, int(np.clip(self.column + 2 * action - 1, 0, 7))
        return self.look(), float(self.column == 3), self.row == 7, False, {}

    def look(self):
        image = np.full((8, 8), 30, np.uint8)
        image[self.row, self.column] = 220
        return image


gymnasium.register("Dot-v0", Dot)
