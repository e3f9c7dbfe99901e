"""Starts from the tuned PID of each of TargetGym's industrial plants. The same command resumes.

CASES is a Python file that wraps the plants. It registers `PLANT-v0`, and has `PLANT_pid`,
`tracks(plant)` and `judge(plant, policy)`, which scores the PID 0 and the MPC 1. Each episode
appends its steps, its reward and whether it tripped to the file that PLANT_LEDGER names.
"""

import functools
import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from scripts import cores

PLANTS = (
    *("cstr", "four_tank", "ph_neutralization", "boiler_drum"),
    *("hvac", "distillation", "wind_turbine"),
)
SEEDS = 4, 5, 6  # The lower ones and those from 100 on have informed the preset.


class Job(NamedTuple):
    plant: str
    seed: int
    steps: int
    track: bool

    def run(self, folder: Path) -> Path:
        return folder / f"{self.plant}-{self.steps}-{'track' if self.track else 'bare'}-{self.seed}"


def result(cases: Path, folder: Path, bindings: tuple[str, ...], job: Job) -> dict:
    run = job.run(folder)
    record, ledger = run.with_suffix(".json"), run.with_suffix(".ledger").absolute()
    if not record.exists():
        import simple_rl
        from simple_rl.storage import files

        sys.path.append(str(cases.absolute().parent))
        plants = importlib.import_module(cases.stem)
        lines = [*[f"Env.track={plants.tracks(job.plant)}"] * job.track, *bindings]
        env, pid = f"{cases.stem}:{job.plant}-v0", f"{cases.stem}:{job.plant}_pid"
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["PLANT_LEDGER"], began = str(ledger), time.monotonic()
        status = simple_rl.train((), run, job.seed, lines, env, steps=job.steps, baseline=pid)
        minutes = (time.monotonic() - began) / 60
        del os.environ["PLANT_LEDGER"]
        judged = plants.judge(job.plant, simple_rl.load_policy(run))
        episodes = [json.loads(line) for line in ledger.read_text().splitlines()]
        earned = sum(x["reward"] for x in episodes) / sum(x["steps"] for x in episodes)
        length = plants.Plant(job.plant).params.max_steps_in_episode
        found = {
            "verdict": status["verdict"],
            "score": judged["score"],
            "earned": earned / (judged["pid"] / length),
            "trips": sum(x["tripped"] for x in episodes),
            "minutes": minutes,
        }
        files.write_atomically(record, json.dumps(found).encode())
    return json.loads(record.read_text())


def counted(found: dict) -> float:
    """A run that keeps the PID counts as 0, and none as more than 1."""
    return min(found["score"], 1) if found["verdict"] == "better" else 0.0


def table(results: dict[Job, dict]) -> str:
    columns = {
        "score": lambda x: f"{x['score']:.2f}",
        "verdict": lambda x: x["verdict"],
        "earned while learning": lambda x: f"{x['earned']:.0%}",
        "trips": lambda x: str(x["trips"]),
        "minutes": lambda x: f"{x['minutes']:.1f}",
    }
    lines = [["plant", *columns], ["---"] * (1 + len(columns))]
    for plant in dict.fromkeys(job.plant for job in results):
        runs = [x for job, x in results.items() if job.plant == plant]
        lines.append([plant, *(", ".join(map(cell, runs)) for cell in columns.values())])
    mean = np.mean([counted(x) for x in results.values()])
    wrong = sum(x["verdict"] == "better" and x["score"] < 0 for x in results.values())
    summary = f"\n\nMean score: {mean:.2f}. Called better, but really worse: {wrong}."
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + summary


@click.command(help=__doc__)
@click.argument("cases", type=click.Path(exists=True, path_type=Path))
@click.argument("plants", nargs=-1)
@click.option("--seed", "seeds", type=int, multiple=True, default=SEEDS)
@click.option("--steps", type=int, default=10_000, show_default=True)
@click.option("--track/--no-track", default=True, help="Whether Env.track is given.")
@click.option("--set", "bindings", multiple=True, help="Give each trial its own --folder.")
@click.option("--folder", type=Path, default="runs/industry", show_default=True)
def main(cases, plants, seeds, steps, track, bindings, folder) -> None:
    jobs = [Job(plant, seed, steps, track) for seed in seeds for plant in plants or PLANTS]
    print(table(cores.results(functools.partial(result, cases, folder, bindings), jobs)))


if __name__ == "__main__":
    main()
