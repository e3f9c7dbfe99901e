"""The preset general as a pipeline: its budget, its episodes, its goals, and its resuming."""

import itertools
import shutil

import jax
import numpy as np
import pytest

import simple_rl
from scripts.sameness import differences
from simple_rl.agents.sac import SAC
from simple_rl.analysis.scoring import evaluate
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.report.dream import write_dream
from simple_rl.report.page import write_report
from tests import probes
from tests.support import (
    GENERAL,
    PROBES,
    cli,
    crash_sites,
    episodes,
    rows,
    settings_of,
    train_at_full_speed,
    train_tiny,
    unjudged,
)


def train(run, *bindings, **options):
    return train_tiny(run, *bindings, **{"config": [GENERAL], **options})


def watched(run, *bindings, seeded=True, **options):
    """The status, and the number of the env's steps between each two of its resets."""
    calls, bindings = [], ("SimPLe.reset_steps=4000", *bindings)  # A constant reward cuts nothing.
    options["env"] = lambda **_: probes.Stopwatch(calls, seeded)
    status = train(run, "SimPLe.model=None", "Eval.episodes=0", *bindings, **options)
    return status, [len(x) for x in "".join(name[0] for name, _ in calls).split("r")[1:]]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("general") / "run"
    train(run)
    return run


@pytest.mark.parametrize("model", ["None", "@Ensemble()", "@Serialized()"])
def test_no_setting_swaps_the_algorithm(model):
    assert isinstance(settings_of(f"SimPLe.model={model}").learner, SAC)


@pytest.mark.parametrize(
    "binding",
    [
        *("PPO.clip=0.1", "MLPPolicy.frames=2", "Dreams.penalty=1"),
        *("world_model/Trainer.steps=5", "SimPLe.learn_from_real_steps=True"),
    ],
)
def test_a_setting_that_general_would_pass_over_is_refused_and_base_takes_it(binding):
    with pytest.raises(simple_rl.UsageError, match=r"has no effect.*the preset base"):
        settings_of(binding)
    assert settings_of(binding, config=["base"]) != settings_of(config=["base"])


@pytest.mark.parametrize(
    ("config", "bindings", "expected"),
    [
        ([], [], (11, 250)),
        (["base"], [], (3, 1000)),
        ([], ["SimPLe.real_steps_per_epoch=100"], (26, 100)),
    ],
)
def test_a_budget_is_split_into_epochs(config, bindings, expected):
    settings = settings_of(*bindings, config=config, steps=2600)
    assert (settings.n_epochs, settings.real_steps_per_epoch) == expected


def test_a_budget_is_spent_exactly_and_a_larger_one_extends_the_run(tmp_path):
    for steps, epochs in [(25, 2), (25, 2), (30, 3), (71, 6)]:
        status, _ = watched(tmp_path, steps=steps)
        assert (status["state"], status["real_steps"], status["epoch"]) == (
            "finished",
            steps,
            epochs,
        )
    assert [row["steps"] for row in rows(tmp_path, "collect")] == [20, 5, 5, 20, 20, 1]
    assert [each.steps for each in episodes(tmp_path)] == [50, 21]
    with pytest.raises(simple_rl.UsageError, match=r"SimPLe\.steps: 71 -> 70"):
        watched(tmp_path, steps=70)
    with pytest.raises(simple_rl.UsageError, match="not both"):
        watched(tmp_path, "SimPLe.n_epochs=9", steps=99)
    assert watched(tmp_path, "SimPLe.n_epochs=7", config=())[0]["real_steps"] == 91


@pytest.mark.slow
def test_later_steps_get_fewer_updates(tmp_path):
    rates = "SAC.iterations=0.2", "world_model/Trainer.steps_per_real_step=0.5"
    train(tmp_path, *rates, "SimPLe.taper=20", "Eval.episodes=0", steps=100)
    # By the root of 20 over the steps before: 1, 0.71, 0.58 and 0.5.
    assert [row["steps"] for row in rows(tmp_path, "world_model")][1:] == [10, 8, 6, 5]
    assert [row["steps"] for row in rows(tmp_path, "policy")][1:] == [24, 17, 14, 11]


def test_chance_takes_every_other_epoch_while_nothing_has_paid(tmp_path):
    def actions(name, *bindings, stops=()):
        for steps in (*stops, 120):
            watched(tmp_path / name, "SimPLe.fruitless_steps=50", *bindings, steps=steps)
        return np.concatenate([x.arrays["actions"] for x in episodes(tmp_path / name)])

    whole, resumed = actions("whole"), actions("resumed", stops=[80])
    cold = actions("cold", "SimPLe.temperature=0")
    assert (whole == resumed).all()
    assert (whole == cold).reshape(6, -1).all(1).tolist() == [1, 0, 0, 0, 1, 0]


def test_an_episode_goes_on_across_epochs(tmp_path):
    status, lengths = watched(tmp_path, steps=120)
    assert (lengths, status["repeated_steps"]) == ([50, 50, 20], 0)
    assert [row.get("return") for row in rows(tmp_path, "collect")] == [
        None,
        None,
        50,
        None,
        50,
        None,
    ]
    assert episodes(tmp_path)[1].arrays["observations"][:, 0].tolist() == list(range(51))


@pytest.mark.parametrize(
    ("binding", "lengths"),
    [
        ("SimPLe.reset_steps=60", [20, 20, 50, 30]),
        ("Env.repeatable=False", [50, 50, 20]),
        ("Env.kwargs={'max_episode_steps': 40}", [40, 40, 40]),
    ],
)
def test_under_a_dense_reward_a_simulators_first_episodes_are_cut(tmp_path, binding, lengths):
    settings = "SimPLe.model=None", "Eval.episodes=0", "SimPLe.reset_steps=4000", binding
    train(tmp_path / "whole", *settings, steps=120)
    assert [each.steps for each in episodes(tmp_path / "whole")] == lengths
    if "reset_steps" in binding:
        train(tmp_path / "cut", *settings, steps=40)
        assert train(tmp_path / "cut", *settings, steps=120)["repeated_steps"] == 0
        assert not differences(tmp_path / "cut", tmp_path / "whole")


def test_dreams_are_set_beside_real_episodes_that_span_several_epochs(tmp_path):
    train(tmp_path, "Env.kwargs={'max_episode_steps': 80}", "Eval.episodes=0", steps=160)
    dreamed = [row["epoch"] for row in rows(tmp_path, "policy") if "dreamed_return" in row]
    ended = [row["epoch"] for row in rows(tmp_path, "collect") if "return" in row]
    assert (dreamed, ended) == ([2, 6], [3, 7])


def test_the_steps_that_lead_back_to_an_unfinished_episode_are_counted(tmp_path):
    watched(tmp_path / "cut", steps=40)
    status, lengths = watched(tmp_path / "cut", steps=60)
    assert (lengths, status["repeated_steps"]) == ([50, 10], 40)
    watched(tmp_path / "whole", steps=60)
    assert not differences(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(("repeatable", "lengths"), [(True, [0, 20]), (False, [20])])
def test_an_env_that_does_not_repeat_gets_no_false_step(tmp_path, caplog, repeatable, lengths):
    binding = f"Env.repeatable={repeatable}"
    assert watched(tmp_path, binding, seeded=False, steps=40)[1] == [40]
    assert watched(tmp_path, binding, seeded=False, steps=60)[1] == lengths
    assert [each.steps for each in episodes(tmp_path)] == [40, 20]
    assert ("did not repeat" in caplog.text) == repeatable


@pytest.mark.slow
def test_a_crash_anywhere_and_an_evaluation_on_the_way_change_nothing(whole, tmp_path, monkeypatch):
    for site in crash_sites(monkeypatch, tmp_path / "run", config=[GENERAL])[::3]:
        train(site)
        assert not differences(site, whole), site
    assert train(tmp_path / "scored", "Eval.every=1")["repeated_steps"] == 0
    assert unjudged(tmp_path / "scored") == unjudged(whole)


def test_streams_keep_their_episodes_with_any_number_of_workers(tmp_path):
    bindings = "SimPLe.model=None", "Eval.episodes=0", "SimPLe.real_streams=2", "SimPLe.n_epochs=6"
    assert train(tmp_path / "own", *bindings)["repeated_steps"] == 0
    assert train(tmp_path / "shared", *bindings, "SimPLe.real_workers=1")["repeated_steps"] > 0
    assert not differences(tmp_path / "own", tmp_path / "shared")
    assert [each.steps for each in episodes(tmp_path / "own")] == [50, 50, 10, 10]


@pytest.mark.slow
def test_it_can_be_looked_at_and_trained_on_offline(whole, tmp_path):
    assert all(0 <= row["trust"] <= 1 for row in rows(whole, "policy"))
    write_dream(whole, tmp_path / "dream.png")
    write_report([whole], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index("forecast error") < page.index("<h2>")
    offline = f"SimPLe.initial_episodes='{whole}'", "SimPLe.real_steps_per_epoch=0"
    train(tmp_path / "offline", *offline, "world_model/Trainer.steps=2", "SimPLe.n_epochs=1")
    assert [each.steps for each in episodes(tmp_path / "offline")] == [50, 10]
    assert rows(tmp_path / "offline", "policy")[0]["steps"] == 30


@pytest.mark.slow
def test_every_kind_of_space(tmp_path):
    train(tmp_path, "Env.kwargs={}", "SimPLe.n_epochs=2", env=probes.Nested)
    policy = simple_rl.load_policy(tmp_path)
    assert policy(probes.Nested().reset(seed=0)[0]) in policy.action_space


@pytest.mark.slow
def test_given_parts_go_on_as_they_really_did(tmp_path):
    train(tmp_path, "Env.given=[0]", env=probes.Stopwatch)
    world = simple_rl.load_world(tmp_path)
    world.reset(seed=1)
    seen = np.array([world.step(np.zeros(1))[0] for _ in range(12)])
    assert seen[:, 0].tolist() in (list(range(1, 13)), [*range(1, 11), 10, 10])
    trained = TrainedModel(tmp_path)
    model, batch = trained.simulator.model, trained.data.buffer.table.batch(np.arange(4), 1)
    other = batch._replace(observations=batch.observations.at[..., 0].add(99))
    first, second = (
        jax.jit(lambda x: model.loss(x, None))(x)["observation_loss"] for x in (batch, other)
    )
    assert (first == second).all()
    with pytest.warns(UserWarning, match="options are ignored"):
        world.reset(options={"start": 3})


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [
        (probes.Stopwatch, [2], "positions 0 to 1"),
        (probes.Reach, ["desired_gaol"], "mean desired_goal"),
    ],
)
def test_a_given_part_that_is_not_there(tmp_path, env, given, expected):
    with pytest.raises(simple_rl.UsageError, match=expected):
        train(tmp_path, f"Env.given={given}", "Env.kwargs={}", env=env)


def test_reset_options_and_repeated_actions_reach_the_env_and_the_policy_file(tmp_path):
    calls, bindings = (
        [],
        ("Env.action_repeat=3", "Env.reset_options={'x_init': 0.1}", "SimPLe.model=None"),
    )
    train(tmp_path / "own", *bindings, env=lambda **_: probes.Stopwatch(calls))
    assert calls[0] == ("reset", {"x_init": 0.1})
    assert calls[51][0] == "reset"
    assert all(calls[n] == calls[n + 1] == calls[n + 2] for n in range(1, 49, 3))
    assert episodes(tmp_path / "own")[0].arrays["rewards"].tolist() == [3] * 16 + [2]

    train(tmp_path / "run", *bindings)
    alone = shutil.copy(tmp_path / "run" / "policy.safetensors", tmp_path)
    assert simple_rl.load_policy(alone).action_repeat == 3
    assert evaluate(alone, 2) == evaluate(tmp_path / "run", 2)
    assert evaluate(alone, 1)["lengths"] == [17]


@pytest.mark.slow
def test_goals_are_reached_with_the_env_alone(tmp_path):
    train_at_full_speed(tmp_path, f"--env={PROBES}:Reach", "--steps=500")
    assert rows(tmp_path, "eval")[0]["random_return"] < -8
    assert evaluate(tmp_path, episodes=20)["mean_return"] > -3  # The best is about -1.


def test_a_run_that_fails_is_told_so(tmp_path):
    result = cli("train", "--config", GENERAL, "--output-dir", tmp_path, "--set=SimPLe.model=None")
    assert "is not shown to beat random actions" in result.stdout
    assert "It spent 260 real steps in all: 60 on training and 200 on evaluation." in result.stdout
    assert result.stdout.splitlines()[-1].startswith("For a test, set Eval.episodes")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dm_control/cartpole-swingup-v0", "LunarLander-v3"])
def test_the_envs_of_the_extras_resume_within_an_episode(tmp_path, name):
    pytest.importorskip("Box2D" if name == "LunarLander-v3" else "dm_control")
    bindings = "Env.kwargs={}", "SimPLe.model=None", "Eval.episodes=0", "Env.action_repeat=2"
    train(tmp_path, *bindings, env=name, steps=20)
    assert train(tmp_path, *bindings, env=name, steps=25)["repeated_steps"] == 20
    assert [each.steps for each in episodes(tmp_path)] == [25]


def test_trust_is_measured_on_the_new_steps_of_every_stream(tmp_path, monkeypatch):
    measured = []

    def evaluated(self, agent, world, rows, seed):
        measured.append((set(np.asarray(rows)), set(world.buffer.steps.all())))
        return agent

    monkeypatch.setattr(SAC, "evaluated", evaluated)
    train(tmp_path, "SimPLe.real_streams=2", "Eval.episodes=0")
    (first, _), *later = measured
    assert 0 < len(first) < 20  # The new model's held-out steps.
    assert [x for x, _ in later] == [b - a for (_, a), (_, b) in itertools.pairwise(measured)]


def test_beside_a_baseline_two_members_are_left_to_train_the_policy():
    own = f"Baseline.controller='{PROBES}:anything'"
    model = settings_of(own, config=["general"]).model
    assert model.members - model.held_out_members == 2
    assert settings_of(own, "Ensemble.members=2", config=["general"]).model.members == 2
