import os
import sys

import pytest
from PIL import Image

from simple_rl.core.errors import missing_extra
from simple_rl.envs import games
from tests.support import GENERAL, cli, train_tiny


@pytest.mark.parametrize(
    ("platform", "environment", "libraries", "rendering", "expected"),
    [
        ("linux", {}, ["EGL"], False, "disable"),
        ("linux", {}, ["EGL", "OSMesa"], True, "egl"),
        ("linux", {}, ["OSMesa"], True, "osmesa"),
        ("linux", {"MUJOCO_GL": "glfw"}, ["EGL"], False, "glfw"),
        ("linux", {"DISPLAY": ":0"}, [], False, None),
        ("darwin", {}, [], False, None),
    ],
)
def test_rendering_is_off_only_where_needed(
    monkeypatch, platform, environment, libraries, rendering, expected
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(os, "environ", environment)
        patch.setattr(games, "find_library", libraries.__contains__)
        games.choose_opengl(rendering)
    assert environment.get("MUJOCO_GL") == expected


@pytest.mark.slow
def test_a_video_of_deepmind_control_is_made_or_refused_in_plain_words(tmp_path):
    pytest.importorskip("dm_control")
    bindings = "Env.kwargs={}", "SimPLe.model=None", "Eval.episodes=0", "SimPLe.n_epochs=1"
    run, video = tmp_path / "run", tmp_path / "video.gif"
    train_tiny(run, *bindings, config=[GENERAL], env="dm_control/cartpole-swingup-v0")
    headless = {name: x for name, x in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")}

    def filmed(**more):
        options = "--episodes=1", "--max-steps=3", f"--video={video}"
        return cli("evaluate", run, *options, env=headless | more)

    for backend in ("disable", "unheard-of"):  # One fails at a frame, and one at the import.
        result = filmed(MUJOCO_GL=backend)
        assert (result.returncode, "Traceback" in result.stderr) == (2, False)
        assert f"cannot render with MUJOCO_GL={backend}" in result.stderr
    result = filmed()
    if "cannot render with MUJOCO_GL=disable" in result.stderr and not games.find_library("EGL"):
        pytest.skip("neither EGL nor OSMesa is installed")
    assert result.returncode == 0, result.stderr
    assert Image.open(video).size == (320, 240)


@pytest.mark.parametrize(
    ("extra", "packages"),
    [("dmc", "'dm-control>=1.0.10' 'shimmy>=2'"), ("render", "'gymnasium[classic-control]'")],
)
def test_a_missing_extra_names_its_packages(extra, packages):
    expected = f"this needs the extra '{extra}': run pip install {packages}"
    assert str(missing_extra("this", extra)) == expected
