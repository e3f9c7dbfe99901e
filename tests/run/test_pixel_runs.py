"""Whole runs on images, and every command that reads one."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

import simple_rl
from scripts.sameness import differences
from simple_rl.analysis.scoring import evaluate
from simple_rl.api import collect
from simple_rl.envs.pool import PoolCache
from simple_rl.report.dream import write_dream
from simple_rl.report.page import write_report
from simple_rl.run.opening import opened
from simple_rl.run.request import requested
from tests import probes
from tests.support import (
    PROBES,
    crash_sites,
    episodes,
    rows,
    settings_of,
    train_at_full_speed,
    train_tiny,
)

CATCH = f"{PROBES}:Catch"
FEW_STEPS = [
    *("SimPLe.n_epochs=2", "SimPLe.real_steps_per_epoch=24", "Eval.episodes=1", "Eval.max_steps=5"),
    *("world_model/Trainer.first_steps=2", "world_model/Trainer.steps=2"),
    *("world_model/Trainer.batch_size=2", "world_model/Trainer.held_out_batches=1"),
    *("world_model/HeldOut.block=1", "Dreams.iterations=1", "Dreams.count=2", "Dreams.horizon=3"),
]
NARROW_VIDEO = [
    *("Video.width=3", "Video.levels=2", "Video.bits=8", "Video.steps=1", "Video.ramp_steps=3"),
    *("Images.size=(14, 10)", "ConvolutionalPolicy.buckets=8", "ConvolutionalPolicy.threshold=0.5"),
]


@pytest.mark.parametrize(
    ("env", "preset"),
    [(CATCH, "pixels"), ("ALE/Pong-v5", "arcade"), ("MinAtar/Freeway-v1", "small_arcade")],
)
def test_the_env_alone_picks_the_preset(env, preset):
    for binding in ("Images.size=20", "SimPLe.model=@Branching()"):
        picked, named = (settings_of(binding, config=x, env=env) for x in ([], [preset]))
        assert repr(picked) == repr(named)
    with pytest.raises(simple_rl.UsageError, match=r"has no effect.*the preset .*images"):
        settings_of("ConvolutionalPolicy.width=8", env=env)


@pytest.mark.slow
def test_the_default_learns_to_catch_with_discrete_actions(tmp_path):
    train_at_full_speed(tmp_path, f"--env={CATCH}", "--steps=2000")
    assert evaluate(tmp_path, episodes=30)["mean_return"] > 0.8


@pytest.mark.slow
def test_catching_is_learned_in_dreams_of_pixels(tmp_path):
    shorter = "SimPLe.n_epochs=1", "world_model/Trainer.first_steps=400", "Dreams.horizon=8"
    train_at_full_speed(
        tmp_path, "--config=images", f"--env={CATCH}", *(f"--set={x}" for x in shorter)
    )
    assert rows(tmp_path, "collect")[0]["return"] < 0.3
    assert evaluate(tmp_path, episodes=30)["mean_return"] > 0.8
    world = simple_rl.load_world(tmp_path)
    check_env(world, skip_render_check=True)
    real, (start, _) = probes.Catch(), world.reset(seed=0)
    real.reset()
    real.column = start[0, 0].argmax() // 4
    assert world.step(0)[0] == pytest.approx(real.step(0)[0], abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "env", "bindings"),
    [("minatar", "MinAtar/Breakout-v1", []), ("atari", "ALE/Boxing-v5", NARROW_VIDEO)],
    ids=["minatar", "atari"],
)
def test_a_game_resumes_exactly_and_can_be_looked_at(tmp_path, monkeypatch, preset, env, bindings):
    options, run = {"config": [preset], "env": env}, tmp_path / "run"
    monkeypatch.setattr("simple_rl.run.policy_training.LONGEST_DREAM", 5)
    for site in crash_sites(monkeypatch, run, *FEW_STEPS, *bindings, **options)[8::11]:
        train_tiny(site, *FEW_STEPS, *bindings, **options)
        assert not differences(site, run), site
    write_dream(run, tmp_path / "dream.gif", episodes=1, steps=4)
    assert Image.open(tmp_path / "dream.gif").n_frames > 1
    write_report([run], tmp_path / "report.html")
    assert "No model error is shown" not in (tmp_path / "report.html").read_text()
    policy = simple_rl.load_policy(run)
    assert policy(policy.observation_space.sample()) in policy.action_space


def test_a_run_begins_by_saying_how_it_reads_the_images(tmp_path, caplog):
    caplog.set_level("INFO", "simple_rl")
    pools = PoolCache()
    with opened(*requested([], tmp_path, None, ["SimPLe.n_epochs=5"], CATCH, pools=pools), pools):
        assert caplog.messages[1:] == [
            "images of (3, 20, 20), with channels first, become frames of (20, 20, 3); "
            "the run's 5,000 steps will take 6 MB of memory"
        ]


def test_collected_images_are_stored_as_frames_and_can_be_trained_on(tmp_path):
    collect(CATCH, 40, tmp_path / "data", None, 0)
    frames = episodes(tmp_path / "data")[0].arrays["observations"]
    assert (frames.shape, frames.dtype) == ((5, 20, 20, 3), np.uint8)
    assert np.unique(frames).tolist() == [51, 255]
    bindings = f"SimPLe.initial_episodes={str(tmp_path / 'data')!r}", "SimPLe.n_epochs=1"
    idle = "world_model/Trainer.first_steps=0", "Dreams.iterations=0", "Cloning.steps=2"
    simple_rl.train("images", tmp_path / "run", bindings=[*FEW_STEPS, *bindings, *idle], env=CATCH)
    assert sum(each.steps for each in episodes(tmp_path / "run")) == 40 + 24
