import os
import runpy
import shutil
import subprocess
import sys

import gin
import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import simple_rl
from scripts.sameness import board_points, differences
from simple_rl.agents.ppo import PPO
from simple_rl.analysis.scoring import evaluate
from simple_rl.api import collect
from simple_rl.core import seeds
from simple_rl.data.batches import History
from simple_rl.data.store import EpisodeStore
from simple_rl.envs.making import Env
from simple_rl.policies.architectures import MLPPolicy
from simple_rl.policies.range_check import DataRange
from simple_rl.policies.saved import policy_bytes
from simple_rl.storage import trees
from tests import probes
from tests.support import PROBES, ROOT, TINY, episodes, rows, slow, train_tiny


def weights(run, prefix):
    return trees.under(prefix, simple_rl.Checkpoints(run / "checkpoints").newest().arrays)


def same(first, second):
    assert first.keys() == second.keys() != set()
    return all((first[name] == second[name]).all() for name in first)


def test_the_metrics_of_each_mode(finished_run):
    wanted = {
        "collect": {"return"},
        "world_model": {"loss", "held_out_loss"},
        "policy": {"dreamed_return", "entropy", "kl", "explained_variance"},
        "eval": {"return"},
    }
    found = rows(finished_run)
    assert [(row["epoch"], row["mode"]) for row in found] == [
        (n, m) for n in (0, 1) for m in wanted
    ]
    assert [row["steps"] for row in rows(finished_run, "world_model")] == [4, 3]
    board = {(tag, step): value for tag, step, value in board_points(finished_run)}
    for row in found:
        for name in {"seconds", "steps_per_second", *wanted[row["mode"]]}:
            assert board[f"{row['mode']}/{name}", row["real_steps"]] == pytest.approx(row[name])


def test_every_kind_of_space_from_training_to_a_lone_policy_file(tmp_path):
    bindings = [
        "MLPPolicy.frames=3",
        "Ensemble.history=2",
        "Eval.temperature=0.5",
        "Eval.episodes=1",
    ]
    status = simple_rl.train(TINY, tmp_path / "run", bindings=bindings, env=probes.Nested)
    check_env(simple_rl.load_world(tmp_path / "run"), skip_render_check=True)
    shutil.move(tmp_path / "run" / "policy.safetensors", tmp_path / "alone")
    shutil.rmtree(tmp_path / "run")
    policy, env = simple_rl.load_policy(tmp_path / "alone"), probes.Nested()
    for _ in range(2):  # The second time shows that a reset forgets the stacked frames.
        seed, total, ended = seeds.derive(0, "eval", 1, 0), 0, False
        observation, _ = env.reset(seed=seed)
        policy.reset(seed=seed)
        while not ended:
            observation, reward, ended, _, _ = env.step(policy(observation))
            total += reward
        assert total == status["eval_return"]


def test_the_learned_world_is_an_env_with_the_real_spaces_and_time_limit(finished_run):
    world, real = simple_rl.load_world(finished_run), gymnasium.make("CartPole-v1")
    assert (world.observation_space, world.action_space) == (
        real.observation_space,
        real.action_space,
    )
    starts = [each.arrays["observations"][0].tolist() for each in episodes(finished_run)]
    assert world.reset(seed=3)[0].tolist() in starts
    assert [world.step(0)[3] for _ in range(500)] == [False] * 499 + [True]


def test_the_best_policy_is_kept_beside_the_latest(tmp_path):
    policies = []

    def worse_each_epoch(result):
        return result[0], -(float(len(policies)) ** 9), *result[2:]

    def remember(epoch, score):
        policies.append((tmp_path / "policy.safetensors").read_bytes())

    train_tiny(tmp_path, env=lambda: probes.Watched(worse_each_epoch), callback=remember)
    assert (tmp_path / "best_policy.safetensors").read_bytes() == policies[0] != policies[1]


def test_a_policy_file_cannot_make_evaluate_run_code(finished_run, tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    loaded, env = simple_rl.load_policy(finished_run), Env(f"{tmp_path}/trap.py:make")
    arrays, data_range = trees.to_arrays(loaded.network), DataRange(-np.ones(4), np.ones(4))
    (tmp_path / "policy").write_bytes(
        policy_bytes(arrays, MLPPolicy(8, 1), loaded.codecs, 0, env, data_range)
    )
    with pytest.raises(simple_rl.UsageError, match="give --env"):
        evaluate(tmp_path / "policy")
    assert not (tmp_path / "ran").exists()
    assert evaluate(tmp_path / "policy", env="CartPole-v1") == evaluate(finished_run)
    brief = evaluate(finished_run, 2, bindings=["Env.kwargs={'max_episode_steps': 3}"])
    assert brief["lengths"] == [3, 3]
    with pytest.raises(simple_rl.UsageError, match="but that of the policy is"):
        evaluate(tmp_path / "policy", env="Pendulum-v1")


def test_a_video_without_its_extra_gives_the_install_command(finished_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(simple_rl.UsageError, match=r"run pip install 'gymnasium\[classic"):
        evaluate(finished_run, on_frame=print, bindings=["Env.in_process=True"])


def test_a_recording_feeds_an_offline_run_that_keeps_its_own_copy(finished_run, tmp_path):
    collect("CartPole-v1", 150, tmp_path / "data", policy=finished_run)
    policy, recorded = simple_rl.load_policy(finished_run), episodes(tmp_path / "data")
    assert sum(each.steps for each in recorded) == 150
    first = recorded[0].arrays
    assert [policy(x) for x in first["observations"][:-1]] == first["actions"].tolist()
    with pytest.raises(simple_rl.UsageError, match=r"SimPLe\.recording"):
        collect("CartPole-v1", 150, tmp_path / "data")

    offline = (
        f"SimPLe.initial_episodes='{tmp_path}/data'",
        "SimPLe.real_steps_per_epoch=0",
        "Eval.episodes=0",
    )
    options = {"env": lambda: probes.Watched(lambda _: 1 / 0)}
    train_tiny(tmp_path / "run", *offline, **options)
    shutil.rmtree(tmp_path / "data")
    status = train_tiny(tmp_path / "run", *offline, "SimPLe.n_epochs=3", **options)
    assert (status["epoch"], status["real_steps"], status["eval_steps"]) == (3, 0, 0)
    np.testing.assert_equal(episodes(tmp_path / "run"), recorded)
    assert [step for tag, step, _ in board_points(tmp_path / "run") if tag == "policy/kl"] == [
        0,
        1,
        2,
    ]


def test_an_earlier_runs_model_is_the_starting_model(finished_run, tmp_path):
    bindings = f"SimPLe.initial_model='{finished_run}'", "world_model/Trainer.first_steps=0"
    train_tiny(tmp_path, *bindings, "SimPLe.n_epochs=1", seed=5)
    assert same(weights(tmp_path, "model/weights/"), weights(finished_run, "model/weights/"))


def test_an_earlier_ensemble_gives_as_many_members_as_fit_and_a_wider_one_is_refused(
    finished_run, tmp_path
):
    bindings = f"SimPLe.initial_model='{finished_run}'", "world_model/Trainer.first_steps=0"
    train_tiny(tmp_path / "one", *bindings, "SimPLe.n_epochs=1", "Ensemble.members=1")
    ours, theirs = (weights(x, "model/weights/dynamics/") for x in (tmp_path / "one", finished_run))
    assert ours
    assert same(ours, {name: x[:1] for name, x in theirs.items()})
    with pytest.raises(simple_rl.UsageError, match="no world model that fits"):
        train_tiny(tmp_path / "narrow", *bindings, "Ensemble.width=4")


def test_the_reward_classifier_is_trained_even_beside_an_earlier_runs_model(finished_run, tmp_path):
    bindings = f"SimPLe.initial_model='{finished_run}'", "world_model/Trainer.first_steps=0"
    train_tiny(tmp_path, *bindings, "SimPLe.n_epochs=1", "SimPLe.reward_classes=@RewardClasses()")
    assert dreamed_rewards(tmp_path) == {1.0}


def test_cloning_comes_first_and_imitates(tmp_path):
    observations = np.random.default_rng(0).normal(size=(300, 4))
    log = {name: np.ones(300) for name in ("rewards", "terminations", "truncations")}
    log |= {"observations": observations, "next_observations": observations}
    np.savez(tmp_path / "log.npz", actions=observations[:, 2] > 0, **log)
    bindings = [f"SimPLe.initial_episodes='{tmp_path}/log.npz'", "Cloning.steps=300"]
    bindings += ["SimPLe.model=None", "SimPLe.real_steps_per_epoch=0", "Eval.episodes=0"]
    simple_rl.train(TINY, tmp_path / "run", bindings=bindings)
    policy = simple_rl.load_policy(tmp_path / "run")
    assert np.mean([policy(x) == (x[2] > 0) for x in -observations]) > 0.95


TOKENS = [
    *("SimPLe.model=@Serialized()", "SimPLe.policy=@TransformerPolicy()", "SimPLe.n_epochs=1"),
    *("Transformer.width=8", "Transformer.depth=1", "Transformer.vocabulary=4"),
]
FRAMES = [
    *("SimPLe.model=@Video()", "SimPLe.policy=@VideoPolicy()", "SimPLe.images=@Images()"),
    *("Video.width=3", "Video.levels=2", "Video.bits=8", "Video.steps=1", "SimPLe.n_epochs=1"),
    *("VideoPolicy.channels=3", "VideoPolicy.levels=2", f"Env.id='{PROBES}:Dot'"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("networks", "head"), [(TOKENS, "symbol_head"), (FRAMES, "pixels")], ids=["tokens", "frames"]
)
def test_both_modes_train_a_shared_trunk_and_only_one_each_head(tmp_path, networks, head):
    def grown(name, *bindings):
        train_tiny(tmp_path / name, *networks, "SimPLe.share_trunk=True", *bindings)
        run = tmp_path / name
        policy, model = weights(run, "agent/policy/"), weights(run, "model/weights/")
        assert same(trees.under("actor/trunk/", policy), trees.under("trunk/", model))
        return {part: trees.under(part, policy | model) for part in ("trunk", head, "action_head")}

    model_only, both = grown("model", "Dreams.iterations=0"), grown("both")
    longer = grown("longer", "Dreams.iterations=0", "world_model/Trainer.first_steps=9")
    assert [same(model_only[part], both[part]) for part in both] == [False, True, False]
    assert [same(model_only[part], longer[part]) for part in both] == [False, False, True]
    assert simple_rl.Checkpoints(tmp_path / "both" / "checkpoints").step == 72 + 4 + 3 + 2


@pytest.mark.slow
def test_both_torsos_start_from_the_model(tmp_path):
    bindings = ["SimPLe.policy_from_model=True", "TransformerPolicy.torsos=2"]
    simple_rl.train(
        TINY, tmp_path, bindings=[*TOKENS, *bindings, "policy/Optimizer.learning_rate=1e-6"]
    )
    trunk = weights(tmp_path, "model/weights/trunk/")
    for torso in ("actor", "critic"):
        copy = weights(tmp_path, f"agent/policy/{torso}/trunk/")
        assert not same(copy, trunk)
        assert max(np.abs(copy[name] - trunk[name]).max() for name in trunk) < 1e-3
    assert simple_rl.load_policy(tmp_path)(np.zeros(4)) in (0, 1)


def dreamed_rewards(run):
    world = simple_rl.load_world(run)
    world.action_space.seed(0)
    return {
        (world.reset(seed=seed), float(world.step(world.action_space.sample())[1]))[1]
        for seed in range(30)
    }


@pytest.mark.parametrize("networks", [[], slow(FRAMES)], ids=["vectors", "frames"])
def test_with_reward_classes_dreams_pay_only_rewards_that_were_seen(tmp_path, networks):
    bindings = f"Env.id='{PROBES}:Fork'", "SimPLe.reward_classes=@RewardClasses()"
    train_tiny(tmp_path, *bindings, *networks)
    real = {float(x) for each in simple_rl.load_episodes(tmp_path) for x in each.rewards}
    assert dreamed_rewards(tmp_path) == real
    assert "held_out_accuracy" in rows(tmp_path, "reward_model")[0]


def test_dreamed_rewards_keep_within_a_stated_range(tmp_path):
    """CartPole pays 1 for every step."""
    plain = "Dreams.curiosity=0", "Dreams.penalty=0", "SimPLe.n_epochs=1"
    train_tiny(tmp_path, "SimPLe.reward_range=(-2, 0.25)", *plain)
    assert dreamed_rewards(tmp_path) == {0.25}
    assert rows(tmp_path, "policy")[0]["reward_per_step"] == pytest.approx(0.25, abs=0.01)


def test_multipliers_and_several_temperatures(tmp_path):
    train_tiny(
        tmp_path, "Dreams.multipliers=[2]", "Eval.other_temperatures=[50, 0]", "Eval.every=None"
    )
    assert [row["steps"] for row in rows(tmp_path, "policy")] == [6 * 32, 3 * 32]
    [row] = rows(tmp_path, "eval")
    assert row["return"] == row["return_at_0"] != row["return_at_50"]
    assert row["steps"] == 2 * (row["return"] + row["return_at_50"])  # CartPole pays 1 a step.


def test_the_rates_of_later_epochs_and_of_the_last(finished_run, tmp_path):
    def first_epoch_and_second(run, mode):
        pairs = zip(rows(run, mode), rows(finished_run, mode), strict=True)
        return [ours["loss"] == theirs["loss"] for ours, theirs in pairs]

    train_tiny(tmp_path / "model", "world_model/Trainer.later_rate=0.1")
    assert first_epoch_and_second(tmp_path / "model", "world_model") == [True, False]
    train_tiny(tmp_path / "policy", "SimPLe.final_epoch_decay=True")
    assert first_epoch_and_second(tmp_path / "policy", "policy") == [True, False]
    assert first_epoch_and_second(tmp_path / "policy", "world_model") == [True, True]


@gin.configurable
class Telling(PPO):
    def update(self, agent, rollout, clock):
        agent, report = super().update(agent, rollout, clock)
        return agent, report | {"likelihood": rollout.log_probabilities.sum()}


def test_real_steps_within_each_epoch_are_learned_from_by_the_policy_that_took_them(tmp_path):
    bindings = "SimPLe.learn_from_real_steps=True", "SimPLe.learner=@Telling()", "Eval.episodes=0"
    policies = []

    def remember(epoch, score):
        policies.append(simple_rl.load_policy(tmp_path).network)

    train_tiny(tmp_path, *bindings, callback=remember)
    taken = [each.arrays for each in EpisodeStore(tmp_path / "episodes").batches(1)]
    seen = np.concatenate([each["observations"][:-1] for each in taken])[:, None]
    actions = np.concatenate([each["actions"] for each in taken])[:, None]
    history = History(seen, np.zeros((len(seen), 0, 1)))
    before, after = (float(x(history)[0].log_probability(actions).sum()) for x in policies)
    assert rows(tmp_path, "real_policy")[1]["likelihood"] == pytest.approx(before, rel=1e-5)
    assert before != pytest.approx(after, rel=1e-4)


def test_an_epoch_without_real_steps_has_no_score(finished_run, tmp_path):
    seen, offline = (
        [],
        (f"SimPLe.initial_episodes='{finished_run}'", "SimPLe.real_steps_per_epoch=0"),
    )
    bindings = *offline, "SimPLe.n_epochs=4", "Eval.every=2"
    train_tiny(tmp_path, *bindings, callback=lambda epoch, score: seen.append(score))
    assert [score is None for score in seen] == [True, False, True, False]


@pytest.mark.slow
def test_cloning_has_a_rate_of_its_own(finished_run, tmp_path):
    def loss(name, *more):
        data = f"SimPLe.initial_episodes='{finished_run}'", "Cloning.steps=9", "SimPLe.n_epochs=1"
        train_tiny(tmp_path / name, *data, *more)
        return rows(tmp_path / name, "cloning")[0]["loss"]

    dreams = "Dreams.final_rate=1.0", "SimPLe.final_epoch_decay=True"
    assert loss("plain") == loss("dreams", *dreams) != loss("own", "Cloning.final_rate=1.0")


def test_summaries_and_histograms_from_gin(finished_run, tmp_path):
    bindings = "Optimizer.summaries=True", "Saving.histograms=True"
    train_tiny(tmp_path, *bindings)
    assert {
        *("world_model/gradients/dynamics_head.weight", "policy/weights/action_head.bias"),
        *("world_model/weights/dynamics_head/weight", "policy/weights/action_head/bias"),
        *("collect/rewards", "collect/returns", "eval/returns"),
    } <= {tag for tag, _, _ in board_points(tmp_path)}
    row = rows(tmp_path, "collect")[0]
    returns = row["histograms"]["returns"]
    assert returns["sum"] / returns["num"] == pytest.approx(row["return"])
    assert rows(tmp_path, "policy")[0]["loss"] == pytest.approx(
        rows(finished_run, "policy")[0]["loss"]
    )


def test_awr_learns_from_a_log_without_a_model(tmp_path):
    collect(f"{PROBES}:Slope", 300, tmp_path / "data")
    bindings = f"SimPLe.initial_episodes='{tmp_path}/data'", "SimPLe.real_steps_per_epoch=0"
    learner = (
        "SimPLe.learner=@AWR()",
        "SimPLe.model=None",
        "AWR.discount=0.5",
        "AWR.temperature=0.1",
        "MLPPolicy.width=8",
    )
    status = train_tiny(
        tmp_path / "run",
        *bindings,
        *learner,
        "Eval.max_steps=10",
        "Eval.episodes=2",
        "SimPLe.n_epochs=1",
        config="base",
        env=probes.Slope,
    )
    assert status["eval_return"] > -20  # The best is -10, and the log has -30.


@pytest.mark.slow
def test_an_optimiser_in_half_precision_resumes(tmp_path):
    train_tiny(tmp_path, "policy/optax.adam.mu_dtype='bfloat16'", "SimPLe.n_epochs=1")
    assert train_tiny(tmp_path, "SimPLe.n_epochs=2", config=())["epoch"] == 2
    assert "bfloat16" in {x.dtype.name for x in weights(tmp_path, "agent/memory/").values()}


HOST = """
import sys, warnings, jax, simple_rl
before = dict(jax.config.values), warnings.showwarning
simple_rl.train(*sys.argv[1:])
world = simple_rl.load_world(sys.argv[2])
world.step(simple_rl.load_policy(sys.argv[2])(world.reset()[0]))
assert (dict(jax.config.values), warnings.showwarning) == before
assert jax.numpy.ones(1).dtype == "float64"
"""


@pytest.mark.slow
def test_a_host_in_double_precision_gets_the_same_run_and_keeps_its_settings(
    finished_run, tmp_path
):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= {"JAX_ENABLE_X64": "1", "XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", HOST, TINY, tmp_path / "run"], env=env, check=True)
    assert not differences(tmp_path / "run", finished_run)
    assert list((tmp_path / "simple-rl").glob("jit_policy*"))


def test_a_callback_gets_each_score_and_can_stop_the_run(finished_run, tmp_path):
    seen = []
    status = train_tiny(tmp_path, callback=lambda *given: seen.append(given) or True)
    assert seen == [(0, rows(finished_run, "eval")[0]["return"])]
    assert (status["state"], status["epoch"]) == ("stopped", 1)


def test_the_search_example(tmp_path):
    search = runpy.run_path(ROOT / "docs" / "examples" / "search.py")["search"]
    study = search(1, tmp_path, [f"include {TINY!r}", "PPO.discount=0.99"])
    assert len(study.best_trial.intermediate_values) == 2


@pytest.mark.parametrize(
    ("bindings", "expected"),
    [
        (["SimPLe.learner=@DQN()", "Env.id='Pendulum-v1'"], "DQN .* needs one Discrete action"),
        (["SimPLe.model=None", "SimPLe.temperature=0.5"], "needs SimPLe.temperature = 1"),
        (["SimPLe.learner=@DQN()", "SimPLe.temperature=2"], "would have no effect"),
        (["SimPLe.model=None", "SimPLe.final_epoch_decay=True"], "the last epoch has none"),
        (["SimPLe.policy_from_model=True", "SimPLe.model_free_epochs=1"], "would overwrite"),
        (["world_model/Optimizer.micro_batches=8"], "all 2 ensemble members"),
        (["policy/Optimizer.optimizer=@optax.adamw", "optax.adamw.weight_decay='1'"], "is wrong"),
        (["SimPLe.share_trunk=True"], "same trunk"),
        (["SimPLe.reward_range=(1, -1)"], "must be \\(lowest, highest"),
        (["SimPLe.real_steps_per_epoch=0"], "needs SimPLe.initial_episodes"),
        (["Cloning.steps=5"], "need SimPLe.initial_episodes"),
        (["SimPLe.initial_episodes='nowhere.npz'"], "nowhere.npz: .*No such file"),
        (["SimPLe.initial_model='nowhere'"], "nowhere is no run directory"),
        (["policy/Optimizer.learning_rate=@optax.linear_schedule"], "a number or a schedule"),
        (["SimPLe.n_epochs=1e6", "SimPLe.real_steps_per_epoch=1e9"], "GB of memory"),
        (["Dreams.count=1e9"], "GB of memory"),
        (["Ensemble.width=16384", "Ensemble.depth=256"], "GB of memory"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, bindings, expected):
    with pytest.raises(simple_rl.UsageError, match=expected):
        simple_rl.train(TINY, tmp_path / "run", bindings=bindings)
    assert not (tmp_path / "run").exists()
