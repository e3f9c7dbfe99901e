"""Whole runs that have to learn something."""

import re
from collections import Counter

import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import simple_rl
from simple_rl.analysis.scoring import evaluate
from simple_rl.data.batches import History
from tests import probes
from tests.support import PROBES, ROOT, TINY, rows, slow, train_at_full_speed

EXAMPLES = ROOT / "docs" / "examples"


def test_cartpole_is_learned_and_nothing_compiles_twice(tmp_path):
    shorter = "--set=SimPLe.n_epochs=3", "--set=Eval.every=1", "--set=Eval.episodes=3"
    log = train_at_full_speed(tmp_path, "--config=cartpole", *shorter)
    assert rows(tmp_path, "collect")[0]["return"] < 40
    assert rows(tmp_path, "eval")[-1]["real_steps"] == 750
    assert rows(tmp_path, "eval")[-1]["return"] > 200
    compiled = Counter(re.findall(r"Compiling jit\((\w+)\)", log))
    assert {"act", "policy", "world_model"} <= set(compiled)
    assert set(compiled.values()) == {1}


@pytest.mark.parametrize("model", ["@Ensemble()", slow("None")])
def test_a_truncation_bootstraps_and_a_termination_does_not(tmp_path, model):
    bindings = [f"SimPLe.model={model}", "PPO.discount=0.5", "policy/Optimizer.learning_rate=0.01"]
    bindings += ["world_model/Trainer.first_steps=2000", "Dreams.iterations=100", "Eval.episodes=0"]
    bindings += ["SimPLe.n_epochs=20"] if model == "None" else []
    simple_rl.train(TINY, tmp_path, bindings=bindings, env=probes.Fork)
    states = History(np.float32([[[0]], [[1]]]), np.zeros((2, 0, 1)))
    values = jax.jit(lambda policy: policy.value(states))(simple_rl.load_policy(tmp_path).network)
    assert values.tolist() == pytest.approx([1, 2], abs=0.15)


@pytest.mark.slow
def test_memory_learns_what_one_observation_hides(tmp_path):
    train_at_full_speed(tmp_path, "--config=memory", f"--env={PROBES}:Puck", "--steps=1000")
    assert rows(tmp_path, "policy")[-1]["trust"] > 0.3
    assert evaluate(tmp_path, episodes=20)["mean_return"] > -4  # With no damping, about -12.


@pytest.mark.slow
def test_the_worked_example(tmp_path):
    train_at_full_speed(tmp_path, "--config", EXAMPLES / "tank.gin")
    assert rows(tmp_path, "collect")[0]["return"] < -15
    assert evaluate(tmp_path, episodes=5)["mean_return"] > -6
    with pytest.raises(simple_rl.UsageError, match="give --env"):
        evaluate(tmp_path / "policy.safetensors")
    assert b"tank" not in (tmp_path / "policy.safetensors").read_bytes()
    check_env(simple_rl.load_world(tmp_path), skip_render_check=True)


def test_the_example_of_a_model_and_a_learner_from_outside(tmp_path, caplog):
    bindings = ["Eval.max_steps=10", "Eval.episodes=2"]
    status = simple_rl.train(
        EXAMPLES / "extension.gin", tmp_path, bindings=bindings, env=probes.Slope
    )
    assert status["eval_return"] > -11  # The best is -10, and chance gives -30.
    assert "no episode ended in the epoch's 200 steps" in caplog.text
    assert "2 of 2 episodes had not ended at the cap of 10 steps" in caplog.text
    world = simple_rl.load_world(tmp_path)
    start, _ = world.reset(seed=0)
    assert world.step(np.float32([4]))[0] == pytest.approx(0.5 * start + 0.4, abs=0.05)
