"""JAX fixes its number of devices at start-up, so the runs on four are in other processes."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import GENERAL, PROBES, ROOT, assert_same_weights, cli, rows, train_tiny

# One update of each kind, and then on from a checkpoint of the other count until it has learned.
SCRIPT = f"""
import shutil, sys, jax, simple_rl
from unittest import mock
from tests.support import train_tiny
count, own, other = int(sys.argv[1]), *sys.argv[2:]
assert jax.device_count() == count
settings = ["Env.id='{PROBES}:Slope'", "Eval.max_steps=10", "SimPLe.real_steps_per_epoch=90",
            "PPO.passes=1", "PPO.minibatches=1", "Dreams.count=32", "PPO.discount=0.5",
            "Dreams.curiosity=0"]
once = ["SimPLe.n_epochs=1", "world_model/Trainer.first_steps=1", "Dreams.iterations=1"]
splits = set()
def constrain(x, sharding, original=jax.lax.with_sharding_constraint):
    if isinstance(x, jax.Array):
        splits.add((x.shape[0], sharding.shard_shape(x.shape)[0]))
    return original(x, sharding)
with mock.patch("jax.lax.with_sharding_constraint", constrain):
    train_tiny(own, *settings, *once)
assert count == 1 or {{(8, 2), (32, 8), (128, 32)}} <= splits, splits
print(flush=True)
sys.stdin.readline()
shutil.copytree(other, other + "-on")
train_tiny(other + "-on", *settings, "world_model/Trainer.steps=500", "Dreams.iterations=200",
           accept_changes=True)
"""


def with_devices(count):
    return os.environ | {
        "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={count}",
        "JAX_PLATFORMS": "cpu",
    }


def start(count, own, other):
    command = [sys.executable, "-c", SCRIPT, str(count), own, other]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, env=with_devices(count), cwd=ROOT, **pipes)
    assert process.stdout.readline()
    return process


@pytest.mark.slow
def test_one_and_four_devices_agree_resume_each_other_and_learn(tmp_path):
    one, four = tmp_path / "one", tmp_path / "four"
    with start(1, one, four) as first, start(4, four, one) as second:
        pass  # Closing their input lets them go on.
    assert first.returncode == second.returncode == 0
    assert_same_weights(one, four)
    for mode in ("world_model", "policy"):
        np.testing.assert_allclose(*(rows(run, mode)[0]["loss"] for run in (one, four)), rtol=1e-4)
    for name in ("one-on", "four-on"):
        before, after = (row["return"] for row in rows(tmp_path / name, "eval"))
        assert before < -25 < -13 < after


@pytest.mark.slow
def test_general_agrees_on_one_and_four_devices(tmp_path):
    one, four, short = tmp_path / "one", tmp_path / "four", "SimPLe.n_epochs=2"
    train_tiny(one, short, config=[GENERAL])
    cli("train", "--config", GENERAL, "--set", short, "--output-dir", four, env=with_devices(4))
    assert_same_weights(one, four)
