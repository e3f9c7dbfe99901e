"""What a release stored opens whole. `make_runs.py` says what the archives hold."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from simple_rl_cli.commands import program

import simple_rl
from tests.released.make_runs import CASES
from tests.support import ROOT, contents, episodes, rows

HERE = Path(__file__).parent


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(name):
        with tarfile.open(HERE / "archives" / f"{name}.tar.xz") as archive:
            archive.extractall(filter="data")

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(HERE / "examples")
    return unpack


def command(*arguments):
    result = CliRunner().invoke(program, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def learned(run):
    return simple_rl.Checkpoints(Path(run, "checkpoints")).newest().arrays


def distance(first, second):
    assert first.keys() == second.keys()
    return sum(((first[name] - second[name]).astype(float) ** 2).sum() for name in first) ** 0.5


@pytest.mark.parametrize("name", CASES)
def test_a_released_run_opens_whole(unpack, name):
    unpack(name)
    record, has_model = json.loads(Path("record.json").read_text()), "model-free" not in name
    finished, cut, before = Path("finished"), Path("cut"), contents(Path("finished"))
    assert json.loads(command("status", "finished", "--json")).items() >= record["status"].items()
    assert json.loads(command("status", "cut", "--json"))["state"] == "stopped"

    policy = simple_rl.load_policy(finished / "policy.safetensors")
    policy.reset(seed=0)
    for observation, action in record["acted"]:
        seen = np.array(observation, policy.observation_space.dtype)
        np.testing.assert_allclose(policy(seen), action, atol=1e-4)

    assert json.loads(command("evaluate", "finished", "--episodes=1", "--json"))["lengths"][0] > 0
    command("report", "finished", "cut", "--output=report.html")
    assert ("No model error is shown" not in Path("report.html").read_text()) == has_model
    for run in ("finished", "cut") if has_model else ():
        command("dream", run, "--episodes=1", "--steps=3", f"--output={run}.png")
        assert Path(f"{run}.png").read_bytes().startswith(b"\x89PNG")
    assert contents(finished) == before

    # Another processor rounds otherwise, so the resumed run need only come far nearer than it was.
    was = distance(learned(cut), learned(finished))
    kept = rows(cut) if (cut / "metrics.jsonl").exists() else []
    assert simple_rl.train(output_dir=cut)["local_steps"] == record["status"]["local_steps"]
    assert rows(cut)[: len(kept)] == kept
    assert distance(learned(cut), learned(finished)) < was / 10

    sources = ["SimPLe.initial_episodes='finished'", "SimPLe.n_epochs=1"]
    if has_model:
        sources += ["SimPLe.initial_model='finished'", "world_model/Trainer.first_steps=0"]
        sources += ["Dreams.iterations=0", "SimPLe.learn_from_real_steps=False"]
    simple_rl.train(finished / "config.gin", "heir", bindings=sources)
    inherited = episodes(finished)
    np.testing.assert_equal(episodes(Path("heir"))[: len(inherited)], inherited)
    ours, theirs = learned("heir"), learned(finished)
    model = [each for each in theirs if each.startswith("model/weights/")]
    assert bool(model) == has_model
    assert all((ours[each] == theirs[each]).all() for each in model)

    kept = rows(finished)
    assert simple_rl.train(output_dir=finished, bindings="SimPLe.n_epochs=3")["real_steps"] == 120
    assert rows(finished)[: len(kept)] == kept
    np.testing.assert_equal(episodes(finished)[: len(inherited)], inherited)


def test_a_released_recording_opens_whole(unpack):
    unpack("recording")
    before = episodes(Path("recording"))
    assert [each.steps for each in before] == [15, 15, 10]
    assert json.loads(command("status", "recording", "--json"))["state"] == "finished"
    same = "--env=Pendulum-v1", "--set=Env.kwargs={'max_episode_steps': 15}", "--steps=40"
    assert "finished" in command("collect", *same, "--output-dir=recording")
    command("report", "recording", "--output=report.html")
    cloning = ["SimPLe.initial_episodes='recording'", "SimPLe.model=None", "Cloning.steps=1"]
    offline = ["SimPLe.real_steps_per_epoch=0", "Eval.episodes=0"]
    simple_rl.train("pendulum", "heir", bindings=[*cloning, *offline])
    np.testing.assert_equal(episodes(Path("heir")), before)


def test_a_released_run_scores_as_it_did_and_goes_on(tmp_path):
    stored = ROOT / "tests" / "stored" / "version-1"
    run = shutil.copytree(stored, tmp_path / "run")
    scored = json.loads(command("evaluate", str(run), "--episodes=3", "--json"))
    assert scored["returns"] == json.loads((run / "returns.json").read_text())
    assert simple_rl.load_world(run).reset(seed=0)[0].shape == (4,)
    status = simple_rl.train(output_dir=run, bindings="SimPLe.n_epochs=3")
    assert status["real_steps"] == sum(each.steps for each in episodes(run)) == 216
    assert rows(run)[:8] == rows(stored)
