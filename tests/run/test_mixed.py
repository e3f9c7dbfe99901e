"""Cameras together with sensors."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from PIL import Image

import simple_rl
from simple_rl.analysis.scoring import evaluate
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.analysis.validation import validate
from simple_rl.envs.pool import PoolCache
from simple_rl.report.dream import write_dream
from simple_rl.run.opening import opened
from simple_rl.run.request import requested
from tests import probes
from tests.support import PROBES, train_at_full_speed

SHORTER = [
    "Branching.patch=2",
    "SquashedPolicy.patch=2",
    "Branching.branches=2",
    "SimPLe.real_steps_per_epoch=250",
    "SimPLe.steps=3500",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed") / "run"
    train_at_full_speed(path, "--env", f"{PROBES}:SmoothCourier", *(f"--set={x}" for x in SHORTER))
    return path


@pytest.mark.slow
def test_a_task_that_needs_both_parts_is_learned(run):
    assert evaluate(run, episodes=40)["mean_return"] > 0.8


@pytest.mark.slow
def test_dreams_have_every_part(run, tmp_path):
    real = probes.SmoothCourier()
    real.reset()
    real.parcel, real.hand = 3, 2  # Away from the ring's seam, where a mean says little.
    start, moves = real.observe(), np.float32([[0.4], [0.4], [0.4], [0]])
    *_, (last, *_) = map(real.step, moves)
    past = {name: np.array([part]) for name, part in start.items()}
    forecast = simple_rl.load_model(run).predict(past, None, np.stack([moves, -moves / 4]))
    there, back = forecast.mean["hand"][:, -1, 0]
    assert there - back > 1.1  # They really end 2.25 apart, but so short a run learns it roughly.
    assert forecast.mean["step"][0].tolist() == [1, 2, 3, 4]
    assert forecast.mean["lamp"][0].mean((1, 2, 3)).tolist() == [1, 0, 1, 0]
    assert np.abs(forecast.mean["above"][0, -1] - last["above"]).max() < 60

    world = simple_rl.load_world(run)
    check_env(world, skip_render_check=True)
    curves = validate(TrainedModel(run)).curves
    assert [model.mean() < 0.7 * still.mean() for model, still in curves.values()] == [True, True]
    write_dream(run, tmp_path / "dream.png", episodes=1)
    assert Image.open(tmp_path / "dream.png").height > 2 * 160 + 4 * 100  # Films, then four plots.


def test_a_model_of_frames_alone_refuses_them_by_name(tmp_path):
    with pytest.raises(simple_rl.UsageError, match="Video cannot read images together"):
        simple_rl.train([], tmp_path / "run", 0, ["SimPLe.model=@Video()"], probes.Courier)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, np.inf, (32, 32)), spaces.Box(0, 255, (1024,), np.uint8)]
)
def test_no_picture_is_read_as_numbers_in_silence(tmp_path, caplog, space):
    class Pictured(probes.Coin):
        observation_space = space

    pools, lines = PoolCache(Pictured), ["SimPLe.n_epochs=1", "SimPLe.model=None"]
    with opened(*requested(["model_free"], tmp_path, None, lines, None, pools=pools), pools):
        assert "may be an image, but is read as 1,024 separate numbers" in caplog.text
