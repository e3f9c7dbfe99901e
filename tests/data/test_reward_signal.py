import numpy as np
import pytest

from simple_rl.data.reward_signal import guidance, informative_steps

GENERATOR = np.random.default_rng(0)
ACTIONS = GENERATOR.uniform(-1, 1, (600, 2))
COST = -0.1 * (ACTIONS**2).sum(1)


@pytest.mark.parametrize(
    ("rewards", "has_endings", "expected"),
    [
        (np.full(600, -1), False, 0),
        (np.full(600, -1), True, 600),
        (np.arange(600) % 200 == 7, False, 30),
        ((np.arange(600) % 200 == 7) - 1, False, 30),
        (COST, False, 0),
        (COST + GENERATOR.normal(0, 1e-4, 600), False, 0),
        (COST + (np.arange(600) == 599), False, 600),
        (COST + GENERATOR.normal(0, 0.01, 600), False, 600),
        (-((ACTIONS[:, 0] - 0.3) ** 2), False, 600),
        (-COST, False, 600),
    ],
    ids=[
        *("constant", "a cost of time", "sparse", "shifted", "control cost", "with noise"),
        *("with a goal", "with a little shaping", "a best action", "a reward for effort"),
    ],
)
def test_rewards_inform_unless_they_are_a_constant_or_a_control_cost(
    rewards, has_endings, expected
):
    assert informative_steps(np.float32(rewards), ACTIONS, has_endings) == expected


NOISE, STEPS = GENERATOR.normal(size=9000), np.arange(9000)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        (NOISE[:1000], 1),
        (NOISE, 0),
        (NOISE + STEPS / 3000, 1),
        (NOISE - STEPS / 3000, 0),
        (NOISE + 0.25 * (STEPS >= 4500), 0.5),
        ((NOISE + STEPS / 3000) * (STEPS > 2000), 0),
        (STEPS[:1000] % 50 == 0, 0.2),
    ],
    ids=["young", "stalled", "rising", "falling", "rising a little", "sparse at first", "sparse"],
)
def test_a_reward_guides_if_it_was_dense_from_the_start_and_has_not_stalled(rewards, expected):
    found = guidance(np.float32(rewards), np.zeros((len(rewards), 1)), has_endings=False)
    assert found == pytest.approx(expected, abs=0.07)
