import numpy as np
import pytest

from simple_rl.data.reward_signal import informative_steps

GENERATOR = np.random.default_rng(0)
ACTIONS = GENERATOR.uniform(-1, 1, (600, 2))
COST = -0.1 * (ACTIONS**2).sum(1)


@pytest.mark.parametrize(
    ("rewards", "has_endings", "expected"),
    [
        (np.full(600, -1), False, 0),
        (np.full(600, -1), True, 600),
        (np.arange(600) % 200 == 7, False, 30),
        (COST, False, 0),
        (COST + GENERATOR.normal(0, 1e-4, 600), False, 0),
        (COST + (np.arange(600) == 599), False, 600),
        (COST + GENERATOR.normal(0, 0.01, 600), False, 600),
        (-((ACTIONS[:, 0] - 0.3) ** 2), False, 600),
        (-COST, False, 600),
    ],
    ids=[
        *("constant", "a cost of time", "sparse", "control cost", "with noise", "with a goal"),
        *("with a little shaping", "a best action", "a reward for effort"),
    ],
)
def test_rewards_inform_unless_they_are_a_constant_or_a_control_cost(
    rewards, has_endings, expected
):
    assert informative_steps(np.float32(rewards), ACTIONS, has_endings) == expected
