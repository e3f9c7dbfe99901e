"""Small plants, with the controllers that they already have."""

import json
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Oven(gymnasium.Env):
    """A first-order lag that is to follow its setpoint. With a `trace`, it records each call."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(0, 10, (1,))

    def __init__(self, length=20, gain=1.0, trace=None, seconds=0.0):
        self.length, self.gain, self.trace, self.seconds = length, gain, trace, seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heat, self.wanted = self.np_random.uniform(3, 6, 2)
        self.steps = 0
        self.record("reset", options=options, gain=self.gain)
        return self.seen(), {}

    def step(self, action):
        time.sleep(self.seconds)
        self.heat += 0.3 * (self.gain * float(action[0]) - self.heat)
        self.steps += 1
        self.record("step", action=float(action[0]))
        error = abs(self.heat - self.wanted)
        info = {"is_success": error < 0.3, "fuel": float(action[0]), "shift": "night"}
        return self.seen(), -error, False, self.steps == self.length, info

    def close(self):
        self.record("close")

    def seen(self):
        return np.float32([self.heat, self.wanted])

    def record(self, call, **values):
        if self.trace:
            with open(self.trace, "a") as file:
                print(json.dumps({"call": call, "time": time.time(), **values}), file=file)


def calls(trace, kind=None):
    lines = trace.read_text().splitlines(keepends=True) if trace.exists() else []
    found = [json.loads(line) for line in lines if line.endswith("\n")]
    return [x for x in found if kind in (None, x["call"])]


class Sluggish:
    """An integral controller that is far too slow. It goes on from what it is told was applied."""

    def reset(self):
        self.output = 4.5

    def __call__(self, observation, applied=None):
        self.output = self.output if applied is None else float(applied[0])
        self.output += 0.02 * (observation[1] - observation[0])
        return self.output


def sound(observation):
    return [observation[1] + 1.5 * (observation[1] - observation[0])]


class Guarded(Oven):
    """Above 5.5, an operator turns the heat off."""

    def step(self, action):
        if self.heat <= 5.5:
            return super().step(action)
        *result, info = super().step([0.0])
        return *result, info | {"intervene_action": np.float32([0])}


class Touchy(Oven):
    """Trips if its valve jumps."""

    def step(self, action):
        jumped = self.steps > 0 and abs(float(action[0]) - self.valve) > 0.5
        self.valve = float(action[0])
        observation, reward, _, truncated, _ = super().step(action)
        return observation, reward, jumped, truncated, {}


class Balky(Oven):
    """Some of its starts trip, whatever is done."""

    def step(self, action):
        observation, reward, _, truncated, _ = super().step(action)
        return observation, reward, bool(self.wanted > 5.4), truncated, {}


class Signed(Oven):
    observation_space = spaces.Dict(oven=Oven.observation_space, cook=spaces.Text(9))

    def seen(self):
        return {"oven": super().seen(), "cook": "none"}


class Switched(Oven):
    """Its heater is off or on, and may not stay on above 7."""

    action_space = spaces.Discrete(2)

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": [1, 1]}

    def step(self, action):
        assert not action or self.heat < 7
        *result, info = super().step([10.0 * action])
        return *result, info | {"action_mask": [1, self.heat < 7]}


def thermostat(observation):
    return int(observation[0] < observation[1])


def bank():
    return gymnasium.vector.SyncVectorEnv([lambda x=x: Oven(length=x) for x in (3, 4, 5)])
