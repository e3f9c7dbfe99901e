"""What the tests share."""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import simple_rl
from simple_rl.data.episodes import Episode, EpisodeStore
from simple_rl.data.replay import HeldOut, Replay

ROOT = Path(__file__).parent.parent
TINY = str(ROOT / "tests" / "tiny.gin")
PROBES = ROOT / "tests" / "probes.py"
PROGRAM = [sys.executable, "-m", "simple_rl_cli"]


def cli(*arguments, **options):
    command = [*PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def reusing_compiled(family):
    """Within the block, runs of one family share their traced functions, which saves seconds each.

    A family's runs must differ in nothing that is compiled in.
    """
    return mock.patch("jax.jit", functools.partial(_jit_once, family))


_jit, _compiled = jax.jit, {}


def _jit_once(family, function, **options):
    if function.__name__ == "numbered" or not function.__module__.startswith("simple_rl"):
        return _jit(function, **options)
    return _compiled.setdefault((family, function.__qualname__), _jit(function, **options))


def train_tiny(output_dir, *bindings, family="tiny", config=(TINY,), **options):
    with reusing_compiled(family):
        return simple_rl.train(config, output_dir, bindings=bindings, **options)


def rows(run, mode=None):
    found = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [row for row in found if mode in (None, row["mode"])]


def episodes(run):
    return list(EpisodeStore(run / "episodes").episodes())


def contents(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def episode(observations, actions=None, rewards=None, terminated=False):
    steps = len(observations) - 1
    arrays = {
        "observations": np.asarray(observations),
        "actions": np.zeros(steps, int) if actions is None else np.asarray(actions),
        "rewards": np.zeros(steps) if rewards is None else np.asarray(rewards, float),
    }
    return Episode(arrays, terminated, not terminated)


def replay_of(codecs, recorded, held_out=0.0):
    replay = Replay(codecs, sum(each.steps for each in recorded), HeldOut(held_out))
    replay.extend(recorded)
    return replay


def trained(loop, weights, data, steps, ramp=None):
    *_, (state, _, _) = loop.advance(loop.start(weights), data, 0, steps, ramp)
    return state.weights
