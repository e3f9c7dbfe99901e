"""`tests/stored` has a run in each format that was ever released. Never write one of them anew."""

import json
import shutil

import pytest

import simple_rl
from simple_rl.pipeline.scoring import evaluate
from tests.support import ROOT, episodes, rows, train_tiny


@pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda x: x.name
)
def test_a_released_run_opens_whole_and_goes_on(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    assert evaluate(run, episodes=3)["returns"] == json.loads((run / "returns.json").read_text())
    assert simple_rl.load_world(run).reset(seed=0)[0].shape == (4,)
    status = train_tiny(run, "SimPLe.n_epochs=3", config=())
    assert status["real_steps"] == sum(each.steps for each in episodes(run)) == 216
    assert rows(run)[:8] == rows(stored)
