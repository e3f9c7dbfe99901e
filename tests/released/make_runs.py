"""Makes the runs of `archives/`. Run under a release, with `examples/` on the PYTHONPATH.

python tests/released/make_runs.py FOLDER

Each archive holds a `finished` run, one `cut` in mid-training, and what the policy did. Never write
a release's archives anew. Made into another folder by two commits, they show by
`python -m scripts.sameness FOLDER FOLDER` whether a change altered any result. Make both with
XLA_FLAGS=--xla_cpu_max_isa=AVX: which product the compiler fuses into a sum moves the last bit.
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

import numpy as np

import simple_rl
from simple_rl.pipeline.training import collect

SMALL = [
    *("SimPLe.n_epochs=2", "SimPLe.real_steps_per_epoch=40", "Saving.seconds=0"),
    *("Eval.episodes=1", "Eval.max_steps=8", "Eval.temperature=0.5"),
]
DREAMING = [
    *("world_model/Trainer.batch_size=4", "world_model/Trainer.held_out_batches=1"),
    *("world_model/Trainer.first_steps=3", "world_model/Trainer.steps=3"),
    *("world_model/HeldOut.block=2", "Dreams.count=4", "Dreams.horizon=3", "Dreams.iterations=3"),
]
SHORT_PENDULUM = ["Env.id='Pendulum-v1'", "Env.kwargs={'max_episode_steps': 15}"]
MLP = ["MLPPolicy.width=4", "MLPPolicy.depth=1"]
IMAGES = [
    *("Env.id='dot:Dot-v0'", "SimPLe.images=@Images()", "SimPLe.policy=@ConvolutionalPolicy()"),
    *("ConvolutionalPolicy.width=4", "ConvolutionalPolicy.convolutions=[(2, 2, 2)]"),
]
# The mode to cut in, and the bindings over `base`.
CASES = {
    "ensemble-mlp-ppo": (
        "policy",
        [
            *(*SHORT_PENDULUM, *DREAMING, *MLP, "MLPPolicy.frames=3", "Ensemble.history=2"),
            *("Ensemble.members=2", "Ensemble.width=4", "Ensemble.depth=1"),
            "SimPLe.learn_from_real_steps=True",
        ],
    ),
    "serialized-transformer-dqn": (
        "policy",
        [
            *("Env.id='CartPole-v1'", *DREAMING, "SimPLe.learner=@DQN()", "DQN.target_rate=0.3"),
            *("SimPLe.model=@Serialized()", "SimPLe.policy=@TransformerPolicy()"),
            *("Transformer.width=4", "Transformer.heads=1", "Transformer.depth=1"),
            *("Transformer.vocabulary=4", "Transformer.history=2", "SimPLe.share_trunk=True"),
        ],
    ),
    "branching-convolutional-reinforce": (
        "world_model",
        [
            *(*IMAGES, *DREAMING, "SimPLe.learner=@REINFORCE()", "SimPLe.model=@Branching()"),
            *("Branching.width=3", "Branching.depth=1", "Branching.branches=2"),
        ],
    ),
    "video-buckets-ppo": (
        "world_model",
        [
            *(*IMAGES, *DREAMING, "SimPLe.model=@Video()", "Video.width=1", "Video.levels=1"),
            *("Video.bits=8", "Video.steps=1", "Video.history=2", "Video.ramp_steps=3"),
            *("ConvolutionalPolicy.buckets=8", "ConvolutionalPolicy.threshold=0.5"),
        ],
    ),
    "model-free-cloning": (
        "cloning",
        [
            *(*SHORT_PENDULUM, *MLP, "SimPLe.model=None"),
            *("SimPLe.initial_episodes='recording'", "Cloning.steps=4", "Cloning.batch_size=4"),
        ],
    ),
    "extension": (
        "policy",
        [
            *(*SHORT_PENDULUM, *DREAMING, *MLP, "import extension"),
            *("SimPLe.model=@extension.Linear()", "SimPLe.learner=@extension.Elites()"),
        ],
    ),
}


def train_and_cut(mode, bindings):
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
        mock.patch("simple_rl.training.slices.SLICE_SECONDS", 0),
    ):
        return simple_rl.train("base", "finished", 0, [*SMALL, *bindings])


def acted(run):
    """Observations, and the actions that the policy file gave for them."""
    policy = simple_rl.load_policy(run)
    policy.reset(seed=0)
    policy.observation_space.seed(0)
    seen = [policy.observation_space.sample() for _ in range(12)]
    return [[x.tolist(), np.asarray(policy(x)).tolist()] for x in seen]


def pack(path, *names):
    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(path, "w:xz") as archive:
        for name in names:
            archive.add(name, filter=anonymous)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        collect("Pendulum-v1", 40, "recording", bindings=SHORT_PENDULUM[1:])
        pack(folder / "recording.tar.xz", "recording")
        for name, (mode, bindings) in CASES.items():
            status = train_and_cut(mode, bindings)
            Path("record.json").write_text(
                json.dumps({"status": status, "acted": acted("finished")})
            )
            pack(folder / f"{name}.tar.xz", "finished", "cut", "record.json")
            shutil.rmtree("finished")
            shutil.rmtree("cut")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
