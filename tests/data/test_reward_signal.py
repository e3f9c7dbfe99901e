import numpy as np
import pytest

from simple_rl.data.reward_signal import informative_steps


@pytest.mark.parametrize(
    ("paid", "expected"),
    [
        (lambda x, goal: -0.1 * (x**2).sum(1), 0),
        (lambda x, goal: -1 - np.abs(x[:, 0]), 0),
        (lambda x, goal: -1 - np.abs(x[:, 0]) + 100 * goal, 1000),
        (lambda x, goal: -((x - 0.5) ** 2).sum(1), 1000),
        (lambda x, goal: (x**2).sum(1), 1000),
        (lambda x, goal: np.sin(np.arange(1000)) / 100 - (x**2).sum(1), 1000),
    ],
    ids=[
        "effort",
        "effort and time",
        "a rare goal",
        "a best action",
        "a gain",
        "effort and the state",
    ],
)
def test_a_cost_on_effort_is_no_evidence(paid, expected):
    actions = np.random.default_rng(0).uniform(-1, 1, (1000, 2)).astype(np.float32)
    rewards = np.float32(paid(actions, np.isin(np.arange(1000), [400, 700, 999])))
    assert informative_steps(rewards, actions, has_endings=False) == expected
