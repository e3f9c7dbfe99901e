"""Other systems, as far as this one can stand in for them."""

import os
import subprocess
import sys

import pytest

from simple_rl.storage import files
from tests.support import TINY

# The libraries are imported first, since they have builds of their own for Windows.
AS_ON_WINDOWS = """
import os, select, signal, sys
import asyncio, click, gymnasium, jax, matplotlib.pyplot, multiprocessing.connection, polars, psutil
import rich.progress, tensorboardX
sys.modules["fcntl"] = sys.modules["resource"] = None
for name in "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGKILL", "SIGVTALRM", "alarm":
    delattr(signal, name)
for name in "fork", "register_at_fork", "sysconf", "killpg", "getsid", "sched_getaffinity":
    delattr(os, name)
del select.poll
from unittest import mock
with mock.patch("sys.platform", "win32"):
    import simple_rl.core.machine
import simple_rl_cli
simple_rl_cli.main()
"""


def on_windows(*arguments):
    command = [sys.executable, "-c", AS_ON_WINDOWS, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_on_windows_a_policy_is_exported_and_an_env_is_refused_by_name(run, tmp_path):
    result = on_windows("export", run, "--force", "--output", tmp_path / "policy.c")
    assert (result.returncode, (tmp_path / "policy.c").exists()) == (0, True), result.stderr
    result = on_windows("train", "--config", TINY, "--output-dir", tmp_path / "new")
    assert (result.returncode, "stepping an env needs Linux" in result.stderr) == (2, True)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_on_windows_a_log_is_trained_on(tmp_path):
    lines = (f"{n},{n // 7 % 3},{(n - 1) // 7 % 3 + n % 2 / 9}\n" for n in range(600))
    (tmp_path / "log.csv").write_text("".join(["t,u,y\n", *lines]))
    settings = "Log.measured=['y']", "Log.actions=['u']", "world_model/Trainer.first_steps=2"
    arguments = "--log", tmp_path / "log.csv", "--output-dir", tmp_path / "run"
    result = on_windows("train", *arguments, *(f"--set={line}" for line in settings))
    assert (result.returncode, "finished" in result.stdout) == (0, True), result.stderr


def test_on_a_mac_a_sync_reaches_the_drive(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda file, call: calls.append((os.fstat(file), call)))
    files.write_atomically(tmp_path / "file", b"content")
    synced = [(status.st_ino, call) for status, call in calls]
    assert synced == [((tmp_path / "file").stat().st_ino, 51), (tmp_path.stat().st_ino, 51)]


def test_without_a_subreaper_what_an_env_started_still_ends_with_its_worker():
    program = """
import os, subprocess
from simple_rl.envs import watchdog
watchdog._prctl = lambda *_: None
lifeline, other = os.pipe()
with watchdog.watched(lifeline, os.dup(other), 1, 1):
    subprocess.Popen(["sleep", "100"])
"""
    # The output ends only when the last process that holds it does.
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, timeout=30, start_new_session=True)
    assert result.returncode == 0
