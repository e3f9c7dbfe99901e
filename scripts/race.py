"""Races us against Stable-Baselines3 and SBX, and writes the result into docs/benchmarks.md.

Use an idle machine. Stopped, it resumes; delete the folder to measure afresh.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from scripts import standings
from scripts.contestant import TASKS

PEERS_PYTHON = ".venv-peers/bin/python"


def contestants(task: str) -> list[str]:
    continuous = task == "pendulum"  # SAC takes no discrete actions.
    return ["ours", "ours-general", "sb3-ppo", *(["sb3-sac", "sbx-sac"] if continuous else [])]


def measure(record: Path, name: str, task: str, seed: int, settings: dict[str, str]) -> None:
    print(record, file=sys.stderr)
    python = sys.executable if name.startswith("ours") else PEERS_PYTHON
    command = [python, "-m", "scripts.contestant", name, task, str(seed), str(time.time())]
    env = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"} | settings
    output = subprocess.check_output(command, env=env, text=True)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(output.splitlines()[-1])


def timed(folder: Path, name: str, task: str, seed: int) -> None:
    """Whoever compiles runs twice: on an empty cache, and then on what that left."""
    if not (folder / task / name / f"timed-{seed}.json").exists():
        with tempfile.TemporaryDirectory() as cache:
            for each in [name] if name.startswith("sb3") else [f"{name}-cold", name]:
                record = folder / task / each / f"timed-{seed}.json"
                measure(record, each, task, seed, {"JAX_COMPILATION_CACHE_DIR": cache})


def untimed(folder: Path, name: str, task: str, seed: int) -> None:
    record = folder / task / name / f"untimed-{seed}.json"
    if not record.exists():
        cache = str(folder / "cache")
        measure(
            record, name, task, seed, {"JAX_COMPILATION_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--timed", "alone", default=3, help="The first seeds run alone, and give the times.")
@click.option("--seeds", default=10, help="The rest run side by side, and give steps and scores.")
@click.option("--our-seeds", default=20, help="For steadiness.")
@click.option("--folder", type=Path, default="runs/race")
@click.option("--page", type=Path, default="docs/benchmarks.md")
def main(alone: int, seeds: int, our_seeds: int, folder: Path, page: Path) -> None:
    entries = [(name, task) for task in TASKS for name in contestants(task)]
    for seed in range(alone):
        for name, task in entries:
            timed(folder, name, task, seed)
    rest = [
        (name, task, seed)
        for name, task in entries
        for seed in range(alone, our_seeds if name.startswith("ours") else seeds)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda each: untimed(folder, *each), rest))
    print(standings.write(folder, page))


if __name__ == "__main__":
    main()
