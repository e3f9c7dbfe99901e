import pytest

from simple_rl.analysis.verdict import verdict
from simple_rl.logs.settings import Log

AHEAD, NEVER_MOVES = Trial(-2, -1, -1.5, 0, {}, {}), {"warnings": ["'vent' never moves"]}


@pytest.mark.parametrize(
    ("facts", "has_policy", "trial", "outcome"),
    [
        ({}, True, AHEAD, "better"),
        ({}, True, AHEAD._replace(low=-2.1), "not shown"),
        ({}, True, None, "not shown"),
        ({}, True, Trial(-2, -4, -5, -3, {}, {}), "worse"),
        (NEVER_MOVES, True, AHEAD, "unsupported"),
        (NEVER_MOVES, False, None, None),
    ],
)
def test_the_outcome_for_a_log(facts, has_policy, trial, outcome):
    assert verdict(Case(Log(), facts, has_policy, None, trial))[0].outcome == outcome
