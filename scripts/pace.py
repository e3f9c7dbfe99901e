"""Times the preset general beside Stable-Baselines3's SAC, on the same env for the same real steps.

Both have their default settings, and we start with an empty compile cache. Use an idle machine.
"""

import os
import subprocess
import sys
import tempfile
import time

import click

from scripts.race import PEERS_PYTHON

PROGRAMS = {
    "general": (
        sys.executable,
        "import simple_rl; simple_rl.train((), {run!r}, env={env!r}, steps={steps})",
    ),
    "SB3 SAC": (
        PEERS_PYTHON,
        "from stable_baselines3 import SAC; SAC('MlpPolicy', {env!r}, seed=0).learn({steps})",
    ),
}


def seconds(python: str, program: str, env: str, steps: int) -> float:
    """From the launch of the process to its end."""
    with tempfile.TemporaryDirectory() as folder:
        code, began = program.format(run=f"{folder}/run", env=env, steps=steps), time.monotonic()
        settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        subprocess.run([python, "-c", code], env=settings, check=True)
        return time.monotonic() - began


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--env", default="HalfCheetah-v5")
@click.option("--steps", default=25_000)
def main(env: str, steps: int) -> None:
    ours, theirs = (seconds(*each, env, steps) for each in PROGRAMS.values())
    print(f"general {ours:.0f} s, SB3 SAC {theirs:.0f} s: {ours / theirs:.2f} of its time")


if __name__ == "__main__":
    main()
