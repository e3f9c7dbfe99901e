"""What a release stored opens whole. `make_runs.py` says what the archives hold."""

import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import simple_rl
from simple_rl.run.settings import stored, stored_codecs
from simple_rl.run.state import first_state
from simple_rl.storage.directory import RunDirectory
from tests.support import ROOT, command, contents, episodes, rows, slow

HERE = Path(__file__).parent
ARCHIVES = {f"{x.parent.name}/{x.name[:-7]}": x for x in sorted(HERE.glob("archives/*/*.tar.xz"))}
RUNS = [name for name in ARCHIVES if not name.endswith("recording")]
USUAL = "version-1/ensemble-mlp-ppo"


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(name):
        with tarfile.open(ARCHIVES[name]) as archive:
            archive.extractall(filter="data")

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(HERE)  # For the modules that the runs name.
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    return unpack


def learned(run):
    return simple_rl.Checkpoints(Path(run, "checkpoints")).newest().arrays


def member(space, value):
    if isinstance(value, dict):
        return {key: member(space[key], part) for key, part in value.items()}
    return np.array(value, space.dtype)


def leaves(value):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(value)])


def steps_of(run):
    return np.concatenate([each.arrays["rewards"] for each in episodes(run)]).tolist()


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_opens_whole(unpack, name):
    unpack(name)
    record, finished = json.loads(Path("record.json").read_text()), Path("finished")
    assert json.loads(command("status", "finished", "--json")).items() >= record["status"].items()
    assert json.loads(command("status", "cut", "--json"))["state"] == "stopped"

    policy = simple_rl.load_policy(finished / "policy.safetensors")
    policy.reset(seed=0)
    seen = [member(policy.observation_space, observation) for observation, _ in record["acted"]]
    actions = [policy(observation) for observation in seen]
    np.testing.assert_allclose(leaves(actions), leaves([x for _, x in record["acted"]]), atol=1e-4)
    if "forecast" in record and not name.endswith("pixels"):  # Frames are drawn at random.
        past = jax.tree.map(lambda x: x[None], seen[0])
        plan = jax.tree.map(lambda *steps: np.array([steps]), *actions[:3])
        forecast = simple_rl.load_model(finished).predict(past, None, plan).mean
        np.testing.assert_allclose(leaves(forecast), leaves(record["forecast"]), atol=1e-3)
    directory = RunDirectory(finished)
    state = first_state(stored(directory).settings, stored_codecs(directory))
    restored = simple_rl.Checkpoints(directory.checkpoints).restore(state)
    assert np.sort(leaves(restored)).tolist() == np.sort(leaves(learned(finished))).tolist()


@pytest.mark.parametrize("name", [x if x == USUAL else slow(x) for x in RUNS])
def test_a_released_run_serves_every_command_and_goes_on(unpack, name):
    unpack(name)
    record, has_model = json.loads(Path("record.json").read_text()), "model-free" not in name
    finished, cut, before = Path("finished"), Path("cut"), contents(Path("finished"))
    command("report", "finished", "cut", "--output=report.html")
    assert ("No model error is shown" not in Path("report.html").read_text()) == has_model
    command("export", "finished", "--output=policy.c", "--force")
    assert "int policy_act(" in Path("policy.c").read_text()
    if not name.endswith("log"):
        assert json.loads(command("evaluate", "finished", "--episodes=1", "--json"))["lengths"][0]
    if has_model:
        command("dream", "cut", "--episodes=1", "--steps=3", "--output=dream.png")
        assert Path("dream.png").read_bytes().startswith(b"\x89PNG")
    assert contents(finished) == before

    kept = rows(cut) if (cut / "metrics.jsonl").exists() else []
    status = simple_rl.train(output_dir=cut)
    assert (status["state"], status["real_steps"]) == ("finished", record["status"]["real_steps"])
    assert rows(cut)[: len(kept)] == kept
    assert len(steps_of(cut)) == len(steps_of(finished))

    kept, weights, inherited = rows(finished), learned(finished), steps_of(finished)
    epochs = 5 if name.endswith("hardware") else 3  # It waits for a learner only if far behind.
    status = simple_rl.train(output_dir=finished, bindings=f"SimPLe.n_epochs={epochs}")
    assert (status["epoch"], status["real_steps"]) == (epochs, 40 * epochs * ("log" not in name))
    assert rows(finished)[: len(kept)] == kept
    assert not np.array_equal(leaves(learned(finished)), leaves(weights))
    assert len(steps_of(finished)) == len(inherited) + max(status["real_steps"] - 80, 0)


@pytest.mark.parametrize("name", [USUAL, slow("version-2/pixels")])
def test_a_released_run_starts_another(unpack, name):
    unpack(name)
    sources = ["SimPLe.initial_episodes='finished'", "SimPLe.initial_model='finished'"]
    sources += ["SimPLe.n_epochs=1", "world_model/Trainer.first_steps=0"]
    simple_rl.train("finished/config.gin", "heir", bindings=sources)
    inherited = episodes(Path("finished"))
    for copy, episode in zip(episodes(Path("heir")), inherited, strict=False):
        assert len(copy.arrays.pop("held_out")) == episode.steps
        np.testing.assert_equal(copy, episode)
    ours, theirs = (
        {name: x for name, x in learned(run).items() if name.startswith("model/weights/")}
        for run in ("heir", "finished")
    )
    assert np.sort(leaves(ours)).tolist() == np.sort(leaves(theirs)).tolist()


@pytest.mark.slow
def test_a_released_run_is_judged_before_it_is_exported(unpack, monkeypatch):
    unpack("version-2/log")
    monkeypatch.setattr("simple_rl.api.REJECTED", {"not shown": "which this run's is"})
    for source in ("finished", "finished/policy.safetensors"):
        with pytest.raises(simple_rl.UsageError, match="which this run's is"):
            command("export", source, "--output=policy.c")


def test_a_released_recording_opens_whole(unpack):
    unpack("version-1/recording")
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
