import os
import shlex
import subprocess

import pytest
from click.testing import CliRunner
from simple_rl_cli import sweeping
from simple_rl_cli.commands import program

from simple_rl import Error, UsageError
from tests.support import ROOT, TINY, cli

ODD = 'a b\'s "$HOME" `id` $(id); %a'


def sweep(folder, *arguments):
    arguments = ["sweep", "--config", TINY, "--output-dir", folder, *arguments]
    return CliRunner().invoke(program, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.slow
def test_a_failed_run_stops_no_other_and_only_it_is_started_again(tmp_path):
    folder = tmp_path / ODD
    arguments = ["--grid", "Env.id=['Nowhere-v0', 'CartPole-v1']"]
    arguments += ["--set", "SimPLe.model=None"]
    with pytest.raises(Error, match=r"1 of 2 runs failed: Env\.id-Nowhere-v0"):
        sweep(folder, *arguments)
    [finished] = folder.glob("[!.]*")
    assert "finished" in cli("status", finished).stdout
    [command] = sweep(folder, *arguments, "--dry-run").stdout.splitlines()
    assert "--set=Env.id='Nowhere-v0'" in shlex.split(command)
    more = sweep(folder, *arguments, "--set", "SimPLe.n_epochs=3", "--dry-run")
    assert len(more.stdout.splitlines()) == 2


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Makes stand-ins for Slurm's programs, from a line of shell each."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(**programs):
        for name, line in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
            (tmp_path / name).chmod(0o755)

    return install


def run_script(script, *arguments, task=None):
    array = {} if task is None else {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(task)}
    env = os.environ | {"SLURM_JOB_ID": "9"} | array
    command = ["bash", "-c", script, "script", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True).stdout.splitlines()


def test_odd_values_reach_the_job_as_text(tmp_path, slurm):
    slurm(srun='printf "%s\\n" "$@"', scontrol="true")
    grid = f"Env.kwargs=[{{}}, {{'name': {ODD!r}}}]"
    options = "--slurm", "--dry-run", "--seeds", "3-4", "--time=5", "--gpus=1", "--sbatch=--mem=1G"
    script = sweep(tmp_path / ODD, "--grid", grid, *options).stdout
    assert {"#SBATCH --array=0,1,2,3", "#SBATCH --time=5", "#SBATCH --mem=1G"} <= {
        *script.split("\n")
    }
    *_, binding, seed, folder = run_script(script, task=3)
    assert (binding, seed) == (f"--set=Env.kwargs={{'name': {ODD!r}}}", "--seed=4")
    assert folder.startswith(f"--output-dir={tmp_path / ODD}/Env.kwargs-")
    assert not (tmp_path / ODD).exists()


def test_what_is_queued_is_not_submitted_again(tmp_path, slurm):
    slurm(sbatch="grep -e --array", squeue="echo 0")
    assert "--array=0,1\n" in sweep(tmp_path / "runs", "--slurm", "--seeds", "5,6").stdout
    again = sweep(tmp_path / "runs", "--slurm", "--seeds", "4-6", "--jobs", 2)
    assert "--array=1,2%2\n" in again.stdout
    slurm(sbatch="grep -e --array", squeue="true")
    assert "--array=0,1\n" in sweep(tmp_path / "runs", "--slurm", "--seeds", "7,8").stdout


def test_jobs_side_by_side_take_the_gpus_in_turn_and_not_all_their_memory():
    shares = [sweeping.gpu_share(slot, 3, ["4", "7"]) for slot in range(3)]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in shares] == ["4", "7", "4"]
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"  # Which every job inherits.
    assert sweeping.gpu_share(0, 1, ["4", "7"]) == {}


@pytest.mark.parametrize(("asked", "cpus"), [({}, "8"), ({"SLURM_CPUS_PER_TASK": "2"}, "2")])
def test_the_run_gets_all_the_cpus_of_its_job(slurm, monkeypatch, asked, cpus):
    slurm(srun='echo "$SRUN_CPUS_PER_TASK"', scontrol="true")
    for name, value in {"SLURM_CPUS_ON_NODE": "8", **asked}.items():
        monkeypatch.setenv(name, value)
    assert run_script((ROOT / "scripts" / "train.sbatch").read_text(), task=0)[1] == cpus


@pytest.mark.parametrize(
    ("code", "state", "requeued"),
    [
        (75, "RUNNING Reason=None", True),
        (75, "COMPLETING Reason=TimeLimit", True),
        (75, "COMPLETING Reason=None", False),
        (1, "RUNNING Reason=None", False),
        (0, "RUNNING Reason=None", False),
    ],
)
def test_the_script_requeues_what_was_stopped_but_not_cancelled(slurm, code, state, requeued):
    show = f'if [ $1 = show ]; then echo "   JobState={state}"; else echo "$@"; fi'
    slurm(srun=f'echo "$@"; exit {code}', scontrol=show)
    script = (ROOT / "scripts" / "train.sbatch").read_text()
    output = run_script(script, "--output-dir", "my runs", task=2)
    assert output[1].endswith("train --output-dir my runs/seed-2 --seed 2")
    assert ("requeue 7_2" in output) == requeued


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--grid", "PPO.clip=0.1"], "must give a list"),
        (["--grid", "PPO.clip=[0.1, -1]"], "should be greater than 0"),
        (["--env", "Nowhere-v0"], "no env is registered"),
        (["--env", "Acrobot-v1", "--grid", "Env.id=['Pendulum-v1']"], "give one of the two"),
        (["--set", "SimPLe.seed=7"], "with --seeds"),
        (["--seeds", "4-2"], "must read like"),
        (["--seeds", "0-999", "--grid", "PPO.clip=[1, 2]"], "2,000 runs"),
    ],
)
def test_a_bad_grid_starts_nothing(tmp_path, arguments, expected):
    with pytest.raises(UsageError, match=expected):
        sweep(tmp_path / "runs", *arguments)
    assert not (tmp_path / "runs").exists()
