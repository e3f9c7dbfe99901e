"""What an env may say beside its observation, and the forms in which it may come."""

import gymnasium
import numpy as np
import pytest

import simple_rl
from simple_rl.analysis.scoring import evaluate
from simple_rl.api import collect
from simple_rl.data.episodes import INTERVENED, LATE
from simple_rl.envs import wrappers
from simple_rl.spaces.codec import Codecs
from tests import plants
from tests.support import PLANTS, episode, replay_of, rows, settings_of, train_tiny


def test_numbers_in_the_info_and_a_scenario_for_evaluation(tmp_path):
    trace, run = tmp_path / "trace", tmp_path / "run"
    scenario = "Eval.kwargs={'gain': 0.5}", "Eval.reset_options={'cold': True}", "Eval.every=None"
    lines = f"Env.kwargs={{'trace': '{trace}'}}", "SimPLe.n_epochs=1", "SimPLe.model=None"
    train_tiny(run, *lines, *scenario, config="model_free", env=f"{PLANTS}:Oven", steps=None)
    recorded, [row] = simple_rl.load_episodes(run), rows(run, "collect")
    actions = np.concatenate([x.actions for x in recorded])
    assert row["info/fuel"] == pytest.approx(actions.mean())
    assert row["success_rate"] == np.mean([x.rewards[-1] > -0.3 for x in recorded if x.truncated])
    assert sorted(recorded[0].info) == ["fuel", "is_success"]
    assert 0 <= evaluate(run, 2)["success_rate"] <= 1
    resets = [(x["gain"], x["options"]) for x in plants.calls(trace, "reset")]
    evaluated = rows(run, "eval")[0]["episodes"] + 2
    assert resets == [(1, None)] * len(recorded) + [(0.5, {"cold": True})] * evaluated


def test_an_intervention_is_stored_as_applied_and_the_controller_is_told(tmp_path):
    (tmp_path / "rising.py").write_text("def act(seen, applied=(3,)): return applied[0] + 1")
    collect(f"{PLANTS}:Guarded", 20, tmp_path / "run", policy=f"{tmp_path}/rising.py:act")
    [recorded] = simple_rl.load_episodes(tmp_path / "run")
    hot, actions = recorded.observations[:-1, 0] > 5.5, recorded.actions[:, 0]
    assert recorded.flags["intervened"].tolist() == hot.tolist()
    assert rows(tmp_path / "run")[0]["intervened_steps"] == hot.sum() > 0
    assert actions[1:] == pytest.approx(np.where(hot[1:], 0, actions[:-1] + 1))


def test_late_steps_are_not_learned_from_and_interventions_are_the_experts():
    steps = episode(np.zeros((5, 2), "f"), np.ones((4, 1), "f"))
    steps.arrays.update({LATE: np.array([np.nan, 1] * 2), INTERVENED: np.array([1] + [np.nan] * 3)})
    codecs = Codecs.of(plants.Oven.observation_space, plants.Oven.action_space)
    buffer = replay_of(codecs, [steps]).buffer()
    assert buffer.training.all().tolist() == buffer.steps.all().tolist() == [0, 2]
    assert np.flatnonzero(buffer.table.expert).tolist() == [0]


def test_a_part_that_is_refused_is_named_and_can_be_ignored(tmp_path):
    (tmp_path / "reader.py").write_text("def act(seen): return len(seen['cook'])")
    arguments = f"{PLANTS}:Signed", 5, tmp_path / "run", f"{tmp_path}/reader.py:act"
    with pytest.raises(simple_rl.UsageError, match=r"Env.ignore = \['cook'\]"):
        collect(*arguments)
    with pytest.raises(simple_rl.UsageError, match="has no part 'chef'"):
        collect(*arguments, bindings=["Env.ignore=['chef']"])
    collect(*arguments, bindings=["Env.ignore=['cook']"])
    [recorded] = simple_rl.load_episodes(tmp_path / "run")
    assert (list(recorded.observations), recorded.actions.tolist()) == (["oven"], [[4]] * 5)


def test_a_vector_env_gets_a_stream_for_each_of_its_envs(tmp_path):
    assert settings_of(env=f"{PLANTS}:bank").real_streams == 3
    collect(f"{PLANTS}:bank", 90, tmp_path)
    assert {len(x.rewards) for x in simple_rl.load_episodes(tmp_path) if x.truncated} == {3, 4, 5}


def test_an_env_that_is_batched_within_serves_as_one():
    single = wrappers.unbatched(gymnasium.make_vec("CartPole-v1", 1))
    assert single.reset(seed=0)[0] in single.observation_space
    assert any(single.step(1)[2] for _ in range(15))
    with pytest.raises(simple_rl.UsageError, match="real_streams = 2"):
        wrappers.unbatched(gymnasium.make_vec("CartPole-v1", 2))


@pytest.mark.parametrize(
    ("binding", "error"),
    [
        ("Env.period=0.1", "set Env.repeatable = False too"),
        ("Env.track={0: 7}", "positions 0 to 1"),
        ("Env.track={0: 0}", "two parts of a Box"),
    ],
)
def test_a_setting_that_makes_no_sense(tmp_path, binding, error):
    with pytest.raises(simple_rl.UsageError, match=error):
        train_tiny(tmp_path, binding, env=plants.Oven)
