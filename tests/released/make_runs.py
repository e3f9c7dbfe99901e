"""Makes a release's folder of `archives/`. Run it under that release, and never again.

python tests/released/make_runs.py FOLDER

Each archive holds a `finished` run, one `cut` in mid-training, and a record of what the finished
one's policy and model gave. `version-1` is of commit 4e61482, and `version-2` of 2f6fec5.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import simple_rl

VESSEL = Path(__file__).parents[2] / "docs" / "examples" / "vessel.csv"
PENDULUM = ["Env.id='Pendulum-v1'", "Env.kwargs={'max_episode_steps': 15}"]
GENERAL = [
    *("SimPLe.steps=80", "SimPLe.real_steps_per_epoch=40", "world_model/HeldOut.block=2"),
    *("world_model/Trainer.batch_size=4", "world_model/Trainer.held_out_batches=1"),
    *("world_model/Trainer.first_steps=3", "world_model/Trainer.steps_per_real_step=0.1"),
    *("SquashedPolicy.width=4", "SquashedPolicy.depth=1", "SAC.width=4", "SAC.depth=1"),
    *("SAC.batch_size=4", "SAC.dreams=2", "SAC.iterations=0.03"),
]
ENSEMBLE = ["Ensemble.members=2", "Ensemble.width=4", "Ensemble.depth=1"]
RECURRENT = ["Recurrent.members=2", "Recurrent.state=2", "Recurrent.width=2", "Recurrent.steps=3"]
# The preset, the mode to cut in, and the bindings.
CASES = {
    "general": ("general", "policy", [*GENERAL, *ENSEMBLE, *PENDULUM, "Limits.rate={0: 0.5}"]),
    "general-discrete": (
        "general",
        "world_model",
        [*GENERAL, *ENSEMBLE, "Env.id='CartPole-v1'", "SimPLe.real_streams=2", "Eval.every=1"],
    ),
    "hardware": ("general", "collect", [*GENERAL, *ENSEMBLE, *PENDULUM, "Env.repeatable=False"]),
    "memory": ("memory", "policy", [*GENERAL, *RECURRENT, *PENDULUM]),
    "pixels": (
        "pixels",
        "policy",
        [
            *(*GENERAL, "Env.id='dot:Dot-v0'", "SquashedPolicy.convolutions=[(2, 2, 2)]"),
            *("Branching.width=3", "Branching.depth=1", "Branching.branches=2"),
        ],
    ),
    "log": (
        "log",
        "policy",
        [
            *("Log.files=['vessel.csv']", "Log.actions={'vent': (0, 1)}", "SimPLe.n_epochs=2"),
            *("Log.measured=['pressure']", "Log.track={'pressure': 'pressure setpoint'}"),
            *("Limits.rate={'vent': 0.15}", "Limits.observations={'pressure': (None, 0.088)}"),
            *(*RECURRENT, "Recurrent.members=3", "Recurrent.judges=1", "Recurrent.history=4"),
            *("world_model/Trainer.batch_size=6", "world_model/Trainer.check_every=2"),
            *("world_model/Trainer.first_steps=4", "world_model/Trainer.steps=4"),
            *("Controller.state=2", "Controller.width=4", "Backprop.iterations=3"),
            *("Backprop.dreams=2", "Backprop.horizon=3"),
        ],
    ),
}


def train_and_cut(preset, mode, bindings):
    """`cut` is the run as a kill would leave it after the last checkpoint within `mode`."""

    def replace(partial, path, original=os.replace):
        original(partial, path)
        if Path(path).name.startswith("step-"):
            notes = simple_rl.Checkpoints(Path(path).parent).newest().notes
            if notes["under_way"] == mode:
                shutil.rmtree("cut", ignore_errors=True)
                shutil.copytree("finished", "cut")
                Path("cut/lock").write_text("")  # It names the machine.

    with (
        mock.patch("os.replace", replace),
        mock.patch("simple_rl.trainer.slices.SLICE_SECONDS", 0),
    ):
        return simple_rl.train(preset, "finished", 0, [*bindings, "Saving.seconds=0"])


def plain(value):
    return jax.tree.map(lambda x: np.asarray(x).tolist(), value)


def record(run):
    """Observations with the policy's actions, and the model's forecast of the first three."""
    policy, model = simple_rl.load_policy(run), simple_rl.load_model(run)
    policy.reset(seed=0)
    policy.observation_space.seed(0)
    seen = [policy.observation_space.sample() for _ in range(12)]
    if isinstance(seen[0], dict):  # A log's readings, which have no bounds.
        seen = [{name: 0.065 + 0.01 * x for name, x in each.items()} for each in seen]
    actions = [policy(x) for x in seen]
    past = jax.tree.map(lambda x: np.asarray(x)[None], seen[0])
    plan = jax.tree.map(lambda *steps: np.array([steps]), *actions[:3])
    forecast = model.predict(past, None, plan).mean
    return {"acted": plain([*zip(seen, actions, strict=True)]), "forecast": plain(forecast)}


def pack(path, *names):
    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(path, "w:xz") as archive:
        for name in names:
            archive.add(name, filter=anonymous)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    log = VESSEL.read_text().splitlines(keepends=True)[:301]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("vessel.csv").write_text("".join(log))
        for name, case in CASES.items():
            status = train_and_cut(*case)
            Path("record.json").write_text(json.dumps({"status": status, **record("finished")}))
            pack(folder / f"{name}.tar.xz", "finished", "cut", "record.json")
            shutil.rmtree("finished")
            shutil.rmtree("cut")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
