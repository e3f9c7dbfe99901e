"""Real steps and wall time to a threshold, beside Stable-Baselines3 and SBX, one run at a time.

python -m scripts.race [--task pendulum] [--seeds 3]

Use an idle machine. Stopped, it resumes; delete the folder to measure afresh.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from scripts.contestant import TASKS

# The warm run follows the cold one, on the compile cache that it left.
CONTESTANTS = ["ours-cold", "ours-warm", "sb3-ppo", "sb3-sac", "sbx-sac"]


def measured(name: str, task: str, seed: int, python: str, cache: str) -> str:
    command = [python, "-m", "scripts.contestant", name, task, str(seed), str(time.time())]
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    return subprocess.check_output(command, env=env, text=True).splitlines()[-1]


def summary(results: list[dict[str, float]], key: str) -> str:
    """A run that never reached the threshold counts as infinite."""
    values = [result.get(key, math.inf) for result in results]
    spread = f" ({min(values):,.0f} to {max(values):,.0f})" if len(values) > 1 else ""
    return f"{statistics.median(values):,.0f}{spread}"


@click.command(help=__doc__)
@click.option("--task", "tasks", multiple=True, type=click.Choice(list(TASKS)), default=list(TASKS))
@click.option("--only", multiple=True, type=click.Choice(CONTESTANTS), default=CONTESTANTS)
@click.option("--seeds", default=3, show_default=True)
@click.option("--peers", default=".venv-peers/bin/python", show_default=True)
@click.option("--folder", type=Path, default="runs/race", show_default=True)
def main(
    tasks: tuple[str, ...], only: tuple[str, ...], seeds: int, peers: str, folder: Path
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print("| task | contestant | real steps | seconds | peak MB |\n|---|---|---|---|---|")
    for task in tasks:
        names = [name for name in only if task == "pendulum" or "sac" not in name]
        results: dict[str, list[dict[str, float]]] = {name: [] for name in names}
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as cache:
                for name in names:
                    record = folder / f"{task}-{name}-{seed}.json"
                    if not record.exists():
                        python = sys.executable if name.startswith("ours") else peers
                        if name == "ours-warm" and not os.listdir(cache):
                            measured(name, task, seed, python, cache)
                        record.write_text(measured(name, task, seed, python, cache))
                    results[name].append(json.loads(record.read_text()))
        for name, own in results.items():
            cells = " | ".join(summary(own, key) for key in ("steps", "seconds", "megabytes"))
            print(f"| {task} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
