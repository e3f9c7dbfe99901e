"""The env counts its own calls, and they are set beside what the run announced and reports."""

import logging
import os
import re
import signal

import pytest

import simple_rl
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.status import status as read_status
from tests.support import GENERAL, ROOT, episodes, rows, slow

TALLY = f"{ROOT}/tests/unruly.py:Tally"
HARDWARE = "Env.repeatable=False"


@pytest.fixture
def train(tmp_path, caplog):
    """Gives the status, with the env's own count as `calls` and the announced one as `most`."""
    (tmp_path / "trainer").write_text(str(os.getpid()))
    caplog.set_level(logging.INFO, "simple_rl")

    def train(steps, *bindings, run="run", fails=(), **kwargs):
        caplog.clear()
        lines = ["Eval.episodes=None", f"Env.kwargs={kwargs | {'notes': str(tmp_path)}}", *bindings]
        try:
            simple_rl.train(GENERAL, tmp_path / run, bindings=lines, env=TALLY, steps=steps)
        except fails:
            pass
        else:
            assert not fails
        status = read_status(RunDirectory(tmp_path / run))
        most = int(re.search(r"at most (\d+) real steps", caplog.text)[1])
        calls = (tmp_path / "steps").stat().st_size
        assert status["real_steps"] + status["eval_steps"] + status["repeated_steps"] == calls
        assert calls <= most
        return status | {"calls": calls, "most": most}

    return train


@pytest.mark.parametrize(
    ("length", "bindings", "training", "evaluation", "scored"),
    [
        (10**6, [], 80, 80, 1),  # One episode, cut at N.
        (30, [], 80, 30, 1),  # One episode, though it is more than N / 4.
        (6, [], 80, 18, 3),
        (4, [], 80, 20, 3),  # And two of random actions.
        (30, ["Eval.episodes=2"], 80, 120, 2),
        slow(10**6, [HARDWARE], 64, 16, 1),
        (4, [HARDWARE, "Eval.episodes=9"], 64, 16, 4),
    ],
)
def test_evaluation_keeps_to_its_share(
    train, tmp_path, length, bindings, training, evaluation, scored
):
    status = train(80, "Eval.max_steps=100", *bindings, length=length)
    assert (status["real_steps"], status["eval_steps"]) == (training, evaluation)
    assert status["most"] <= (80 if HARDWARE in bindings else 480 if bindings else 160)
    assert rows(tmp_path / "run", "eval")[-1]["episodes"] == scored


def test_evaluating_replays_nothing_and_changes_no_episode(train, tmp_path):
    often = "Eval.every=1", "Eval.episodes=1", "Eval.max_steps=5"
    assert train(80, *often)["repeated_steps"] == 0
    assert len(rows(tmp_path / "run", "eval")) == 4
    assert [each.steps for each in episodes(tmp_path / "run")] == [80]
    (tmp_path / "steps").unlink()
    assert train(80, *often, "Env.in_process=True", run="alone")["repeated_steps"] == 0
    assert [each.steps for each in episodes(tmp_path / "alone")] == [20] * 4


@pytest.mark.slow
def test_earlier_evaluations_leave_room_for_the_last(train, tmp_path):
    status = train(160, "Eval.every=1", length=5)
    taken = rows(tmp_path / "run", "eval")
    assert status["eval_steps"] == 40
    assert len(taken) > 2
    assert taken[-1]["steps"] >= 20


@pytest.mark.parametrize(("at", "kept", "scored"), [slow(7, 7, 0), (33, 33, 0), (49, 40, 9)])
def test_a_stop_keeps_the_steps_in_flight_and_leaves_no_trace(train, tmp_path, at, kept, scored):
    stopping = {"at": at, "number": int(signal.SIGTERM)}
    status = train(40, fails=simple_rl.Interrupted, **stopping)
    assert (status["real_steps"], status["eval_steps"], status["calls"]) == (kept, scored, at)
    assert sum(each.steps for each in episodes(tmp_path / "run")) == kept
    assert train(40, **stopping)["repeated_steps"] == (scored or kept)
    (tmp_path / "steps").unlink()
    train(40, run="whole")
    for name in ("episodes/stream-000.shard", "evaluations.shard"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert rows(tmp_path / "run")[-1]["return"] == rows(tmp_path / "whole")[-1]["return"]


@pytest.mark.parametrize("at", [slow(13), 36])
def test_hardware_repeats_nothing_and_keeps_its_budget_across_a_stop(train, at):
    stopping = {"at": at, "number": int(signal.SIGTERM)}
    train(40, HARDWARE, fails=simple_rl.Interrupted, **stopping)
    status = train(40, HARDWARE, **stopping)
    assert (status["state"], status["repeated_steps"], status["calls"]) == ("finished", 0, 40)


def test_the_steps_before_a_bad_value_are_kept(train, tmp_path):
    status = train(40, fails=simple_rl.Error, at=30)
    assert (status["real_steps"], status["repeated_steps"]) == (29, 1)
    assert train(40, at=30)["repeated_steps"] == 1
    assert [each.steps for each in episodes(tmp_path / "run")] == [29, 11]
