import numpy as np
import pytest

from simple_rl.data.episodes import EpisodeBatch
from simple_rl.data.hindsight import Hindsight
from simple_rl.data.replay import Replay
from simple_rl.data.split import HeldOut
from simple_rl.spaces.codec import Codecs
from tests.probes import Reach


def walk(steps=40):
    """Stands at 0, 1, 2 and so on, and never at its goal."""
    places = np.arange(steps + 1, dtype=np.float32)[:, None]
    arrays = {f"observations/{name}": places for name in ("observation", "achieved_goal")}
    arrays |= {"observations/desired_goal": np.full_like(places, -5), "actions": places[1:] / 99}
    return EpisodeBatch.one(arrays | {"rewards": np.full(steps, -1.0)}, False, True)


def judge(achieved, desired, ends=False):
    there = (achieved == desired)[:, 0]
    return there - 1.0, there & ends


@pytest.mark.parametrize("ends", [False, True])
def test_copies_aim_at_what_came_later_and_are_paid_by_the_envs_rule(ends):
    copies = list(Hindsight(lambda *x: judge(*x, ends), 3, 0)(walk()))
    assert ends or sum(copy.steps for copy in copies) == 3 * 40
    for copy in copies:
        places, goals = (
            copy.arrays[f"observations/{x}_goal"][:, 0] for x in ("achieved", "desired")
        )
        first = int(places[0])
        assert places.tolist() == list(range(first, first + copy.steps + 1))
        assert first < goals.min() == goals.max() <= 40
        assert (copy.arrays["rewards"] == (places[1:] == goals[1:]) - 1.0).all()
        assert copy.terminated == (ends and places[-1] == goals[0])
    assert any(copy.arrays["rewards"].max() == 0 for copy in copies)


@pytest.mark.parametrize(
    "wrong", [lambda *x: (judge(*x)[0] * 2, judge(*x)[1]), lambda *_: {}["cost"]]
)
def test_rules_that_do_not_explain_the_episode_are_not_used(wrong, caplog):
    hindsight = Hindsight(wrong, 3, 0)
    assert list(hindsight(walk())) == list(hindsight(walk())) == []
    assert caplog.text.count("not relabelled") == 1


def test_a_copy_of_a_held_out_step_is_held_out():
    replay = Replay(Codecs.of(Reach.observation_space, Reach.action_space), 80, HeldOut())
    replay.extend([walk(80)], relabel=Hindsight(judge, 2, 0))
    buffer = replay.buffer()
    held_out = buffer.table.observations[buffer.held_out.rows[: buffer.held_out.size], 0]
    assert sorted(held_out.tolist()) == sorted(list(range(56, 64)) * 3)
