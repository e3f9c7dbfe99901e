"""What `tests/released` has no stored run for."""

from simple_rl import Checkpoints, Restarter
from simple_rl.storage import archive, migrate


def test_a_restarter_of_version_1_keeps_its_counts(tmp_path, monkeypatch):
    record = {"beginnings": [["a", 2], ["b", 5]], "earlier": {"b": 2}, "aims": {"a": 3, "b": 6}}
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 1)
        (tmp_path / "restarter.json").write_bytes(archive.json_bytes(record))
        Checkpoints(tmp_path).path(6).write_bytes(archive.pack("checkpoint", {}, {}))
    for _ in range(2):  # Entering a loop, and dying there, loses nothing.
        restarter = Restarter("b", tmp_path, 6)
        assert (restarter.steps_to_go, restarter.restarting) == (3, True)
        restarter.training_loop().__enter__()
    Checkpoints(tmp_path).save(9, {})
    assert Checkpoints(tmp_path).newest().local_steps == {"a": 3, "b": 6}


def test_a_users_own_names_stay():
    names = [
        "weights/eyes",
        "weights/eyes/weight",
        "weights/focus/x",
        "best/x",
        "model/weights/news",
    ]
    arrays, notes = migrate.archive("checkpoint", dict.fromkeys(names), {"note": 1}, version=1)
    assert (list(arrays), notes) == (names, {"note": 1})


def test_only_an_older_config_is_changed():
    text = (
        "a/PPO.trace_decay = 0.5\nMyPPO.trace_decay = 1\nEnsemble.calm = True\nEval.episodes = 10"
    )
    expected = "a/PPO.gae_lambda = 0.5\nMyPPO.trace_decay = 1\n\nEval.episodes = None"
    assert (migrate.config(text, 2), migrate.config(text, migrate.VERSION)) == (expected, text)


def test_an_older_sac_keeps_its_target_rate():
    text = migrate.config("SAC.final_rate = 0.3\nSAC.width = 128\n", 2)
    assert text == "\nSAC.target_rate = 0.04\nSAC.width = 128\n"


def test_an_older_run_goes_on_holding_discrete_noise():
    text = migrate.config("SimPLe.noise_hold = 8\n", 2)
    assert text == "SimPLe.class_noise_hold = 8\nSimPLe.noise_hold = 8\n"
