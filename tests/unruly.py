"""Envs that behave as simulators and rigs do. They leave their marks in the folder `notes`."""

import ctypes
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Drift(gymnasium.Env):
    """Draws from the global generators. Its `trouble` comes at step `at` of all its lives."""

    action_space = spaces.Discrete(2)

    def __init__(self, notes=None, trouble=None, at=None, reach=99.0):
        self.observation_space = spaces.Box(-reach, reach, (2,))
        self.notes, self.trouble, self.at = notes and Path(notes), trouble, at

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        if self.notes and self.note("steps") == self.at:
            self.note(f"trouble-{os.getpid()}")
            TROUBLES[self.trouble]()
        return self.observe(), float(action), False, self.steps == 8, {"unpicklable": lambda: 0}

    def observe(self):
        return np.float32([random.random(), np.random.rand()])

    def note(self, name):
        with (self.notes / name).open("a") as file:
            file.write(".")
            return file.tell()

    def close(self):
        if self.notes:
            self.note("closed")


def block_in_c():
    """With the GIL held and the signals blocked, after starting a child in a session of its own."""
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(600)


TROUBLES = {
    "raises": lambda: 1 / 0,
    "quits": sys.exit,
    "exits": lambda: os._exit(3),
    "crashes": lambda: ctypes.string_at(0),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hangs": block_in_c,
    "is slow": lambda: time.sleep(5),
    "wanders": lambda: os.chdir("/"),
}


def echo(pipe):
    pipe.send(pipe.recv())


def spawning():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=echo, args=(theirs,), daemon=True).start()
    theirs.close()
    ours.send(5.0)
    return Drift(reach=ours.recv())


def normalized():
    return gymnasium.wrappers.NormalizeObservation(Drift())


class Sleeper(Drift):
    def step(self, action):
        time.sleep(0.03)
        return super().step(action)


class Tally(gymnasium.Env):
    """Counts its calls in a file. At its call `at` it gives NaN, or sends its trainer `number`."""

    observation_space = spaces.Box(-99, 99, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, notes, length=10**6, at=None, number=None, closing=0.0):
        self.notes, self.length, self.at, self.number = Path(notes), length, at, number
        self.closing = closing

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.place = 0, self.np_random.normal()
        return np.float32([self.place]), {}

    def step(self, action):
        self.steps, self.place = self.steps + 1, 0.9 * self.place + float(action[0])
        seen = np.float32([self.place])
        if Drift.note(self, "steps") == self.at:
            if self.number:
                os.kill(int((self.notes / "trainer").read_text()), self.number)
                time.sleep(0.3)
            else:
                seen *= np.nan
        return seen, -(self.place**2), False, self.steps == self.length, {}

    def close(self):
        Drift.note(self, "closing")
        time.sleep(self.closing)
        Drift.note(self, "closed")
