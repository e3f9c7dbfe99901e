"""Each case runs as a program of its own, inside a network namespace with its Ray cluster."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from scripts import cluster
from scripts.sameness import differences
from tests.support import PROGRAM, ROOT, TINY, wait_until

STREAMS = ["SimPLe.real_streams=3", "SimPLe.model=None", "SimPLe.n_epochs=1"]


def command(folder, name, *more, bindings=()):
    shutil.copy(
        ROOT / "tests" / "unruly.py", (folder / "code").mkdir(exist_ok=True) or folder / "code"
    )
    lines = [f"--set={line}" for line in [*STREAMS, *bindings]]
    env, run = f"--env={folder}/code/unruly.py:Sleeper", f"--output-dir={folder / name}"
    return [*PROGRAM, "train", f"--config={TINY}", env, run, *lines, *more]


def trained(*arguments, **options):
    result = subprocess.run(command(*arguments, **options), capture_output=True, text=True)
    return result.returncode, result.stderr


def actors():
    return [
        x for x in psutil.process_iter(["cmdline"]) if "ray::_RayServer" in str(x.info["cmdline"])
    ]


def same_bytes(folder):
    with cluster.started({}) as ray:
        assert (result := trained(folder, "remote", f"--ray={ray.address}"))[0] == 0, result[1]
    assert trained(folder, "local")[0] == 0
    assert not differences(folder / "remote", folder / "local")


def kills(folder):
    longer = ["SimPLe.real_steps_per_epoch=900", "Env.resources={'licence': 1}"]
    assert trained(folder, "local", bindings=longer)[0] == 0
    with cluster.started({"licence": 2}, {"licence": 1}) as ray:

        def under_way(name, streams=3):
            process = subprocess.Popen(
                command(folder, name, f"--ray={ray.address}", bindings=longer)
            )
            wait_until(lambda: len(list((folder / name).glob("episodes/*"))) >= streams)
            return process

        with under_way("trainer") as process:
            assert len(actors()) == 3
            process.kill()
        wait_until(lambda: not actors(), seconds=60)
        shutil.copytree(folder / "trainer", folder / "without")
        assert trained(folder, "trainer", f"--ray={ray.address}", bindings=longer)[0] == 0
        assert trained(folder, "without", bindings=longer)[0] == 0
        with under_way("node") as process:
            ray.remove_node(*ray.worker_nodes, allow_graceful=False)
        assert process.returncode == 0
        with under_way("shutdown", streams=2) as process:
            actors()[0].terminate()
        assert process.returncode == 0
    for name in ("trainer", "without", "node", "shutdown"):
        assert not differences(folder / name, folder / "local"), name


def crowded(folder):
    """Another job holds licences, and an env needs a file of weights that lies beside it."""
    import ray

    (folder / "code").mkdir()
    (folder / "code" / "weights.safetensors").write_text("1")
    source = (
        "import gymnasium\ndef make(): return open('weights.safetensors') and gymnasium.make(ID)"
    )
    (folder / "code" / "own.py").write_text(source.replace("ID", "'CartPole-v1'"))
    with cluster.started({"licence": 3}) as started:
        ray.init(started.address)
        arguments = f"--ray={started.address}", f"--env={folder}/code/own.py:make"
        for name, held, code, message in ("a", 2, 0, "finished"), ("b", 1, 1, "free for"):
            assert ray.util.placement_group([{"licence": held}]).wait(30)
            line = command(folder, name, *arguments, bindings=["Env.resources={'licence': 1}"])
            result = subprocess.run(line, capture_output=True, text=True, timeout=120)
            assert (result.returncode, message in result.stdout + result.stderr) == (code, True)
        ray.shutdown()


def recipe(folder):
    """As the docs have it, for one node: kept to the loopback address, `ray start` joins none."""
    [script] = re.findall(r"(?s)```sh\n(#!.*?)```", (ROOT / "docs" / "cluster.md").read_text())
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {
        "PATH": path,
        "HOME": str(folder),
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_CPUS_PER_TASK": "1",
    }
    arguments = command(folder, "remote", bindings=["Env.resources={'CPU': 1}"])[len(PROGRAM) + 1 :]
    subprocess.run(
        ["bash", "-c", script, "job", *arguments], env=os.environ | variables, check=True
    )
    assert trained(folder, "local")[0] == 0
    assert not differences(folder / "remote", folder / "local")


def mistakes(folder):
    with cluster.started({}) as ray:
        for address, bindings, code, message in [
            ("127.0.0.1:1", [], 2, "cannot join a Ray cluster at 127.0.0.1:1"),
            ("nonsense", [], 2, "write it as HOST:PORT"),
            (ray.address, ["Env.resources={'GPU': 1}"], 1, "no node of the Ray cluster has"),
        ]:
            began, result = (
                time.monotonic(),
                trained(folder, "run", f"--ray={address}", bindings=bindings),
            )
            assert (result[0], message in result[1], "Traceback" in result[1]) == (
                code,
                True,
                False,
            ), result
            assert time.monotonic() - began < 60


@pytest.mark.ray
@pytest.mark.parametrize("case", ["same_bytes", "kills", "crowded", "recipe", "mistakes"])
def test_on_a_real_cluster(tmp_path, case):
    if reason := cluster.why_not():
        pytest.skip(f"no network namespace can be made: {reason}")
    program = [sys.executable, "-m", "tests.envs.test_ray", case, tmp_path]
    assert cluster.isolated(program, cwd=ROOT, timeout=600).returncode == 0


@pytest.mark.slow
def test_ray_is_imported_only_for_the_flag(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    code, errors = trained(tmp_path, "run", "--ray=127.0.0.1:1")
    assert (code, "pip install 'ray" in errors) == (2, True)
    assert trained(tmp_path, "run")[0] == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
