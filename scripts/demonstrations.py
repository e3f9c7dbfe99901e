"""Starts from ten episodes of Meta-World's scripted policies. The same command resumes.

CASES is a Python file that wraps Meta-World: it registers `TASK-v0`, with episodes of 100 steps
and `is_success` in the info.
"""

import functools
import json
import sys
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from scripts import cores

TASKS = "hammer", "push", "pick-place"
SEEDS = 1, 2, 3  # Those from 100 on have informed the preset.
DEMONSTRATED_STEPS, SCORED_EPISODES = 1000, 50
CLONING_ALONE = (
    *("Cloning.steps=2000", "SimPLe.model=None"),
    *("SimPLe.real_steps_per_epoch=0", "SimPLe.n_epochs=1"),
)


class Job(NamedTuple):
    task: str
    seed: int
    steps: int  # With none, it is cloning alone.


def __getattr__(name: str):
    """`scripts.demonstrations:pick_place` is that task's scripted policy."""
    from metaworld.policies import ENV_POLICY_MAP

    if policy := ENV_POLICY_MAP.get(f"{name.replace('_', '-')}-v3"):
        return policy().get_action
    raise AttributeError(name)


def result(cases: Path, folder: Path, bindings: tuple[str, ...], job: Job) -> dict:
    run = folder / "-".join(map(str, job))
    if not (record := run.with_suffix(".json")).exists():
        import simple_rl
        from simple_rl import api
        from simple_rl.analysis.scoring import evaluate
        from simple_rl.storage import files

        sys.path.append(str(cases.absolute().parent))
        env, shown = f"{cases.stem}:{job.task}-v0", run.with_suffix(".demonstrations")
        expert = f"scripts.demonstrations:{job.task.replace('-', '_')}"
        api.collect(env, DEMONSTRATED_STEPS, shown, expert, 1000 + job.seed)
        lines = [f"SimPLe.initial_episodes={str(shown)!r}", "Eval.episodes=0"]
        if job.steps:
            simple_rl.train((), run, job.seed, [*lines, *bindings], env, steps=job.steps)
        else:
            simple_rl.train("base", run, job.seed, [*lines, *CLONING_ALONE], env)
        found = {"success": evaluate(run, SCORED_EPISODES, job.seed)["success_rate"]}
        files.write_atomically(record, json.dumps(found).encode())
    return json.loads(record.read_text())


@click.command(help=__doc__)
@click.argument("cases", type=click.Path(exists=True, path_type=Path))
@click.argument("tasks", nargs=-1)
@click.option("--seed", "seeds", type=int, multiple=True, default=SEEDS)
@click.option("--steps", type=int, default=15_000, show_default=True)
@click.option("--set", "bindings", multiple=True, help="Give each trial its own --folder.")
@click.option("--folder", type=Path, default="runs/demonstrations", show_default=True)
def main(cases, tasks, seeds, steps, bindings, folder) -> None:
    tasks = tasks or TASKS
    jobs = [Job(task, seed, n) for seed in seeds for task in tasks for n in (0, steps)]
    found = cores.results(functools.partial(result, cases, folder, bindings), jobs)
    print(f"| task | cloning alone | after {steps:,} steps |\n| --- | --- | --- |")
    rates = np.reshape([found[job]["success"] for job in jobs], (len(seeds), len(tasks), 2))
    rows = [*zip(tasks, rates.transpose(1, 2, 0), strict=True)]
    for name, cells in *rows, ("mean", rates.mean((0, 1))[:, None]):
        print("|", name, *(f"| {', '.join(f'{x:.2f}' for x in cell)}" for cell in cells), "|")


if __name__ == "__main__":
    main()
