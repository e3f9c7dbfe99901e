import itertools
import math

import numpy as np
import pytest

from simple_rl.analysis.comparison import Comparison, Score, p_value


def whole(*returns):
    return [Score(x, 100) for x in returns]


def collected(rewards, cut=False):
    return Score(sum(rewards), len(rewards), cut, False, np.array(rewards))


@pytest.mark.parametrize("levels", [2, 4, 10**9])
@pytest.mark.parametrize("sizes", [(1, 20), (20, 1), (2, 5), (4, 4), (7, 3)])
def test_the_p_value_is_that_of_counting_every_split(sizes, levels):
    values = np.random.default_rng(levels).integers(levels, size=sum(sizes))

    def wins(chosen):
        ours, theirs = values[list(chosen)][:, None], np.delete(values, chosen)
        return np.sum(ours > theirs) + np.sum(ours == theirs) / 2

    splits = [wins(x) for x in itertools.combinations(range(len(values)), sizes[0])]
    expected = np.mean(np.array(splits) >= splits[0])
    assert p_value(*np.split(values, sizes[:1])) == pytest.approx(expected)


def test_one_rare_success_is_not_significant():
    # The chance that any of 5 successes falls among 10 of 310 episodes.
    expected = 1 - math.comb(305, 10) / math.comb(310, 10)
    assert p_value([1] + [0] * 9, [1] * 4 + [0] * 296) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("ours", "theirs", "testable"),
    [(3, 3, True), (2, 5, True), (1, 19, True), (2, 4, False), (1, 18, False), (0, 30, False)],
)
def test_the_fewest_episodes_that_can_show_anything(ours, theirs, testable):
    found = Comparison.of(whole(*range(100, 100 + ours)), whole(*range(theirs)))
    assert (found.testable, found.sign) == (testable, int(testable))


def test_the_means_must_agree_with_the_ranks():
    usually_ahead, steady = whole(*[10] * 9, -1000), whole(*[5] * 10)
    assert Comparison.of(usually_ahead[:-1], steady).sign == 1
    assert Comparison.of(steady, usually_ahead[:-1]).sign == -1
    assert Comparison.of(usually_ahead, steady).sign == 0
    assert Comparison.of(steady, usually_ahead).sign == 0


def test_at_a_cap_every_episode_counts_as_far_as_that():
    theirs = [collected([1, 2, 4, 8]), collected([1, 1, 1, 9], cut=True), collected([5])]
    found = Comparison.of([Score(6, 3, cut=True)], [*theirs, collected([9, 9], cut=True)])
    assert (found.horizon, [x.total for x in found.theirs]) == (3, [7, 3, 5])


def test_an_unfinished_episode_is_not_pooled_with_whole_ones():
    ours = [*whole(-100, -110), Score(-30, 25, cut=True)]
    found = Comparison.of(ours, [collected([-2] * 100), collected([-2] * 50, cut=True)])
    assert [[x.total for x in side] for side in (found.ours, found.theirs)] == [
        [-100, -110],
        [-200],
    ]
