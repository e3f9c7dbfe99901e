"""Trains a controller on good and poor logs of each simulated plant, and checks its verdict.

python -m scripts.verdicts [PLANT...]

Stopped, it resumes. The truth is measured on the plant, under the log's setpoints and disturbances.
"""

import functools
import itertools
from pathlib import Path

import click
import numpy as np

from scripts import cores, simulated

# Rows, the boldness of the PI that writes them, and whether the setpoints move.
LOGS = {
    "cautious PI": (5000, 1.0, True),
    "well-tuned PI": (5000, 7.0, True),
    "short": (300, 1.0, True),
    "one setpoint": (5000, 6.0, False),
}


def result(seed: int, folder: Path, job: tuple[str, str]) -> dict:
    import simple_rl
    from simple_rl.analysis.evidence import ModelChecks
    from simple_rl.storage.directory import RunDirectory

    plant, (rows, boldness, moves) = simulated.PLANTS[job[0]], LOGS[job[1]]
    run = folder / f"{'-'.join(job).replace(' ', '-')}-{seed}"
    logged = simulated.run(plant, simulated.pi(plant, boldness), rows, seed, moves)
    simulated.write(run.with_suffix(".csv"), list(logged))
    status = simple_rl.train("log", run, seed, plant.gin(), log=run.with_suffix(".csv"))
    theirs, ours = (
        simulated.mean_error(plant, list(simulated.run(plant, control, rows, seed, moves)))
        for control in (simulated.pi(plant, boldness), simple_rl.load_policy(run))
    )
    _, expected, high, low = -np.array(ModelChecks.read(RunDirectory(run)).estimate[:4])
    return {
        "verdict": status["verdict"],
        "expected error": f"{expected:.3g} ({low:.3g} to {high:.3g})",
        "true error": f"{ours:.3g}",
        "the PI's": f"{theirs:.3g}",
        "in the interval": "yes" if low <= ours <= high else "no",
    }


@click.command(help=__doc__)
@click.argument("plants", nargs=-1, type=click.Choice(list(simulated.PLANTS)))
@click.option("--log", "logs", multiple=True, type=click.Choice(list(LOGS)))
@click.option("--seed", default=0, show_default=True, help="Tune from 100 up.")
@click.option("--folder", type=Path, default="runs/verdicts", show_default=True)
def main(plants: tuple[str, ...], logs: tuple[str, ...], seed: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    jobs = list(itertools.product(plants or simulated.PLANTS, logs or LOGS))
    results = cores.results(functools.partial(result, seed, folder), jobs)
    header = ["plant", "log", *results[jobs[0]]]
    for line in [header, ["---"] * len(header), *([*job, *results[job].values()] for job in jobs)]:
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
