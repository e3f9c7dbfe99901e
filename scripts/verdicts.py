"""Trains a controller on good and poor logs of each simulated plant, and checks its verdict.

python -m scripts.verdicts [PLANT...]

Stopped, it resumes. The truth is measured on the plant, under setpoints like the log's.
"""

from pathlib import Path

import click

import simple_rl
from scripts import simulated
from simple_rl.analysis.evidence import Evidence, ModelChecks
from simple_rl.analysis.verdict import verdict
from simple_rl.storage.directory import RunDirectory

# Rows, the boldness of the PI that writes them, and whether the setpoints move.
LOGS = {
    "cautious PI": (5000, 1.0, True),
    "well-tuned PI": (5000, 7.0, True),
    "short": (300, 1.0, True),
    "one setpoint": (5000, 6.0, False),
}


def row(name: str, log: str, seed: int, folder: Path) -> list[str]:
    plant, (rows, boldness, moves) = simulated.PLANTS[name], LOGS[log]
    run = folder / f"{name}-{log.replace(' ', '-')}-{seed}"
    logged = simulated.run(plant, simulated.pi(plant, boldness), rows, seed, moves)
    simulated.write(run.with_suffix(".csv"), list(logged))
    simple_rl.train("log", run, seed, plant.gin(), log=run.with_suffix(".csv"))
    theirs, ours = (
        simulated.mean_error(plant, list(simulated.run(plant, control, 6000, seed + 1000, moves)))
        for control in (simulated.pi(plant, boldness), simple_rl.load_policy(run))
    )
    checks = ModelChecks.read(RunDirectory(run))
    logged_error, expected, high, low = (f"{-x:.3g}" for x in checks.estimate[:4])
    said = str(verdict(Evidence.read(checks.directory), checks)[0].outcome)
    return [
        name,
        log,
        said,
        f"{expected} ({low} to {high})",
        logged_error,
        f"{ours:.3g}",
        f"{theirs:.3g}",
    ]


@click.command(help=__doc__)
@click.argument("plants", nargs=-1, type=click.Choice(list(simulated.PLANTS)))
@click.option("--log", "logs", multiple=True, type=click.Choice(list(LOGS)))
@click.option("--seed", default=0, show_default=True, help="Tune from 100 up.")
@click.option("--folder", type=Path, default="runs/verdicts", show_default=True)
def main(plants: tuple[str, ...], logs: tuple[str, ...], seed: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print(
        "| plant | log | verdict | expected error | logged | true error | the PI's |\n"
        + "|---" * 7
        + "|"
    )
    for name in plants or simulated.PLANTS:
        for log in logs or LOGS:
            print(f"| {' | '.join(row(name, log, seed, folder))} |", flush=True)


if __name__ == "__main__":
    main()
