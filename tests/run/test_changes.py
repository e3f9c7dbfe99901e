"""What was edited between two commands is noticed, and what does not matter is let through."""

import numpy as np
import pytest

import simple_rl
from simple_rl.storage import fingerprints
from tests.support import GENERAL, rows, train_tiny

ENV = """
import gymnasium
import numpy as np

WEIGHT = 1.0


class Level(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.steps += 1
        return action, -WEIGHT * float(action[0]) ** 2, False, self.steps == 10, {}
"""


@pytest.fixture
def train(tmp_path):
    def train(steps, *bindings, code=ENV, **options):
        (tmp_path / "level.py").write_text(code)
        options |= {"config": GENERAL, "env": f"{tmp_path}/level.py:Level", "steps": steps}
        return train_tiny(tmp_path / "run", "Env.kwargs={}", *bindings, **options)

    return train


def test_an_edited_reward_is_refused_and_a_harmless_edit_is_not(train):
    train(20)
    assert train(20, code=f"{ENV}# A comment.")["repeated_steps"] == 0
    for _ in range(2):
        with pytest.raises(simple_rl.UsageError, match=r"has changed.*now pays.*--accept-changes"):
            train(40, code=ENV.replace("1.0", "2.00"))
    status = train(20, code=f"{ENV}UNUSED = 1")
    assert (status["state"], status["repeated_steps"]) == ("finished", 2 + 20)
    assert train(40, code=ENV.replace("1.0", "2.00"), accept_changes=True)["real_steps"] == 40


def test_a_reward_that_changed_outside_the_code_is_seen_in_a_repeat(train, monkeypatch):
    code = ENV.replace("-WEIGHT", "-float(__import__('os').getenv('WEIGHT', 1))")
    train(25, code=code)
    monkeypatch.setenv("WEIGHT", "2")
    with pytest.raises(simple_rl.UsageError, match="now pays"):
        train(40, code=code)


def test_a_rig_is_not_stepped_to_check_an_edit(train):
    before = train(25, "Env.repeatable=False")
    with pytest.raises(simple_rl.UsageError, match=r"level\.py: its code was edited"):
        train(50, "Env.repeatable=False", code=f"{ENV}UNUSED = 1")
    assert train(25, "Env.repeatable=False") == before


def test_scores_under_other_settings_are_not_pooled(train, tmp_path):
    train(20)
    status = train(20, "Eval.max_steps=3")
    before, after = rows(tmp_path / "run", "eval")
    assert (before["steps"], after["steps"], status["eval_steps"]) == (40, 12, 52)
    assert status["eval_return"] == after["return"] == pytest.approx(0.3 * before["return"], 0.5)
    assert train(20, "Eval.max_steps=3") == status
    assert train(20, "Eval.max_steps=3", "Eval.episodes=5")["eval_steps"] == 52 + 9


def test_initial_episodes_that_changed_are_refused_where_they_are_named(train, tmp_path, caplog):
    def write(reward):
        steps = {name: np.zeros((5, 1), "f") for name in ("observations", "next_observations")}
        ends = {"terminals": np.zeros(5, bool), "timeouts": np.arange(5) == 4}
        np.savez(path, actions=np.zeros((5, 1), "f"), rewards=np.full(5, reward), **steps, **ends)

    path = tmp_path / "steps.npz"
    write(1.0)
    train(20, f"SimPLe.initial_episodes='{path}'", "Cloning.steps=0")
    write(2.0)
    with pytest.raises(simple_rl.UsageError, match=r"steps\.npz: new or changed"):
        train(20, f"SimPLe.initial_episodes='{path}'")
    assert simple_rl.train(output_dir=tmp_path / "run", steps=40)["real_steps"] == 40
    assert "keeps to its own copy" in caplog.text


def test_a_scripts_budget_is_no_part_of_its_env(tmp_path):
    def fingerprint(code):
        (tmp_path / "script.py").write_text(code)
        return fingerprints.of_code([str(tmp_path / "script.py")])

    script = f"{ENV}\nSTEPS = 10\nsimple_rl.train(env=Level, steps=STEPS)"
    assert fingerprint(script) == fingerprint(script.replace("STEPS = 10", "STEPS = 20"))
    assert fingerprint(script) != fingerprint(script.replace("** 2", "** 4"))
