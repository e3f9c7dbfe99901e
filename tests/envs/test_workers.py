"""Whatever the env does, the trainer says so, stores no false step, and leaves no process."""

import os
import random
import signal
import subprocess

import numpy as np
import psutil
import pytest

import simple_rl
from scripts.sameness import differences
from simple_rl.analysis.scoring import evaluate
from simple_rl.api import collect
from tests import unruly
from tests.support import PROGRAM, ROOT, TINY, episodes, train_tiny, wait_until

FILE = ROOT / "tests" / "unruly.py"
DRIFT = f"{FILE}:Drift"


def troubled(notes, trouble, at=12):
    return f"Env.kwargs={ {'notes': str(notes), 'trouble': trouble, 'at': at} }"


def recorded(run, *bindings):
    collect(DRIFT, 24, run, bindings=bindings)
    return [each.arrays["observations"].tolist() for each in episodes(run)]


@pytest.fixture(scope="module")
def untroubled(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("untroubled"))


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("raises", "unruly.py.*ZeroDivisionError"),
        ("quits", "it tried to end the program"),
        ("exits", "died with exit code 3"),
        ("crashes", "died of Segmentation fault"),
        ("hangs", "took longer than Env.step_seconds = 2"),
    ],
)
def test_a_failure_is_named_and_a_retry_hides_it(tmp_path, untroubled, trouble, cause):
    bindings = troubled(tmp_path, trouble), "Env.step_seconds=2"
    with pytest.raises(
        simple_rl.Error, match=f"(?s)episode 1 of epoch 0.*step 3:.*{cause}"
    ) as raised:
        recorded(tmp_path / "failed", *bindings)
    assert raised.value.exit_code == 1
    (tmp_path / "steps").unlink()
    assert recorded(tmp_path / "retried", *bindings, "Env.retries=1") == untroubled
    assert not [
        x for x in psutil.Process().children(recursive=True) if "tracker" not in str(x.cmdline())
    ]


def test_a_killed_simulator_is_made_anew_but_hardware_only_if_asked(tmp_path, untroubled):
    killed, hardware = troubled(tmp_path, "is killed"), "Env.repeatable=False"
    assert recorded(tmp_path / "simulator", killed) == untroubled
    (tmp_path / "steps").unlink()
    with pytest.raises(simple_rl.Error, match="its process was killed"):
        recorded(tmp_path / "rig", killed, hardware)
    (tmp_path / "steps").unlink()
    lengths = [len(x) - 1 for x in recorded(tmp_path / "asked", killed, hardware, "Env.retries=1")]
    assert lengths == [8, 3, 8, 5]


def test_the_callers_own_process_gives_the_same_and_is_left_as_it_was(
    tmp_path, monkeypatch, untroubled
):
    monkeypatch.chdir(tmp_path)
    before = random.getstate(), np.random.get_state()[1].tolist()
    collect(DRIFT, 24, "run", bindings=[troubled(tmp_path, "wanders"), "Env.in_process=True"])
    assert [x.arrays["observations"].tolist() for x in episodes(tmp_path / "run")] == untroubled
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    assert (tmp_path / f"trouble-{os.getpid()}").exists()
    assert os.getcwd() == str(tmp_path)
    (tmp_path / "steps").unlink()
    with pytest.raises(simple_rl.Error, match="tried to end the program"):
        train_tiny("quits", env=lambda: unruly.Drift(tmp_path, "quits", 3))


def test_an_id_that_the_caller_registered_reaches_a_worker(tmp_path):
    def make():
        (tmp_path / "pid").write_text(str(os.getpid()))
        return unruly.Drift()

    unruly.gymnasium.register("Callers-v0", make)
    assert collect("Callers-v0", 4, tmp_path / "run")["real_steps"] == 4
    assert int((tmp_path / "pid").read_text()) != os.getpid()


def test_a_spawned_helper_can_import_the_envs_file(tmp_path):
    assert collect(f"{FILE}:spawning", 4, tmp_path)["state"] == "finished"


def test_a_wrapper_with_statistics_of_its_own_is_refused(tmp_path):
    with pytest.raises(simple_rl.UsageError, match="NormalizeObservation"):
        collect(f"{FILE}:normalized", 4, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_bounds_that_come_from_data_may_differ(tmp_path):
    first, wider = tmp_path / "first", "Env.kwargs={'reach': 120.0}"
    train_tiny(first, "SimPLe.n_epochs=1", env=DRIFT)
    assert evaluate(first, 1, bindings=[wider])["lengths"] == [8]
    earlier = (f"SimPLe.initial_{what}='{first}'" for what in ("model", "episodes"))
    assert (
        train_tiny(tmp_path / "next", "SimPLe.n_epochs=1", wider, *earlier, env=DRIFT)["epoch"] == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "repeatable", "number", "code", "steps"),
    [
        ("hangs", True, signal.SIGTERM, 75, 11),
        ("hangs", True, signal.SIGKILL, -9, 8),
        ("is slow", False, signal.SIGTERM, 75, 12),
    ],
)
def test_a_signal_in_the_middle_of_a_step(tmp_path, trouble, repeatable, number, code, steps):
    command = [*PROGRAM, "collect", f"--env={DRIFT}", "--steps=24", f"--output-dir={tmp_path}/run"]
    command += [f"--set={troubled(tmp_path, trouble)}", f"--set=Env.repeatable={repeatable}"]
    with subprocess.Popen(command) as process:
        trainer = psutil.Process(process.pid)
        wait_until(lambda: any(tmp_path.glob("trouble-*")))
        wait_until(lambda: len(trainer.children(recursive=True)) == 2 + (trouble == "hangs"))
        family = trainer.children(recursive=True)
        process.send_signal(number)
        assert process.wait(timeout=30) == code
    wait_until(lambda: not any(map(alive, family)), seconds=20)
    assert sum(each.steps for each in episodes(tmp_path / "run")) == steps
    assert (tmp_path / "closed").exists() != repeatable


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_whole_run_is_the_same_wherever_the_env_lives(finished_run, tmp_path):
    simple_rl.train(TINY, tmp_path, bindings="Env.in_process=True")
    assert not differences(tmp_path, finished_run)
