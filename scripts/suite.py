"""Trains the preset general on each task of its suite, with its model and without.

python -m scripts.suite [TASK...] [--quick] [--published dmc.csv --published mujoco.csv]

Each core takes one run at a time. Stopped, it resumes. Tune from seed 100 up, as --quick does.
"""

import csv
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import gymnasium
import numpy as np

from scripts import cores

CONTROL = (
    *("cartpole-swingup", "cheetah-run", "walker-walk", "finger-spin", "reacher-hard"),
    *("ball_in_cup-catch", "hopper-stand", "quadruped-run"),
)
QUICK = ("walker-walk", "finger-spin", "HalfCheetah", "Walker2d")
PEERS = ("DHMBPO", "BRO")
SEEDS = 8, 9, 10  # The earlier ones have informed the preset.


class Task(NamedTuple):
    env: str
    steps: int
    repeat: int = 1


TASKS = {
    **{name: Task(f"dm_control/{name}-v0", 25_000, 2) for name in CONTROL},
    **{name: Task(f"{name}-v5", 50_000) for name in ("Hopper", "Walker2d", "HalfCheetah", "Ant")},
    **{name: Task(f"{name}-v3", 50_000) for name in ("LunarLander", "LunarLanderContinuous")},
    "FetchReach": Task("gymnasium_robotics:FetchReach-v4", 10_000),
}
# gymnasium-robotics 1.4 fails with our MuJoCo. To run this by name, install it with mujoco==3.3.7.
GOALS = "FetchReach"


class Job(NamedTuple):
    name: str
    steps: int
    seed: int
    model: bool

    def run(self, folder: Path) -> Path:
        return folder / f"{self.name}-{self.steps}-{'model' if self.model else 'alone'}-{self.seed}"


def result(folder: Path, bindings: tuple[str, ...], job: Job) -> dict:
    """The final policy's score on fresh episodes, and the returns that were collected."""
    record, task = job.run(folder).with_suffix(".json"), TASKS[job.name]
    if not record.exists():
        import simple_rl
        from simple_rl.analysis.scoring import evaluate
        from simple_rl.storage import directory, files, status
        from simple_rl.storage.metrics import series

        lines = [f"Env.action_repeat={task.repeat}", "Eval.episodes=0", *bindings]
        lines += [] if job.model else ["SimPLe.model=None"]
        simple_rl.train((), job.run(folder), job.seed, lines, task.env, steps=job.steps)
        rows = status.read_metrics(directory.RunDirectory(job.run(folder)))
        found = {
            "score": goals_reached(task.env, simple_rl.load_policy(job.run(folder)))
            if job.name == GOALS
            else evaluate(job.run(folder), 10, job.seed)["mean_return"],
            "curve": list(series(rows, "collect", "return", "real_steps").items()),
        }
        files.write_atomically(record, json.dumps(found).encode())
    return json.loads(record.read_text())


def goals_reached(name: str, policy: Callable) -> int:
    """Of 100 episodes, those that end at their goal."""
    env, count = gymnasium.make(name), 0
    for seed in range(10**6, 10**6 + 100):
        (observation, info), over = env.reset(seed=seed), False
        while not over:
            observation, _, _, over, info = env.step(policy(observation))
        count += int(info["is_success"])
    return count


def published(paths: tuple[Path, ...]) -> dict[tuple[str, str, int], float]:
    """By task, method and the simulator's own steps."""
    rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
    names = {"cup-catch": "ball_in_cup-catch"}
    return {
        (names.get(x["task"], x["task"]), x["method"], int(x["env_steps"])): float(x["mean"])
        for x in rows
    }


def table(results: dict[Job, dict], others: dict[tuple[str, str, int], float]) -> str:
    lines = [["task", "real steps", "scores", "mean", "mean without the model", *PEERS]]
    lines.append(["---"] * len(lines[0]))
    means = {}
    for name, steps in dict.fromkeys(job[:2] for job in results):
        ours, alone = (
            [x["score"] for job, x in results.items() if (job.name, job.model) == (name, model)]
            for model in (True, False)
        )
        theirs = [others.get((name, peer, steps * TASKS[name].repeat), np.nan) for peer in PEERS]
        means[name] = [np.mean(ours), np.mean(alone) if alone else np.nan, *theirs]
        lines.append([name, f"{steps:,}", ", ".join(map(_cell, ours)), *map(_cell, means[name])])
    if {*CONTROL} <= {*means}:
        overall = np.mean([means[name] for name in CONTROL], axis=0)
        lines.append(["mean of DeepMind Control", "", "", *map(_cell, overall)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.0f}"


def plot(results: dict[Job, dict], others: dict[tuple[str, str, int], float], path: Path) -> None:
    from matplotlib.figure import Figure

    from simple_rl.report import plots

    names = list(dict.fromkeys(job.name for job in results))
    with plots.style():
        figure = Figure(figsize=(10, 0.5 + 2 * -(-len(names) // 4)))
        axes = {
            x: figure.add_subplot(-(-len(names) // 4), 4, n + 1, title=x)
            for n, x in enumerate(names)
        }
        for job, found in results.items():
            color, label = (plots.DREAMED, "general") if job.model else (plots.BASELINE, "no model")
            axis, curve = axes[job.name], np.reshape(found["curve"], (-1, 2)).T
            axis.plot(*curve, color=color, linewidth=0.7, label=label)
            if job.name != GOALS:  # Its score is no return.
                axis.plot(job.steps, found["score"], "D", color=color)
            for peer, color in zip(PEERS, plots.GROUPS, strict=False):
                if score := others.get((job.name, peer, job.steps * TASKS[job.name].repeat)):
                    axis.plot(job.steps, score, "_", color=color, markersize=16, label=peer)
        handles = {
            x.get_label(): x for axis in axes.values() for x in axis.get_legend_handles_labels()[0]
        }
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=4)
        path.write_bytes(plots.rendered(figure, "png"))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(TASKS)))
@click.option("--quick", is_flag=True, help="Four tasks, half the steps, one seed, with the model.")
@click.option("--seed", "seeds", type=int, multiple=True)
@click.option("--alone", type=int, default=3, help="So many of the seeds also run with no model.")
@click.option("--set", "bindings", multiple=True, help="Give each trial its own --folder.")
@click.option("--published", "paths", type=Path, multiple=True, help="task,method,env_steps,mean")
@click.option("--folder", type=Path, default="runs/suite", show_default=True)
def main(names, quick, seeds, alone, bindings, paths, folder) -> None:
    jobs = [
        Job(name, TASKS[name].steps // (1 + quick), seed, model)
        for place, seed in enumerate(seeds or ([100] if quick else SEEDS))
        for model in ([True] if quick or place >= alone else [True, False])
        for name in names or (QUICK if quick else [x for x in TASKS if x != GOALS])
    ]
    results = cores.results(functools.partial(result, folder, bindings), jobs)
    print(text := table(results, published(paths)))
    (folder / "suite.md").write_text(text + "\n")
    plot(results, published(paths), folder / "suite.png")


if __name__ == "__main__":
    main()
