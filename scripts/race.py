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
@click.option("--seeds", default=3, show_default=True)
@click.option("--peers", default=".venv-peers/bin/python", show_default=True)
@click.option("--folder", type=Path, default="runs/race", show_default=True)
def main(tasks: tuple[str, ...], seeds: int, peers: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print("| task | contestant | real steps | seconds | peak MB |\n|---|---|---|---|---|")
    for task in tasks:
        names = [name for name in CONTESTANTS if task == "pendulum" or "sac" not in name]
        results = []
        for seed in range(seeds):
            record = folder / f"{task}-{seed}.jsonl"
            if not record.exists():
                with tempfile.TemporaryDirectory() as cache:
                    pythons = [sys.executable if "ours" in name else peers for name in names]
                    pairs = zip(names, pythons, strict=True)
                    record.write_text(
                        "\n".join(measured(n, task, seed, p, cache) for n, p in pairs)
                    )
            results.append(list(map(json.loads, record.read_text().splitlines())))
        for name, *own in zip(names, *results, strict=True):
            cells = " | ".join(summary(own, key) for key in ("steps", "seconds", "megabytes"))
            print(f"| {task} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
