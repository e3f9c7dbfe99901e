"""Runs that start from the user's controller, or from demonstrations."""

import shutil

import numpy as np
import pytest

import simple_rl
from scripts.sameness import differences
from simple_rl.analysis.scoring import evaluate
from simple_rl.api import collect
from simple_rl.report.page import write_report
from simple_rl.storage import trees
from tests import plants
from tests.support import GENERAL, PLANT, PLANTS, rows, settings_of, train_at_full_speed

OVEN, SLUGGISH = f"{PLANTS}:Oven", f"{PLANTS}:Sluggish"


def train(run, *bindings, config=PLANT, env=OVEN, baseline=SLUGGISH, steps=1000, **options):
    return simple_rl.train(config, run, 0, bindings, env, steps=steps, baseline=baseline, **options)


@pytest.fixture(scope="module")
def beaten(tmp_path_factory):
    run, findings = tmp_path_factory.mktemp("beaten") / "run", []
    return run, train(run, "Env.track={0: 1}", on_finding=findings.append), findings


def test_a_poor_baseline_is_beaten_by_a_policy_that_stands_alone(beaten, tmp_path):
    run, status, findings = beaten
    assert status["verdict"] == "better"
    assert status["real_steps"] + status["eval_steps"] <= 1000
    [evaluated] = rows(run, "eval")
    assert evaluated["baseline_return"] < 1.5 * evaluate(run)["mean_return"] < 0
    assert "beats the baseline" in findings[0]
    assert "While it learned" in findings[1]
    write_report([run], tmp_path / "report.html")
    assert "info/fuel" in (tmp_path / "report.html").read_text()


def test_no_action_strays_further_from_the_baseline_than_was_earned(beaten):
    collected = rows(beaten[0], "collect")
    freedoms = [row.get("freedom", 0) for row in collected]
    assert list(dict.fromkeys(freedoms))[:2] == [0, 1 / 8]
    assert max(freedoms) == 1
    for episode in simple_rl.load_episodes(beaten[0]):
        (baseline := plants.Sluggish()).reset()
        own = np.array([baseline(x) for x in episode.observations[:-1]])
        allowed = 10 * sum(episode.flags.get(name, 0) for name in ("freedom", "test_signal"))
        assert (abs(episode.actions[:, 0] - own) <= allowed + 1e-5).all()


def test_it_starts_from_where_the_actuator_stands(beaten):
    policy = simple_rl.load_policy(beaten[0])
    for standing in 4.0, 5.0:  # The second is the middle of the range.
        policy.reset(action=[standing])
        assert policy([standing, standing]) == pytest.approx(standing, abs=0.2)


def test_a_stop_in_mid_episode_leaves_no_trace(beaten, tmp_path):
    for stop in 0, 4, None:
        train(tmp_path, "Env.track={0: 1}", callback=lambda epoch, _, stop=stop: epoch == stop)
    assert not differences(tmp_path, beaten[0])


@pytest.mark.slow
def test_an_earlier_run_brings_its_settings_and_its_weights(beaten, tmp_path):
    idle = "world_model/Trainer.first_steps=0", "Baseline.epochs=99", "Backprop.iterations=1"
    lines = *idle, "Env.kwargs={'gain': 0.9}", "Baseline.test_signal=0", "SimPLe.n_epochs=1"
    train(tmp_path, *lines, config=(), baseline=beaten[0], steps=None)
    ours, theirs = (
        trees.under("model/weights/", simple_rl.Checkpoints(x / "checkpoints").newest().arrays)
        for x in (tmp_path, beaten[0])
    )
    np.testing.assert_equal(ours, theirs)
    first, policy = simple_rl.load_episodes(tmp_path)[0], simple_rl.load_policy(beaten[0])
    np.testing.assert_allclose(first.actions, [policy(x) for x in first.observations[:-1]], 1e-4)


def test_a_baseline_that_is_not_beaten_is_kept(tmp_path):
    findings = []
    status = train(tmp_path, "Env.track={0: 1}", baseline=plants.sound, on_finding=findings.append)
    assert status["verdict"] != "better"
    assert findings[0].startswith("Keep the baseline.")
    with pytest.raises(simple_rl.UsageError, match="came from Python"):
        train(tmp_path, config=(), baseline=None, steps=2000)


def test_after_a_trip_the_baseline_has_the_rest_of_the_epoch(tmp_path):
    lines = "Env.track={0: 1}", "Baseline.epochs=9", "SimPLe.n_epochs=1", "Baseline.test_signal=0.1"
    train(tmp_path, *lines, env=f"{PLANTS}:Touchy", steps=None)
    episodes = simple_rl.load_episodes(tmp_path)
    [tripped] = [n for n, x in enumerate(episodes) if x.terminated]
    assert tripped < 5 < 20 < len(episodes)
    assert not any(np.any(x.flags.get("test_signal", 0)) for x in episodes[tripped + 1 :])


def test_the_baselines_own_trips_are_not_held_against_a_candidate(tmp_path):
    train(tmp_path, "Env.track={0: 1}", env=f"{PLANTS}:Balky")
    tripped = [x for x in simple_rl.load_episodes(tmp_path) if x.terminated]
    assert len(tripped) > 3
    assert max(row.get("freedom", 0) for row in rows(tmp_path, "collect")) == 1


@pytest.mark.slow
def test_discrete_actions_with_a_mask(tmp_path):
    small = "Env.kwargs={}", "Cloning.steps=50", "Baseline.epochs=1", "SimPLe.n_epochs=2"
    env, baseline = f"{PLANTS}:Switched", f"{PLANTS}:thermostat"
    train(tmp_path, *small, config=GENERAL, env=env, baseline=baseline, steps=None)
    first = simple_rl.load_episodes(tmp_path)[0]
    own = [plants.thermostat(x) for x in first.observations[:-1]]
    assert ((first.actions == own) | (first.actions == np.roll(first.actions, 1))).all()
    assert len(rows(tmp_path, "screening")) == 2


@pytest.mark.parametrize(
    ("baseline", "error"),
    [
        (f"{PLANTS}:Slugish", "did you mean Sluggish"),
        ("missing.safetensors", "there is no policy at"),
        (lambda observation: [1, 2], "the controller's action is bad in episode 0"),
        (lambda observation: [np.nan], "values must be finite"),
        (lambda observation: observation[5], "(?s)the controller raised.*IndexError"),
    ],
)
def test_a_faulty_baseline_is_named_before_anything_moves(tmp_path, baseline, error):
    with pytest.raises(simple_rl.Error, match=error):
        traced = f"Env.kwargs={{'trace': '{tmp_path}/trace'}}"
        train(tmp_path / "run", traced, "Env.track={0: 1}", baseline=baseline)
    assert not plants.calls(tmp_path / "trace", "step")


def test_an_edited_baseline_is_a_change(tmp_path):
    copy = shutil.copy(PLANTS, tmp_path / "mine.py")
    lines = "Env.track={0: 1}", "Baseline.epochs=9"
    train(tmp_path / "run", *lines, baseline=f"{copy}:sound", callback=lambda *_: True)
    copy.write_text(copy.read_text().replace("1.5 *", "2.5 *"))
    with pytest.raises(simple_rl.UsageError, match="the baseline has changed"):
        train(tmp_path / "run", *lines, baseline=f"{copy}:sound")


def test_the_spaces_choose_the_preset():
    for env, model in (OVEN, "NARX"), (f"{PLANTS}:Switched", "Ensemble"):
        settings = settings_of(f"Baseline.controller={SLUGGISH!r}", env=env)
        assert type(settings.model).__name__ == model
        assert settings.model.held_out_members and settings.cloning.steps


@pytest.mark.slow
def test_with_demonstrations_the_first_steps_imitate_them(tmp_path):
    collect(OVEN, 200, tmp_path / "shown", policy=f"{PLANTS}:sound")
    shown = simple_rl.load_episodes(tmp_path / "shown")
    expected = np.clip([plants.sound(x) for x in shown[0].observations[:-1]], 0, 10)
    np.testing.assert_allclose(shown[0].actions, expected, rtol=1e-6)
    lines = f"SimPLe.initial_episodes='{tmp_path}/shown'", "Env.kwargs={}", "SimPLe.model=None"
    simple_rl.train(GENERAL, tmp_path / "run", 0, [*lines, "SimPLe.n_epochs=1"], OVEN)
    assert rows(tmp_path / "run", "collect")[0]["return"] > -15  # Random actions get -30.


@pytest.mark.slow
def test_the_default_beats_a_poor_baseline_with_no_hint(tmp_path):
    train_at_full_speed(tmp_path, f"--env={OVEN}", f"--baseline={SLUGGISH}", "--steps=2000")
    assert simple_rl.load_policy(tmp_path).verdict == "better"
    assert evaluate(tmp_path)["mean_return"] > -3
