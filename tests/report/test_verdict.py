from unittest import mock

import gymnasium
import numpy as np
import pytest

from simple_rl.analysis.comparison import Score
from simple_rl.analysis.diagnostics import dreams, forecasts, trend
from simple_rl.analysis.evidence import Evidence
from simple_rl.analysis.off_policy import Estimate
from simple_rl.analysis.verdict import judge, measured, verdict
from simple_rl.storage.directory import RunDirectory
from tests.support import GENERAL, episodes, train_tiny


def whole(*returns):
    return [Score(x, 100) for x in returns]


def steady(reward, length, terminated=False, cut=False):
    return Score(reward * length, length, cut, terminated, np.full(length, reward))


def said(evidence):
    return " ".join(finding.text for finding in verdict(evidence, None))


def history(dreamed, collected, cut=0):
    collect = {"mode": "collect", "steps": 250, "episodes": 1, "steps_in_cut_episodes": cut}
    return [
        *({"mode": "policy", "epoch": n, "dreamed_return": x} for n, x in enumerate(dreamed)),
        *(collect | {"epoch": n, "return": x} for n, x in enumerate(collected)),
    ]


@pytest.mark.parametrize(
    ("dreamed", "collected", "expected"),
    [
        ([100, 400, 500], [20, 90, 110, 100], "overrates"),
        ([-900, -150, -130], [-1200, -1000, -1100, -1150], "overrates"),
        ([0, 389, -1112], [-232, -180, -250, -211], "overrates"),
        ([100, 300, 500], [20, 90, 320, 480], "agree"),
        ([500, 300, 400, 500], [20, 30, 320, 390, 500], "agree"),
        ([20, 30, 40], [20, 400, 500, 500], "underrates"),
    ],
)
def test_dreams_beside_real_returns(dreamed, collected, expected):
    [finding] = dreams(Evidence(history(dreamed, collected), {}))
    assert expected in finding.text
    assert finding.troubling == (expected == "overrates")


def test_an_epoch_too_short_for_a_good_episode_is_no_evidence_of_exploiting():
    rows = [
        *history([440, 480, 490], [20, 120, 120], cut=130),
        {"mode": "eval", "epoch": 2, "return": 500},
    ]
    assert "agree" in dreams(Evidence(rows, {}))[0].text


def test_clipped_dreams_are_never_set_beside_unclipped_returns():
    assert not dreams(Evidence(history([1, 2], [90, 99]), {}, clipped=True))


def test_a_cut_evaluation_is_never_set_beside_whole_dreams():
    rows = [*history([500], []), {"mode": "eval", "epoch": 0, "return": 100}]
    assert dreams(Evidence(rows, {}))[0].kind == "exploited"
    assert not dreams(Evidence(rows, {}, capped={0}))


@pytest.mark.parametrize(("model", "troubling"), [([0.1, 0.3, 0.5], False), ([1, 2, 3], True)])
def test_the_model_is_set_beside_nothing_changes(model, troubling):
    [finding] = forecasts({"numbers": (np.array(model), np.array([1, 2, 3]))})
    assert f"{model[0]} after 1 step (if nothing changed: 1)" in finding.text
    assert f"{model[2]} after 3 steps (if nothing changed: 3)" in finding.text
    assert finding.troubling == ("no better" in finding.text) == troubling


@pytest.mark.parametrize(
    ("evaluated", "random", "outcome"),
    [
        (np.linspace(-8, -1.4, 10), [-20, -31, -45, -186, -400], "better"),
        ([500] * 10, [20, 35, 14], "better"),
        ([-211, -150, -300, -190], [-232, -120, -380, -200], "not shown"),
        ([0] * 10, [0] * 9, "not shown"),
        ([500] * 10, [20], "not shown"),
        ([500] * 10, [], "not shown"),
        ([9, 10, 9], [20, 35, 14, 22], "worse"),
        ([], [20, 30], None),
    ],
)
def test_the_policy_beside_random_actions(evaluated, random, outcome):
    finding = measured(Evidence([], {}, whole(*evaluated), whole(*random)))
    assert (finding.outcome, finding.troubling) == (outcome, outcome != "better")


def test_too_few_episodes_are_called_that_and_keep_their_figures():
    evaluated, random = [Score(-5, 200, cut=True)], [steady(-2, 250, cut=True)]
    text = said(Evidence([], {"training": 500}, evaluated, random))
    assert "too few episodes for any test" in text
    assert "first 200 steps it scores -5 over 1 episode, and they -400 over 1 episode." in text
    assert "Eval.random_episodes" in text

    evaluated = [Score(-5, 500, cut=True)]
    text = said(Evidence([], {"training": 500}, evaluated, random, repeatable=False))
    assert "it earned -0.01 a step over 500 steps, and they -2 a step over 250 steps" in text
    assert "Next" not in text


def test_a_motor_that_stops_tripping_has_not_got_worse():
    tripping, running = [steady(-1, 3, terminated=True)] * 8, [steady(-0.1, 200)] * 8
    collected = dict(enumerate([tripping, tripping, running, running]))
    evidence = Evidence(
        [], {"training": 900}, [Score(-20, 200, False, False)] * 5, tripping, collected
    )
    text = said(evidence)
    assert measured(evidence).outcome == "not shown"
    assert "200 steps (0 of 5 terminated), and theirs 3 steps (8 of 8 terminated)" in text
    assert "-0.1 against -1, so the reward pays for ending early" in text
    assert "make the reward charge for it" in text
    assert "worse" not in text


def test_taking_longer_to_reach_a_goal_is_worse():
    quick = [steady(-0.1, 30, terminated=True)] * 5
    slow = [Score(-0.1 * 200 + 1e-9, 200, False, False)] * 5
    assert measured(Evidence([], {}, slow, quick)).outcome == "worse"


@pytest.mark.parametrize(
    ("scores", "advised"),
    [
        ([steady(0, 9, terminated=True)] * 2, True),
        ([steady(-1, 200)] * 2, True),
        ([steady(1, 9, terminated=True)] * 2, False),
        ([steady(-1, 200), steady(-2, 200)], False),
    ],
)
def test_advice_on_the_reward_only_where_no_step_showed_anything(scores, advised):
    evidence = Evidence([], {"training": 400}, scores, scores, {0: scores})
    assert ("shape the reward" in said(evidence)) == advised


@pytest.mark.parametrize(
    ("means", "evaluated", "kind"),
    [
        ([10, 50, 100, 200], 210, "improving"),
        ([10, 200, 200, 200], 200, "level"),
        ([10, 200, 200, 60], 60, "worse"),
        ([10, 100, 200, 300], 90, "worse"),
    ],
)
def test_the_trend(means, evaluated, kind):
    *collected, evaluated = (whole(x - 5, x, x + 5) for x in [*means, evaluated])
    evidence = Evidence(
        [], {"training": 4000}, evaluated, whole(1, 2, 3), dict(enumerate(collected))
    )
    assert trend(evidence).kind == kind
    assert ("--steps 8000" in said(evidence)) == (kind != "level")


def test_a_cut_evaluation_is_no_decline():
    collected = {epoch: [steady(1, 500)] * 4 for epoch in range(4)}
    assert trend(Evidence([], {}, [Score(100, 100, cut=True)] * 4, (), collected)).kind == "level"


def test_the_reference_is_only_the_steps_that_were_random(tmp_path):
    bindings = "SimPLe.model=None", "Eval.random_episodes=0", "Eval.episodes=1", "Eval.max_steps=10"
    train_tiny(tmp_path, *bindings, config=[GENERAL])
    rewards = episodes(tmp_path)[0].arrays["rewards"]  # 50 steps, of which epoch 0 took 20.
    evidence = Evidence.read(RunDirectory(tmp_path))
    assert [(x.length, x.cut) for x in evidence.reference] == [(20, True)]
    assert evidence.collected[2][0].total == pytest.approx(rewards.sum())
    assert (
        f"and they {rewards[:10].sum():.4g} over 1 episode" in judge(RunDirectory(tmp_path))[0].text
    )
    assert judge(RunDirectory(tmp_path), briefly=True)[0].outcome == "not shown"


class Decline(gymnasium.Env):
    """Pays less in each episode that it has seen, whatever is done."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        Decline.count += 1
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), -Decline.count, True, False, {}


@pytest.mark.parametrize(("count", "outcome"), [(3, "worse"), (0, None)])
def test_the_outcome_of_a_run(tmp_path, count, outcome):
    bindings = "SimPLe.model=None", "SimPLe.n_epochs=1", "Env.in_process=True"
    train_tiny(tmp_path, *bindings, f"Eval.episodes={count}", env=Decline)
    assert (
        judge(RunDirectory(tmp_path), briefly=True)[0].outcome
        == judge(RunDirectory(tmp_path))[0].outcome
        == outcome
    )


def test_the_outcome_loads_no_model_and_the_findings_measure_it(finished_run, monkeypatch):
    assert "if nothing changed" in judge(RunDirectory(finished_run))[2].text
    monkeypatch.delattr("simple_rl.analysis.evidence.TrainedModel")
    assert judge(RunDirectory(finished_run), briefly=True)[0].outcome


AHEAD = Estimate(-2, -1, -1.5, 0, None, {}, {})


@pytest.mark.parametrize(
    ("doubts", "has_policy", "estimate", "outcome"),
    [
        ([], True, AHEAD, "better"),
        ([], True, AHEAD._replace(low=-2.1), "not shown"),
        ([], True, AHEAD._replace(passed={"pressure": (0.2, 0)}), "not shown"),
        ([], True, AHEAD._replace(outside={"vent": (0.6, 0, 1)}), "not shown"),
        ([], True, AHEAD._replace(cloned=-1.1), "not shown"),
        ([], True, AHEAD._replace(cloned=-1.9), "better"),
        ([], True, None, "not shown"),
        ([], True, Estimate(-2, -4, -5, -3, None, {}, {}), "worse"),
        (["'vent' never moves"], True, AHEAD, "unsupported"),
        (["'vent' never moves"], False, None, None),
    ],
)
def test_the_outcome_for_a_log(monkeypatch, doubts, has_policy, estimate, outcome):
    monkeypatch.setattr("simple_rl.analysis.verdict.doubts", lambda _: doubts)
    checks = mock.Mock(validation=None, estimate=estimate)
    evidence = Evidence([], {}, log={"with_env": False}, has_policy=has_policy)
    assert verdict(evidence, checks)[0].outcome == outcome
