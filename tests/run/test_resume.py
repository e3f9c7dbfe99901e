"""A run killed anywhere ends with the same bytes as one that never was."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import simple_rl
from scripts.sameness import differences
from simple_rl.core.signals import stop
from simple_rl.storage import files
from simple_rl.storage.shards import Shard
from tests import probes
from tests.support import TINY, contents, crash_sites, episodes, rows, slow, train_tiny, unjudged


@pytest.mark.parametrize("stride", [23, slow(1)])
def test_a_crash_at_each_write_point(finished_run, tmp_path, monkeypatch, stride):
    sites = crash_sites(monkeypatch, tmp_path / "run")
    assert len(sites) > 8 * 5  # Each of the eight modes writes at five points or more.
    for site in [tmp_path / "run", *sites[::stride]]:
        train_tiny(site)
        assert not differences(site, finished_run), site
        assert not list(site.rglob("*.partial"))


SERIALIZED_DQN = [
    *("SimPLe.model=@Serialized()", "SimPLe.policy=@TransformerPolicy()", "SimPLe.learner=@DQN()"),
    *("Transformer.width=8", "Transformer.depth=1", "Transformer.vocabulary=4"),
    *("SimPLe.share_trunk=True", "DQN.target_period=2", "SimPLe.reward_classes=@RewardClasses()"),
]
CLONED_REINFORCE = [
    *("SimPLe.learner=@REINFORCE()", "SimPLe.model_free_epochs=1", "Cloning.steps=3"),
    *(
        "SimPLe.initial_episodes={source!r}",
        "SimPLe.initial_share=0.5",
        "SimPLe.final_epoch_decay=True",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("bindings", [SERIALIZED_DQN, CLONED_REINFORCE], ids=["dqn", "reinforce"])
def test_crashes_with_each_other_model_and_learner(bindings, finished_run, tmp_path, monkeypatch):
    bindings = [line.format(source=str(finished_run)) for line in bindings]
    train_tiny(tmp_path / "whole", *bindings)
    for site in crash_sites(monkeypatch, tmp_path / "run", *bindings)[::5]:
        train_tiny(site, *bindings)
        assert not differences(site, tmp_path / "whole"), site


class Counter:
    """A hook for `Watched` that counts the env's steps, and calls `then` at one of them."""

    def __init__(self, at=None, then=None):
        self.steps, self.at, self.then = 0, at, then

    def __call__(self, result):
        self.steps += 1
        if self.steps == self.at:
            self.then()
        return result

    def train(self, run, *bindings):
        return train_tiny(run, *bindings, env=lambda: probes.Watched(self))


def signal():
    stop.request()


def test_only_the_episode_in_flight_is_taken_again(tmp_path):
    whole = Counter()
    whole.train(tmp_path / "whole")
    first_episode, evaluation = (
        episodes(tmp_path / "whole")[0].steps,
        rows(tmp_path / "whole", "eval")[0],
    )
    for at, wasted in [(first_episode + 2, 2), (72 + evaluation["steps"] - 1, None)]:
        cut = Counter(at, signal)
        with pytest.raises(simple_rl.Interrupted):
            cut.train(tmp_path / str(at))
        cut.train(tmp_path / str(at))
        assert not differences(tmp_path / str(at), tmp_path / "whole")
        again = cut.steps - whole.steps
        assert again == wasted if wasted else 0 < again < evaluation["steps"] - 7


def test_an_env_that_raises_keeps_its_episodes_and_resumes(tmp_path):
    Counter().train(tmp_path / "whole")
    at = episodes(tmp_path / "whole")[0].steps + 3
    with pytest.raises(simple_rl.Error, match=r"(?s)episode 1 of epoch 0.*step 2.*ZeroDivision"):
        Counter(at, lambda: 1 / 0).train(tmp_path / "run")
    assert [each.steps for each in episodes(tmp_path / "run")] == [at - 3, 2]
    assert "ZeroDivisionError" in (tmp_path / "run" / "failure.txt").read_text()
    assert Counter().train(tmp_path / "run")["state"] == "finished"
    assert not differences(tmp_path / "run", tmp_path / "whole")


def test_hardware_loses_no_step_even_to_a_crash(tmp_path):
    counter, bindings = Counter(5, lambda: 1 / 0), ("Env.repeatable=False", "Eval.episodes=0")
    with pytest.raises(simple_rl.Error):
        counter.train(tmp_path, *bindings)
    assert counter.train(tmp_path, *bindings)["real_steps"] == 144
    first, *rest = episodes(tmp_path)
    assert (first.steps, first.terminated, len(first.arrays["observations"])) == (4, False, 5)
    assert sum(each.steps for each in rest) == 140
    assert counter.steps == 145  # The one that raised gave no result.


def tear(path, by=7):
    path.write_bytes(path.read_bytes()[:-by])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


def newest_checkpoint(run):
    return max((run / "checkpoints").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "harm"), [("checkpoint", tear), ("checkpoint", flip), ("evaluations.shard", tear)]
)
def test_damage_at_the_end_is_redone_with_a_warning(run, finished_run, caplog, harm, name):
    path = newest_checkpoint(run) if name == "checkpoint" else run / name
    harm(path)
    train_tiny(run)
    assert path.name in caplog.text
    assert not differences(run, finished_run)


def test_torn_tails_and_lost_views_are_mended(run, finished_run):
    tear(run / "metrics.jsonl")
    files.append(run / "episodes" / "stream-000.shard", b"half a record")
    train_tiny(run)
    tear(run / "policy.safetensors")
    shutil.rmtree(run / "tb")
    train_tiny(run)
    assert not differences(run, finished_run)


@pytest.mark.parametrize("harm", [flip, Path.unlink])
@pytest.mark.parametrize("pattern", ["episodes/*", "metrics.jsonl", "checkpoints/step-*"])
def test_damage_past_mending_is_named_and_nothing_changes(run, pattern, harm):
    for path in run.glob(pattern):
        harm(path)
    before = contents(run)
    name = "checkpoints" if "step-" in pattern else path.name
    with pytest.raises(simple_rl.Error, match=name):
        train_tiny(run, "SimPLe.n_epochs=3")
    assert contents(run) == before


@pytest.mark.parametrize("harm", [flip, Path.unlink])
@pytest.mark.parametrize("name", ["checkpoints/restarter.json", "best_policy.safetensors"])
def test_what_a_checkpoint_can_restore_is_written_again(run, caplog, name, harm):
    harm(run / name)
    assert train_tiny(run, "SimPLe.n_epochs=3")["real_steps"] == 216
    assert (f"{name} is damaged or missing" in caplog.text) == ("best" in name)
    assert json.loads((run / "checkpoints" / "restarter.json").read_text())["mode"] == "eval"
    assert simple_rl.load_policy(run / "best_policy.safetensors")


def test_one_changed_digit_of_a_score_is_noticed(run):
    record = run / "metrics.jsonl"
    record.write_text(record.read_text().replace('"real_steps": 72', '"real_steps": 73', 1))
    with pytest.raises(simple_rl.Error, match=r"metrics\.jsonl is damaged"):
        train_tiny(run)


def test_a_record_that_is_removed_under_a_live_run_comes_back(finished_run, tmp_path):
    train_tiny(
        tmp_path, callback=lambda *_: (tmp_path / "metrics.jsonl").unlink() if _[0] < 1 else 0
    )
    assert not differences(tmp_path, finished_run)


def test_a_run_whose_folder_was_replaced_leaves_the_new_one_alone(finished_run, tmp_path):
    def replace():
        shutil.rmtree(tmp_path / "run")
        shutil.copytree(finished_run, tmp_path / "run")

    with pytest.raises(simple_rl.Error, match="removed, moved or taken over"):
        Counter(100, replace).train(tmp_path / "run")
    assert contents(tmp_path / "run") == contents(finished_run)


def test_without_locks_it_runs_until_another_job_takes_over(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(simple_rl.Error, match="taken over"):
        Counter(9, lambda: (tmp_path / "lock").write_text("process 1")).train(tmp_path)
    assert Counter().train(tmp_path)["state"] == "finished"
    assert "cannot be locked" in caplog.text


def test_one_bad_byte_costs_hardware_one_step(tmp_path, caplog):
    counter, bindings = Counter(60, lambda: 1 / 0), ("Env.repeatable=False", "Eval.episodes=0")
    with pytest.raises(simple_rl.Error):
        counter.train(tmp_path, *bindings)

    def steps():
        pairs = (itertools.pairwise(x.arrays["observations"].tolist()) for x in episodes(tmp_path))
        return [pair for each in pairs for pair in each]

    before, shard = steps(), tmp_path / "episodes" / "stream-000.shard"
    offsets = [offset for offset, _ in Shard(shard, "episode").scan()]
    with shard.open("r+b") as file:
        file.seek(offsets[2] + 40)
        file.write(b"?!")
    counter.train(tmp_path, *bindings)
    assert steps()[:58] == before[:2] + before[3:]
    assert (len(steps()), counter.steps) == (144, 146)
    assert "the 56 whole records after that are kept" in caplog.text

    with shard.open("r+b") as file:  # And in an epoch that is long finished.
        file.seek(offsets[1] + 40)
        file.write(b"?!")
    for _ in range(2):
        assert counter.train(tmp_path, *bindings)["state"] == "finished"
    assert (len(steps()), counter.steps) == (143, 146)


def test_a_new_run_gets_a_new_event_file_and_a_resumed_one_keeps_its_own(run):
    [name] = os.listdir(run / "tb")
    train_tiny(run)
    assert os.listdir(run / "tb") == [name]
    shutil.rmtree(run)
    train_tiny(run, "SimPLe.n_epochs=1")
    assert os.listdir(run / "tb") != [name]


@pytest.mark.parametrize("room", [3, 12, 25, 40])
def test_a_full_disk_stops_the_run_until_there_is_room(finished_run, tmp_path, monkeypatch, room):
    writes = iter(range(room))

    def open_file(path, mode="r", *rest, original=Path.open, **options):
        if tmp_path in path.parents and "r" not in mode and next(writes, None) is None:
            return original(Path("/dev/full"), mode)
        return original(path, mode, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_file)
        with pytest.raises(simple_rl.Error, match=f"cannot write .*{os.strerror(errno.ENOSPC)}"):
            train_tiny(tmp_path)
    train_tiny(tmp_path)
    assert not differences(tmp_path, finished_run)


def test_a_loss_that_blows_up_replaces_nothing(run):
    policy = (run / "policy.safetensors").read_bytes()
    bindings = "SimPLe.n_epochs=3", "world_model/Trainer.later_rate=1e38"
    with pytest.raises(simple_rl.Error, match=r"in world_model, at its step 8 .* not finite"):
        train_tiny(run, *bindings, accept_changes=True)
    assert (run / "policy.safetensors").read_bytes() == policy
    assert train_tiny(run, bindings[0], accept_changes=True)["epoch"] == 3


def test_an_extended_run_equals_one_that_asked_for_more(run, tmp_path):
    train_tiny(tmp_path / "long", "SimPLe.n_epochs=4")
    train_tiny(run, "SimPLe.n_epochs=4", config=())
    assert not differences(run, tmp_path / "long")
    train_tiny(tmp_path / "unscored", "SimPLe.n_epochs=4", "Eval.episodes=0")
    assert unjudged(tmp_path / "unscored") == unjudged(run)


def test_a_finished_run_makes_no_env_and_changes_nothing(run, monkeypatch):
    before = contents(run / "checkpoints"), rows(run)
    monkeypatch.setattr("simple_rl.envs.pool.EnvPool", None)
    assert train_tiny(run, "Saving.seconds=5", config=())["state"] == "finished"
    assert (contents(run / "checkpoints"), rows(run)) == before
    assert "Saving.seconds = 5.0" in (run / "config.gin").read_text()


def test_other_changes_are_listed_and_refused(run):
    before = contents(run)
    with pytest.raises(simple_rl.UsageError, match=r"PPO.clip: 0.2 -> 0.1\n  SimPLe.seed: 0 -> 1"):
        train_tiny(run, "PPO.clip=0.1", "Eval.episodes=5", seed=1)
    for change in ("MLPPolicy.width=9", "Env.id='Acrobot-v1'"):
        with pytest.raises(
            simple_rl.UsageError, match=r"(?s)not fit.*MLPPolicy.width: 8 -> 9|observation space"
        ):
            simple_rl.train(TINY, run, bindings=[change], accept_changes=True)
    with pytest.raises(simple_rl.UsageError, match=r"(?s)initial_model.*\nChoose another"):
        train_tiny(run, f"SimPLe.initial_model='{run}'", accept_changes=True)
    assert contents(run) == before


def test_an_edit_of_the_stored_config_is_a_change_too(run):
    (run / "config.gin").write_text((run / "config.gin").read_text() + "PPO.clip = 0.1")
    with pytest.raises(simple_rl.UsageError, match=r"PPO\.clip"):
        train_tiny(run, config=())


@pytest.mark.slow
def test_changes_accepted_in_the_middle_of_an_epoch(tmp_path, monkeypatch):
    fewer = (
        "SimPLe.real_steps_per_epoch=70",
        "world_model/Trainer.first_steps=1",
        "Dreams.iterations=5",
    )
    for site in crash_sites(monkeypatch, tmp_path / "run")[20:70:9]:
        status = train_tiny(site, *fewer, accept_changes=True)
        assert [row["mode"] for row in rows(site)] == [
            "collect",
            "world_model",
            "policy",
            "eval",
        ] * 2
        assert status["real_steps"] == sum(each.steps for each in episodes(site))


def test_a_folder_of_the_users_own_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(simple_rl.UsageError, match="left alone"):
        train_tiny(tmp_path)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


def test_the_stored_config_repeats_the_run_and_another_seed_does_not(finished_run, tmp_path):
    train_tiny(tmp_path / "same", config=[finished_run / "config.gin"])
    assert not differences(tmp_path / "same", finished_run)
    train_tiny(tmp_path / "other", seed=1)
    assert {"policy.safetensors", "stream-000.shard"} <= {
        *differences(tmp_path / "other", finished_run)
    }


def test_the_number_of_workers_changes_no_result(tmp_path):
    for workers in (1, 2):
        train_tiny(
            tmp_path / str(workers), "SimPLe.real_streams=5", f"SimPLe.real_workers={workers}"
        )
    assert not differences(tmp_path / "1", tmp_path / "2")
    starts = [each.arrays["observations"][0] for each in episodes(tmp_path / "2")]
    assert len(np.unique(starts, axis=0)) == len(starts) >= 10
    assert sum(each.steps for each in episodes(tmp_path / "2")) == 144
