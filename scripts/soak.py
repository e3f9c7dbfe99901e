"""Kills runs with SIGKILL at random moments, and checks that each ends as an untouched one does.

python -m scripts.soak [--kills 200] [--seed 0]
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from scripts.sameness import differences

SETTINGS = [
    *("SimPLe.n_epochs=20", "SimPLe.real_steps_per_epoch=200", "Saving.seconds=0"),
    *("world_model/Trainer.first_steps=2000", "world_model/Trainer.steps=1200"),
    *("Dreams.iterations=1200", "Eval.episodes=3"),
]
CONFIG = Path(__file__).parent.parent / "tests" / "tiny.gin"


def start(run: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "simple_rl_cli", "train", f"--config={CONFIG}"]
    command += [f"--output-dir={run}", *(f"--set={line}" for line in SETTINGS)]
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


@click.command()
@click.option("--kills", default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(kills: int, seed: int) -> None:
    chance, tally = random.Random(seed), Counter[str]()
    folder = Path(tempfile.mkdtemp(prefix="simple-rl-soak-"))
    if start(folder / "reference").wait():
        sys.exit(f"the reference run failed: see {folder}")
    while tally["kills"] < kills:
        run = folder / f"run-{tally['runs']}"
        while tally["kills"] < kills:
            process = start(run)
            moment = wait_for_moment(process, run, chance)
            process.kill()
            if process.wait() >= 0:  # It ended by itself.
                break
            tally.update(["kills", moment])
            tally["left a file half written"] += any(run.rglob("*.partial"))
        else:
            process = start(run)
        if process.wait() or (found := differences(run, folder / "reference")):
            sys.exit(f"{run} failed" if process.returncode else f"{run} differs in {found}")
        tally["runs"] += 1
        print(f"same as the reference so far: {dict(tally)}", flush=True)


if __name__ == "__main__":
    main()
