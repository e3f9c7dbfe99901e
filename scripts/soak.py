"""Kills runs with SIGKILL at random moments, and checks that each ends as an untouched one does.

A real system's learner works in the background, so no two of its runs are alike. There the check is
that the env's own count of steps is the run's, but for one step in flight at each kill.

python -m scripts.soak [--kills 200] [--seed 0] [CASE...]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click
import psutil

from scripts.sameness import differences

TESTS = Path(__file__).parent.parent / "tests"
REAL_SYSTEM, BUDGET = "real-system", 20_000
CASES = {
    "base": (
        TESTS / "tiny.gin",
        *("SimPLe.n_epochs=20", "SimPLe.real_steps_per_epoch=200", "Eval.episodes=3"),
        *("world_model/Trainer.first_steps=2000", "world_model/Trainer.steps=1200"),
        "Dreams.iterations=1200",
    ),
    "general": (
        TESTS / "tiny_general.gin",
        *("SimPLe.n_epochs=30", "SimPLe.real_steps_per_epoch=140", "SimPLe.real_streams=2"),
        *("SAC.iterations=5", "world_model/Trainer.steps_per_real_step=5"),
    ),
    "log": (
        TESTS.parent / "docs" / "examples" / "vessel.gin",
        *(
            "NARX.members=3",
            "NARX.held_out_members=1",
            "NARX.steps=10",
            "Backprop.dreams=4",
        ),
        *("world_model/Trainer.batch_size=6", "world_model/Trainer.first_steps=12000"),
        *("world_model/Trainer.patience=60", "Backprop.horizon=10", "Backprop.iterations=12000"),
    ),
    REAL_SYSTEM: (
        TESTS / "tiny_plant.gin",
        *(f"Env.id='{TESTS}/plants.py:Oven'", f"Baseline.controller='{TESTS}/plants.py:Sluggish'"),
        *("Env.repeatable=False", "Env.track={0: 1}", "Env.period=0.005", f"SimPLe.steps={BUDGET}"),
    ),
}
COMMAND = sys.executable, "-m", "simple_rl_cli"


def start(case: str, run: Path) -> subprocess.Popen[bytes]:
    config, *settings = CASES[case]
    settings += [f"Env.kwargs={{'trace': '{run}.trace'}}"] * (case == REAL_SYSTEM)
    command = [*COMMAND, "train", f"--config={config}"]
    command += [f"--output-dir={run}", *(f"--set={x}" for x in [*settings, "Saving.seconds=0"])]
    with run.with_suffix(".log").open("ab") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def wait_for_moment(process: subprocess.Popen[bytes], run: Path, chance: random.Random) -> str:
    """Start-up is most of a short life, so most moments are counted from its first checkpoint."""
    moment = chance.choices(["start-up", "work", "write"], [1, 2, 2])[0]
    if moment == "start-up":
        time.sleep(chance.uniform(0, 5))
        return moment
    before = set(run.glob("checkpoints/*.safetensors"))
    while process.poll() is None and set(run.glob("checkpoints/*.safetensors")) <= before:
        time.sleep(0.02)
    time.sleep(chance.uniform(0, 1.5))
    while moment == "write" and process.poll() is None and not any(run.rglob("*.partial")):
        time.sleep(0.0002)
    return moment


def kill_a_worker(process: subprocess.Popen[bytes], chance: random.Random) -> bool:
    """Or its keeper. The trainer must get over it, or else be killed in the attempt."""
    with suppress(psutil.NoSuchProcess):
        if family := psutil.Process(process.pid).children(recursive=True):
            chance.choice(family).kill()
            time.sleep(chance.uniform(0, 2))
            return True
    return False


def lost_steps(run: Path, kills: int) -> list[str]:
    status = json.loads(subprocess.check_output([*COMMAND, "status", "--json", run]))
    counted = sum(status[f"{kind}_steps"] for kind in ("real", "eval", "repeated"))
    taken = run.with_suffix(".trace").read_text().count('"call": "step"')
    fits = taken - kills <= counted <= min(taken, BUDGET)
    return [] if fits else [f"its steps: {counted} counted and {taken} taken, with {kills} kills"]


def soak(case: str, kills: int, chance: random.Random) -> None:
    tally, folder = Counter[str](), Path(tempfile.mkdtemp(prefix="simple-rl-soak-"))
    real = case == REAL_SYSTEM
    if not real and start(case, folder / "reference").wait():
        sys.exit(f"the reference run failed: see {folder}")
    while tally["kills"] < kills:
        run, earlier = folder / f"run-{tally['runs']}", tally["kills"]
        while tally["kills"] < kills:
            process = start(case, run)
            moment = wait_for_moment(process, run, chance)
            if hurt := moment == "work" and kill_a_worker(process, chance):
                tally.update(["kills", "worker"])
            process.kill()
            if process.wait() < 0:
                tally.update(["kills", moment])
                tally["left a file half written"] += any(run.rglob("*.partial"))
            elif not (real and hurt):  # It ended by itself. A real system stops at any loss.
                break
        else:
            process = start(case, run)
        if process.wait():
            sys.exit(f"{run} failed")
        suffered = tally["kills"] - earlier
        if found := lost_steps(run, suffered) if real else differences(run, folder / "reference"):
            sys.exit(f"{run} differs in {found}")
        tally["runs"] += 1
        print(f"{case}: nothing amiss so far: {dict(tally)}", flush=True)


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--kills", default=200, show_default=True, help="In all, shared among the cases.")
@click.option("--seed", default=0, show_default=True)
def main(cases: tuple[str, ...], kills: int, seed: int) -> None:
    for case in cases or CASES:
        soak(case, -(-kills // len(cases or CASES)), random.Random(seed))


if __name__ == "__main__":
    main()
