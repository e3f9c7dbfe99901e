"""A program written against a release keeps working. `examples/` has that release's, unedited."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import simple_rl
from tests.released.surface import surface
from tests.support import TINY, rows

HERE = Path(__file__).parent
EXAMPLES = HERE / "examples"
BRIEF = [
    *("world_model/Trainer.first_steps=2", "world_model/Trainer.steps=2", "Dreams.iterations=1"),
    *("Dreams.count=4", "Dreams.horizon=2", "SimPLe.real_steps_per_epoch=20", "Eval.episodes=1"),
]


def test_nothing_public_has_gone_or_changed(finished_run):
    released = (HERE / "surface.txt").read_text().splitlines()
    assert len(released) > 900
    assert sorted({*released} - {*surface(finished_run)}) == []


def test_the_examples_in_python(finished_run, tmp_path, monkeypatch):
    def ran(name, **given):
        return runpy.run_path(str(EXAMPLES / f"{name}.snippet"), {"simple_rl": simple_rl, **given})

    shutil.copytree(finished_run, tmp_path / "runs" / "cartpole-0")
    monkeypatch.chdir(tmp_path)
    assert ran("trainer")["weights"]["slope"] == pytest.approx(3, abs=0.01)
    skips = [ran("restarter", weights=np.ones(2))["restarter"].should_skip for _ in range(2)]
    assert skips == [False, True]
    assert ran("policy")["terminated"]
    assert ran("world")["observation"].shape == (4,)


@pytest.mark.parametrize(
    ("files", "env"),
    [(["extension"], "Pendulum-v1"), (["tank"], None), (["longer", "adamw"], None)],
    ids=["extension", "tank", "optimiser"],
)
def test_the_examples_in_gin(tmp_path, files, env):
    configs = [EXAMPLES / f"{name}.gin" for name in files]
    status = simple_rl.train(configs, tmp_path, 0, [*BRIEF, "SimPLe.n_epochs=1"], env)
    assert status["state"] == "finished"
    assert [row["mode"] for row in rows(tmp_path)] == ["collect", "world_model", "policy", "eval"]


def test_the_search_example(tmp_path):
    search = runpy.run_path(str(EXAMPLES / "search.py"))["search"]
    study = search(1, tmp_path, [f"include {TINY!r}", "PPO.discount=0.99"])
    assert len(study.best_trial.intermediate_values) == 2
