"""On whatever cluster `sbatch` reaches. `make test-slurm` runs these.

Preemption takes a partition that outranks the default one: SLURM_TEST_HIGH, by default `high`.
The runs go under `runs/` in the checkout, which the nodes must be able to see.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from scripts.sameness import differences
from tests.support import PROBES, ROOT, TINY, cli, wait_until

pytestmark = pytest.mark.slurm
HIGH = os.environ.get("SLURM_TEST_HIGH", "high")
ARGUMENTS = ["--config", TINY, "--env", f"{PROBES}:gated_cartpole"]


def call(*command, **options):
    options = {"cwd": ROOT, "text": True, "timeout": 300, **options}
    return subprocess.check_output(list(map(str, command)), **options).strip()


@pytest.fixture
def folder():
    if not shutil.which("sbatch"):
        pytest.skip("sbatch is not on the PATH")
    try:
        call("sinfo", timeout=20, stderr=subprocess.DEVNULL)
    except subprocess.SubprocessError:
        pytest.skip("no Slurm cluster answers")
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "runs") as path:
        yield Path(path)


@pytest.fixture
def job(folder):
    """A job that gets through its first epoch, and then waits for as long as `gate` exists."""
    (folder / "gate").touch()
    options = "--parsable", "--time=2", f"--output={folder}/log"
    arguments = "scripts/train.sbatch", *ARGUMENTS, "--output-dir", folder / "run"
    number = call("sbatch", *options, *arguments, env=os.environ | {"GATE": str(folder / "gate")})
    wait_until((folder / "gate.reached").exists)
    yield number.partition(";")[0]
    subprocess.run(["scancel", number.partition(";")[0]], check=False)


def queued(job):
    return job in call("squeue", "--noheader", "--format=%F").split()


def test_a_job_that_is_preempted_and_timed_out_finishes_with_the_same_bytes(folder, job):
    if HIGH not in call("sinfo", "--noheader", "--format=%R").split():
        pytest.skip(f"there is no partition {HIGH!r} to preempt from; set SLURM_TEST_HIGH")
    node = call("squeue", "--noheader", f"--jobs={job}", "--format=%N")
    call("sbatch", "-p", HIGH, "-w", node, "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: "start 3" in (folder / "log").read_text(), seconds=900)
    (folder / "gate").unlink()
    wait_until(lambda: not queued(job))
    log = (folder / "log").read_text()
    assert "start 1" in log
    assert log.count("the work is saved") == 2
    assert cli("train", *ARGUMENTS, "--output-dir", folder / "calm").returncode == 0
    assert not differences(folder / "run", folder / "calm")


def test_a_cancelled_job_stays_away(folder, job):
    call("scancel", job)
    wait_until(lambda: not queued(job))
    assert "JobState=CANCELLED" in call("scontrol", "show", "job", job)
    assert "start 2" not in (folder / "log").read_text()


def test_two_tasks_make_one_run_that_outlives_the_loss_of_one(folder):
    (folder / "gate").touch()

    def submit(name, **variables):
        options = "--parsable", "--time=10", "--ntasks=2", f"--output={folder}/{name}.log"
        arguments = "scripts/train.sbatch", *ARGUMENTS, "--output-dir", folder / name
        return call("sbatch", *options, *arguments, env=os.environ | variables).partition(";")[0]

    job = submit("run", GATE=str(folder / "gate"))
    wait_until((folder / "gate.reached").exists)
    processes = psutil.process_iter(["cmdline", "environ"])
    ours = [x for x in processes if str(folder / "run") in (x.info["cmdline"] or ())]
    if not (second := [x for x in ours if x.info["environ"].get("SLURM_PROCID") == "1"]):
        call("scancel", job)
        pytest.skip("the job runs on another machine")
    second[0].kill()
    wait_until(lambda: "start 2" in (folder / "run.log").read_text())
    (folder / "gate").unlink()
    calm = submit("calm")
    wait_until(lambda: not (queued(job) or queued(calm)), seconds=900)
    assert "on each of 2 devices" in (folder / "run.log").read_text()
    assert not differences(folder / "run", folder / "calm")


def test_a_sweep_of_four_completes(folder):
    runs = folder / 'a b\'s "$HOME" %j'
    arguments = "sweep", "--config", TINY, "--slurm", "--time=10", "--output-dir", runs
    arguments += "--seeds", "0,1", "--grid", "Dreams.iterations=[2, 3]", "--set=SimPLe.n_epochs=2"
    job = cli(*arguments).stdout.split()[-1]
    assert cli(*arguments).stdout == ""
    wait_until(lambda: not queued(job), seconds=900)
    lines = cli("status", "--json", *runs.glob("[!.]*")).stdout.splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["finished"] * 4
    assert len(list(runs.glob(".logs/task-*.log"))) == 4
