"""A real system runs on while the learner works, and is closed whatever happens."""

import json
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest

import simple_rl
from simple_rl.envs import pacing
from tests import plants
from tests.support import PLANT, PLANTS, PROGRAM, command, learner_of, rows, wait_until

RIG = "Env.repeatable=False", "Env.track={0: 1}"


def started(tmp_path, steps=100_000):
    lines = *RIG, "Env.period=0.005", f"Env.kwargs={{'trace': '{tmp_path}/trace'}}"
    options = f"--config={PLANT}", f"--env={PLANTS}:Oven", f"--baseline={PLANTS}:Sluggish"
    arguments = *options, f"--steps={steps}", f"--output-dir={tmp_path}/run"
    process = subprocess.Popen(
        [*PROGRAM, "train", *arguments, *(f"--set={x}" for x in lines)],
        stderr=subprocess.PIPE,
        text=True,
    )
    wait_until(lambda: process.poll() is not None or len(plants.calls(tmp_path / "trace")) > 600)
    assert process.poll() is None, process.stderr.read()
    return process


def test_the_env_runs_on_while_the_learner_hangs_and_is_closed_when_it_dies(tmp_path):
    process, trace = started(tmp_path), tmp_path / "trace"
    learner_of(process).suspend()
    wait_until(lambda: len(plants.calls(trace, "step")) > 1200)
    learner_of(process).kill()
    assert "the learner's process died" in process.communicate(timeout=60)[1]
    assert (process.returncode, plants.calls(trace)[-1]["call"]) == (1, "close")
    status = json.loads(command("status", tmp_path / "run", "--json"))
    assert status["real_steps"] + status["repeated_steps"] == len(plants.calls(trace, "step"))


@pytest.mark.slow
@pytest.mark.parametrize(("number", "lost"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_a_signal_loses_at_most_the_step_in_flight(tmp_path, number, lost):
    process, trace = started(tmp_path), tmp_path / "trace"
    learner = learner_of(process)
    process.send_signal(number)
    process.communicate(timeout=60)
    wait_until(lambda: plants.calls(trace)[-1]["call"] == "close")
    wait_until(lambda: not learner.is_running() or learner.status() == psutil.STATUS_ZOMBIE)
    stored = sum(len(x.rewards) for x in simple_rl.load_episodes(tmp_path / "run"))
    assert 0 <= len(plants.calls(trace, "step")) - stored <= lost


@pytest.mark.slow
def test_candidates_are_published_tried_and_evaluated_without_a_pause(tmp_path):
    process, run = started(tmp_path, steps=12_000), tmp_path / "run"
    errors = process.communicate(timeout=280)[1]
    assert process.returncode == 0, errors
    kinds = [x["call"] for x in plants.calls(tmp_path / "trace")]
    assert kinds.index("close") == len(kinds) - 1
    status = json.loads(command("status", run, "--json"))
    assert status["real_steps"] + status["eval_steps"] == kinds.count("step") <= 12_000
    assert status["verdict"] == "better"
    assert simple_rl.load_policy(run).period == (0.005, "seconds")


@pytest.mark.slow
def test_an_env_that_outruns_the_learner_is_closed_until_that_has_finished(tmp_path):
    lines = *RIG, f"Env.kwargs={{'trace': '{tmp_path}/trace'}}", "Cloning.steps=0"
    simple_rl.train(PLANT, tmp_path / "run", 0, lines, f"{PLANTS}:Oven", steps=400)
    kinds = [x["call"] for x in plants.calls(tmp_path / "trace")]
    assert (kinds[: kinds.index("close")].count("step"), kinds.count("step")) == (320, 400)
    assert rows(tmp_path / "run", "policy")[-1]["real_steps"] == 320


class Clock:
    now = 0.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(
    ("period", "sent", "late"),
    [(1.0, [0, 1, 2.25, 3, 5.25, 6.25], [4]), (None, [0, 0.25, 1.5, 1.75, 4, 4.25], [2, 4])],
)
def test_the_pace_on_paper(monkeypatch, period, sent, late):
    """The env takes an eighth of a second, and we take the rest of these."""
    clock, pacer, found = Clock(), pacing.Pacer(period), []
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "sleep", clock.sleep)
    for seconds in 0.25, 1.25, 0.25, 2.25, 0.25, 0.25:
        found.append((pacer.wait(), clock.now))
        clock.sleep(0.125)
        pacer.returned()
        clock.sleep(seconds - 0.125)
    assert [at for _, at in found] == pytest.approx(sent)
    assert np.flatnonzero([is_late for is_late, _ in found]).tolist() == late
