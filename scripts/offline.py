"""Trains a controller from each case's log alone, and scores it on the plant. It resumes.

CASES is a folder. Its `industry.py` is the one that `scripts.industry` takes, with
`write_log(plant, steps)`, `episode` and `ByColumns` too. Its `house.py` is a heated house with a
bill: run, it writes house.csv and house.gin, and it has `judge(policy)` and its own `PI`.
The truth beside an estimate is the run's own reward for each step, on the logged episodes' seeds.
"""

import contextlib
import functools
import importlib
import json
import runpy
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import polars as pl

from scripts import cores, industry

ROWS = 10_000


class Job(NamedTuple):
    case: str
    seed: int


def plant_truth(case: str, run: Path) -> dict:
    import simple_rl
    from simple_rl.run.settings import stored_codecs
    from simple_rl.storage.directory import RunDirectory

    plants, errors = importlib.import_module("industry"), []
    policy, env = plants.ByColumns(simple_rl.load_policy(run)), plants.Plant(case)
    readings, setpoints = map(list, zip(*plants.tracks(case).items(), strict=True))
    for seed in pl.read_csv(f"{case}.csv")["batch"].unique():
        seen = np.array([step[0] for step in plants.episode(env, policy, seed=seed)])
        errors += list(np.abs(seen[1:, readings] - seen[:-1, setpoints]))
    weights = stored_codecs(RunDirectory(run)).observation.layout.weights or [1]
    return {"score": plants.judge(case, policy)["score"], "truth": -np.mean(errors, 0) @ weights}


def house_truth(case: str, run: Path) -> dict:
    """Its score is the share of the PI's cost that is saved on new days."""
    import simple_rl

    house = importlib.import_module(case)
    ours, theirs = house.judge(simple_rl.load_policy(run)), house.judge(house.PI())
    return {"score": 1 - ours["new"] / theirs["new"], "truth": ours["logged"]}


def result(cases: Path, folder: Path, bindings: tuple[str, ...], job: Job) -> dict:
    run = folder / f"{job.case}-{job.seed}"
    if not run.with_suffix(".json").exists():
        import simple_rl
        from simple_rl.analysis.evidence import ModelChecks
        from simple_rl.storage import files
        from simple_rl.storage.directory import RunDirectory

        sys.path.append(str(cases))
        (logs := run.with_suffix(".log")).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(logs), contextlib.redirect_stdout(sys.stderr):
            if job.case == "house":
                del sys.argv[1:]
                runpy.run_module("house", run_name="__main__")
            else:
                importlib.import_module("industry").write_log(job.case, ROWS)
            began = time.monotonic()
            status = simple_rl.train(f"{job.case}.gin", run, job.seed, bindings)
            found = {"verdict": status["verdict"], "seconds": time.monotonic() - began}
            found |= (house_truth if job.case == "house" else plant_truth)(job.case, run)
        found |= ModelChecks.read(RunDirectory(run)).estimate._asdict()
        files.write_atomically(run.with_suffix(".json"), json.dumps(found).encode())
    return json.loads(run.with_suffix(".json").read_text())


def table(results: dict[Job, dict]) -> str:
    lines = ["| case | seed | score | verdict | logged | expected | truth | seconds |", "|---" * 8]
    for (case, seed), x in sorted(results.items()):
        expected = f"{x['expected']:.3g} ({x['low']:.3g} to {x['high']:.3g})"
        cells = case, str(seed), f"{x['score']:.3f}", x["verdict"], f"{x['logged']:.3g}", expected
        lines.append(f"| {' | '.join(cells)} | {x['truth']:.3g} | {x['seconds']:.0f} |")
    if plants := [industry.counted(x) for job, x in results.items() if job.case != "house"]:
        lines.append(f"\nThe plants' mean score: {np.mean(plants):.2f}.")
    wrong = sum(x["verdict"] == "better" and x["score"] < 0 for x in results.values())
    held = sum(x["low"] <= x["truth"] <= x["high"] for x in results.values())
    lines.append(f"Called better, but really worse: {wrong}.")
    return "\n".join([*lines, f"The interval holds the truth: {held} of {len(results)}."])


@click.command(help=__doc__)
@click.argument("cases", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice([*industry.PLANTS, "house"]))
@click.option(
    "--seed", "seeds", type=int, multiple=True, default=(1, 2, 3), help="Tune from 100 up."
)
@click.option("--set", "bindings", multiple=True, help="Give each trial its own --folder.")
@click.option("--folder", type=Path, default="runs/offline", show_default=True)
def main(cases, names, seeds, bindings, folder) -> None:
    jobs = [Job(name, seed) for seed in seeds for name in names or (*industry.PLANTS, "house")]
    print(table(cores.results(functools.partial(result, cases, folder.absolute(), bindings), jobs)))


if __name__ == "__main__":
    main()
