import subprocess
import sys
from contextlib import closing
from itertools import groupby

import gym
import numpy as np
import pytest

from simple_rl import Error, UsageError
from simple_rl.envs import wrappers
from simple_rl.envs.making import Env, maker
from simple_rl.envs.pool import EnvPool
from simple_rl.envs.stepping import play, random_behavior
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.layouts import Layout
from tests import probes
from tests.support import PROBES


def played(env, limit=600, seed=0):
    with closing(EnvPool(Env(), lambda: env)) as envs:
        codecs = Codecs.of(*envs.spaces[:2])
        behavior = random_behavior(codecs.layouts.action)
        return list(play(envs.clients[0], codecs, behavior, seed, limit, "episode 7"))


def test_a_file_and_its_kwargs(tmp_path):
    file = tmp_path / "my env.py"
    file.write_text("import gymnasium\ndef make(g):\n    return gymnasium.make('Pendulum-v1', g=g)")
    assert maker(Env(f"{file}:make", {"g": 3.0}))().unwrapped.g == 3


def test_a_module_that_registers_its_env(tmp_path, monkeypatch):
    code = "import gymnasium\ngymnasium.register('Mine-v0', 'tests.probes:Fork')"
    (tmp_path / "registers_mine.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    assert isinstance(maker(Env("registers_mine:Mine-v0"))().unwrapped, probes.Fork)


def test_mujoco():
    assert played(maker(Env("Hopper-v5"))())[-1].terminated


def test_gym_with_five_values():
    steps = played(maker(Env("Pendulum-v1", legacy_gym=True))())
    assert (len(steps), steps[-1].terminated, steps[-1].truncated) == (200, False, True)


class FourValues(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, timed_out):
        self.info = {"TimeLimit.truncated": timed_out}

    def seed(self, seed):
        self.random = np.random.default_rng(seed)

    def reset(self):
        return self.random.random(2)

    def step(self, action):
        return self.random.random(2), 1, True, self.info


@pytest.mark.parametrize("timed_out", [False, True])
def test_gym_with_four_values(timed_out):
    gym.register(f"Four{timed_out}-v0", entry_point=FourValues, kwargs={"timed_out": timed_out})
    [by_id] = played(maker(Env(f"Four{timed_out}-v0", legacy_gym=True))())
    [by_factory] = played(maker(Env(), lambda: FourValues(timed_out))())
    assert (by_id.terminated, by_id.truncated) == (not timed_out, timed_out)
    np.testing.assert_equal(by_id, by_factory)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Env("Cartpole-v1"), "did you mean CartPole-v1"),
        (Env(f"{PROBES}:fork"), "did you mean Fork"),
        (Env("nowhere.py:make"), "nowhere.py does not exist"),
        (Env("nowhere:Mine-v0"), "cannot import the module nowhere"),
        (Env("CartPole-v1", {"mass": 1}), "does not take these arguments.*mass"),
        (Env(), "give --env"),
    ],
)
def test_an_env_that_cannot_be_found(settings, expected):
    with pytest.raises(UsageError, match=expected):
        maker(settings)()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    with pytest.raises(UsageError, match=r"pip install 'gym.*' 'shimmy"):
        maker(Env("CartPole-v1", legacy_gym=True))()


def test_random_actions_are_held_for_a_heavy_tailed_while():
    choose = random_behavior(Layout((-1,), (1,)), longest_hold=8)(0)
    holds = np.array(
        [len(list(run)) for _, run in groupby(choose(None, None).item() for _ in range(20_000))]
    )
    assert holds.max() == 8
    assert [np.mean(holds == n) for n in (1, 2)] == pytest.approx([0.608, 0.152], abs=0.02)


def test_a_reused_buffer_is_copied():
    steps = played(probes.Slope(), limit=3)
    assert len({step.observation["observations"].item() for step in steps}) == 3


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (lambda step: (step[0] * np.nan, *step[1:]), "observations holds nan"),
        (lambda step: (step[0][:3], *step[1:]), r"shape \(3,\).*needs \(4,\)"),
        (lambda step: (None, *step[1:]), "observations is not numeric"),
        (lambda step: (step[0], np.inf, *step[2:]), "the reward is inf"),
        (lambda step: (step[0], np.ones(2), *step[2:]), r"shape \(2,\).*TransformReward$"),
        (lambda step: step[:4], r"step must return \(observation, reward, terminated"),
        (lambda step: 1 / 0, "(?s)Traceback.*probes.py.*ZeroDivisionError"),
    ],
)
def test_a_fault_names_episode_and_step(hook, expected):
    with pytest.raises(Error, match=expected) as raised:
        played(probes.Watched(hook))
    assert "episode 7, step 0" in str(raised.value)


def test_a_reset_without_info_is_told_what_to_return():
    env = probes.Slope()
    env.reset = lambda seed: np.zeros(2)
    with pytest.raises(Error, match=r"reset must return \(observation, info\)"):
        played(env)


def test_what_old_gym_makes_itself_can_be_played_and_filmed():
    assert played(maker(Env(), lambda: gym.make("CartPole-v1"))())[-1].terminated

    class Filmable(FourValues):
        def render(self, mode="human"):
            return np.full((2, 2, 3), 0.5) if mode == "rgb_array" else None

    env = maker(Env(kwargs={"render_mode": "rgb_array"}), lambda: Filmable(False))()
    assert wrappers.rendered(env).tolist() == np.full((2, 2, 3), 127).tolist()


def test_atari_memory_is_not_blended_like_a_screen():
    env = maker(Env("ALE/Pong-v5", {"obs_type": "ram"}, atari_100k=True))()
    env.reset(seed=0)
    assert all((env.step(2)[0] == env.unwrapped.ale.getRAM()).all() for _ in range(30))


def test_an_id_that_a_package_registers():
    with pytest.raises(UsageError, match=r"'FetchReach-v4'\. If .* --env PACKAGE:FetchReach-v4"):
        maker(Env("FetchReach-v4"))()
    script = (
        "from simple_rl.envs import making; making.check_named(making.Env('PongNoFrameskip-v4'))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
