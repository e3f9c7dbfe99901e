"""What the tests share."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from simple_rl_cli.commands import program

import simple_rl
from simple_rl.data.episodes import EpisodeBatch, joined
from simple_rl.data.replay import Replay
from simple_rl.data.split import HeldOut
from simple_rl.data.store import EpisodeStore
from simple_rl.envs.pool import PoolCache
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.saved import with_verdict
from simple_rl.run.imagination import Imagination
from simple_rl.run.request import requested
from simple_rl.run.settings import Dreams
from simple_rl.storage import files
from simple_rl.trainer.devices import key_at

ROOT = Path(__file__).parent.parent
TINY = str(ROOT / "tests" / "tiny.gin")
GENERAL = str(ROOT / "tests" / "tiny_general.gin")
PLANT = str(ROOT / "tests" / "tiny_plant.gin")
PLANTS = ROOT / "tests" / "plants.py"
PROBES = ROOT / "tests" / "probes.py"
PROGRAM = [sys.executable, "-m", "simple_rl_cli"]


def cli(*arguments, **options):
    command = [*PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def command(*arguments):
    """What a command prints, from within this process."""
    result = CliRunner().invoke(program, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def learner_of(process):
    children = psutil.Process(process.pid).children()
    [learner] = (x for x in children if "learner_server" in "".join(x.cmdline()))
    return learner


def assert_same_weights(*runs):
    """To rounding, and with the optimisers' state."""
    ours, theirs = (simple_rl.Checkpoints(run / "checkpoints").newest().arrays for run in runs)
    assert any("/mu/" in name for name in ours)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-3, atol=2e-5, err_msg=name)


def train_tiny(output_dir, *bindings, config=(TINY,), **options):
    return simple_rl.train(config, output_dir, bindings=bindings, **options)


def settings_of(*bindings, config=(), env="CartPole-v1", steps=None):
    """What a new run would get."""
    with closing(PoolCache()) as pools, tempfile.TemporaryDirectory() as folder:
        return requested(config, folder, None, bindings, env, steps, pools=pools)[0].settings


def train_at_full_speed(run, *arguments):
    """As a user would: without the flags that make the other tests quick to compile."""
    env = os.environ | {"XLA_FLAGS": "", "JAX_LOG_COMPILES": "1"}
    result = cli("train", "--output-dir", run, *arguments, env=env)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stderr


def crash_sites(monkeypatch, run, *bindings, **options):
    """Trains with a checkpoint after every step, and copies the run as a kill would leave it.

    That is before and after each rename and each removal, and halfway through each append.
    """
    sites = []

    def keep():
        sites.append(shutil.copytree(run, run.with_name(f"site-{len(sites)}")))
        return sites[-1]

    def replace(partial, path, original=os.replace):
        if run in Path(path).parents:
            torn = keep() / partial.relative_to(run)
            torn.write_bytes(torn.read_bytes()[:9])
        original(partial, path)
        if run in Path(path).parents and path.name.startswith("step-"):
            keep()

    def append(path, content, original=files.append):
        original(keep() / path.relative_to(run), content[: len(content) // 2])
        original(path, content)

    with monkeypatch.context() as patch:
        patch.setattr("simple_rl.trainer.slices.SLICE_SECONDS", 0)
        patch.setattr(os, "replace", replace)
        patch.setattr(files, "append", append)
        train_tiny(run, *bindings, "Saving.seconds=0", **options)
    return sites


def rows(run, mode=None):
    found = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [row for row in found if mode in (None, row.get("mode"))]


def episodes(run):
    batches = joined(EpisodeStore(run / "episodes").batches())
    return [episode for batch in batches for episode in batch.split()]


def contents(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def unjudged(run):
    """The bytes of its policy, less the verdict."""
    return with_verdict(run / "policy.safetensors", None)


def episode(observations, actions=None, rewards=None, terminated=False):
    steps = len(observations) - 1
    arrays = {
        "observations": np.asarray(observations),
        "actions": np.zeros(steps, int) if actions is None else np.asarray(actions),
        "rewards": np.zeros(steps) if rewards is None else np.asarray(rewards, float),
    }
    return EpisodeBatch.one(arrays, terminated, not terminated)


def replay_of(codecs, recorded, held_out=0.0):
    replay = Replay(codecs, sum(each.steps for each in recorded), HeldOut(held_out))
    replay.extend(recorded)
    return replay


def imagined(simulator, policy, dreams=None, iteration=0, offline=False):
    """An on-policy learner's dreams."""
    imagination = Imagination(dreams or Dreams(), Sampling(), offline)
    return imagination.experience(simulator, iteration).rollout(policy, key_at(0))


def trained(loop, weights, data, steps, ramp=None):
    *_, (state, _, _) = loop.advance(loop.start(weights), data, 0, steps, ramp)
    return state.weights


def slow(*values):
    """A case of a parametrised test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
