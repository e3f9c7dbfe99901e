"""Times the control loop at 100 Hz while the learner runs beside it. Use an idle machine."""

import tempfile
import time
from pathlib import Path

import click
import gymnasium
import numpy as np

import simple_rl

PERIOD = 0.01


class Lag(gymnasium.Env):
    """A first-order lag with a setpoint. It keeps the time of each step until it is closed."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def __init__(self, folder: str) -> None:
        self.folder, self.times = Path(folder), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32(self.np_random.uniform(-1, 1, 2))
        return self.state.copy(), {}

    def step(self, action):
        self.times.append(time.monotonic())
        self.state[0] += 0.1 * (action[0] - self.state[0])
        error = abs(self.state[0] - self.state[1])
        return self.state.copy(), -error, False, len(self.times) % 100 == 0, {}

    def close(self) -> None:
        if self.times:
            np.save(self.folder / f"{self.times[0]}.npy", np.diff(self.times))


def proportional(observation):
    return [observation[1] - observation[0]]


@click.command(help=__doc__)
@click.option("--steps", type=int, default=10_000, show_default=True)
def main(steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        lines = "Env.repeatable=False", f"Env.period={PERIOD}", f"Env.kwargs={ {'folder': folder} }"
        env, baseline = f"{__file__}:Lag", f"{__file__}:proportional"
        simple_rl.train((), Path(folder) / "run", 0, lines, env, steps=steps, baseline=baseline)
        gaps = np.concatenate([np.load(path) for path in Path(folder).glob("*.npy")])
    print(f"The longest of {len(gaps):,} gaps between steps: {1000 * gaps.max():.1f} ms.")
    print(f"Within 2 ms of the period: {np.mean(abs(gaps - PERIOD) <= 0.002):.2%}.")


if __name__ == "__main__":
    main()
