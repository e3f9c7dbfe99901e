"""Two sets of episodes, compared over the same number of steps by a test of ranks."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

LEVEL = 0.05  # Of each one-sided test.


class Score(NamedTuple):
    """Of one episode. An evaluation keeps only the sum of its rewards."""

    total: float
    length: int
    cut: bool = False  # By us, before it ended.
    terminated: bool | None = None  # None where that was not recorded.
    rewards: Float[np.ndarray, " length"] | None = None

    def within(self, horizon: float) -> "Score | None":
        """Of its first `horizon` steps, or None if that is not known."""
        if self.length <= horizon:
            return None if self.cut and self.length < horizon else self
        if self.rewards is None:
            return None
        rewards = self.rewards[: int(horizon)]
        return Score(float(rewards.sum()), len(rewards), True, False, rewards)


Scores = Sequence[Score]


@dataclass(frozen=True)
class Comparison:
    ours: Scores
    theirs: Scores
    horizon: float  # The steps of each episode that count: infinite for whole episodes.

    @classmethod
    def of(cls, ours: Scores, theirs: Scores) -> "Comparison":
        """Where an evaluation reached its cap, every episode counts only as far as that."""
        horizon = cap([x for x in (*ours, *theirs) if x.rewards is None])
        ours, theirs = ([y for x in side if (y := x.within(horizon))] for side in (ours, theirs))
        return cls(ours, theirs, horizon)

    @property
    def testable(self) -> bool:
        """Whether even the most extreme order of the returns would be significant."""
        return math.comb(len(self.ours) + len(self.theirs), len(self.ours)) * LEVEL >= 1

    @functools.cached_property
    def sign(self) -> int:
        """1 or -1 where the ranks and the means agree that ours are higher or lower; else 0."""
        if not self.testable:
            return 0
        sign = int(np.sign(mean_return(self.ours) - mean_return(self.theirs)))
        first, second = ([sign * x.total for x in side] for side in (self.ours, self.theirs))
        return sign if sign and p_value(first, second) <= LEVEL + 1e-12 else 0

    @property
    def pays_to_end(self) -> bool:
        """Ours score less only because they last longer, at a cost for each step."""
        if not (self.ours and self.theirs):
            return False
        ours, theirs = reward_per_step(self.ours), reward_per_step(self.theirs)
        return (
            mean_return(self.ours) < mean_return(self.theirs)
            and mean_length(self.ours) > mean_length(self.theirs)
            and terminated_share(self.ours) < terminated_share(self.theirs)
            and ours > theirs
            and not math.isclose(ours, theirs, rel_tol=1e-6)
        )


def cap(scores: Scores) -> float:
    """The length of the longest, if that was cut; else infinity."""
    longest = max((x.length for x in scores), default=0)
    return longest if any(x.cut and x.length == longest for x in scores) else math.inf


def p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Of the one-sided Mann-Whitney test that `first` tends to be the higher.

    It permutes the midranks, since `mannwhitneyu` is wrong for few returns with ties.
    """
    ranks, count = stats.rankdata([*first, *second]), len(first)
    if count == 1:  # SciPy wants two on each side.
        return float(np.mean(ranks >= ranks[0]))
    if len(second) == 1:
        return float(np.mean(ranks <= ranks[-1]))
    result = stats.permutation_test(
        (ranks[:count], ranks[count:]),
        lambda ours, _, axis: ours.sum(axis),
        alternative="greater",
        batch=1000,
        rng=0,
    )
    return float(result.pvalue)


def mean_return(scores: Scores) -> float:
    return float(np.mean([x.total for x in scores]))


def mean_length(scores: Scores) -> float:
    return float(np.mean([x.length for x in scores]))


def reward_per_step(scores: Scores) -> float:
    return mean_return(scores) / mean_length(scores)


def terminated_share(scores: Scores) -> float:
    return float(np.mean([bool(x.terminated) for x in scores]))
