"""However a command ends, short of KILL, an env's slow `close` runs to its end."""

import signal
import subprocess
import time

import pytest

from tests.support import GENERAL, PROGRAM, ROOT, slow, wait_until

TALLY = f"{ROOT}/tests/unruly.py:Tally"


def env_of(notes, **kwargs):
    return f"--env={TALLY}", f"--set=Env.kwargs={ {'notes': str(notes), 'closing': 4.5} | kwargs }"


@pytest.fixture(autouse=True)
def without_nohup():
    """A command inherits an ignored hang-up, and rightly goes on."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def stopped(notes, arguments, *signals):
    with subprocess.Popen([*PROGRAM, *arguments]) as process:
        try:
            wait_until((notes / "steps").exists)
            for number in signals:
                process.send_signal(number)
                time.sleep(0.5)
            code = process.wait(timeout=120)
        finally:
            process.kill()
    assert (notes / "closed").read_text() == (notes / "closing").read_text() == "."
    return code


@pytest.mark.parametrize(
    ("signals", "bindings", "codes"),
    [
        ([signal.SIGTERM], [], {75}),
        ([signal.SIGHUP], ["--set=Env.repeatable=False"], {75}),
        slow([signal.SIGINT] * 2, [], {75, 130}),
        ([signal.SIGINT] * 2, ["--set=Env.in_process=True"], {75, 130}),
    ],
)
def test_a_signal(tmp_path, signals, bindings, codes):
    command = ["collect", *env_of(tmp_path), "--steps=900000", f"--output-dir={tmp_path}/run"]
    assert stopped(tmp_path, [*command, *bindings], *signals) in codes


@pytest.mark.slow
def test_a_failed_trainer_and_a_stopped_evaluation(tmp_path):
    command = ["train", f"--config={GENERAL}", *env_of(tmp_path), f"--output-dir={tmp_path}/run"]
    assert stopped(tmp_path, [*command, "--set=world_model/Optimizer.learning_rate=1e30"]) == 1
    command[-1] += "-2"
    subprocess.run([*PROGRAM, *command, "--steps=20", "--set=Eval.episodes=0"], check=True)
    for name in ("steps", "closing", "closed"):
        (tmp_path / name).unlink()
    command = ["evaluate", f"{tmp_path}/run-2", "--max-steps=900000"]
    assert stopped(tmp_path, command, signal.SIGTERM) == 75
