"""A policy beside its baseline, on pairs of episodes that share a seed: a paired t test.

Where few pairs fit the budget, each is cut into blocks of steps, as in the method of batch means.
Blocks of one episode are not independent, so most of the pairs must then agree as well.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import stats

from simple_rl.analysis.comparison import LEVEL, Score

LEAST_SAMPLES, SHORTEST_BLOCK = 8, 25

Differences = Float[np.ndarray, " steps"]


@dataclass(frozen=True)
class Pairs:
    ours: list[Score]
    theirs: list[Score]

    @property
    def gains(self) -> list[float]:
        return [float(each.sum()) for each in self._differences]

    @property
    def interval(self) -> tuple[float, float]:
        """Of the mean gain in an episode. Each end is a one-sided bound at `LEVEL`."""
        pairs = self._differences
        if len(pairs) < 2:
            return -math.inf, math.inf
        most = max(min(map(len, pairs)) // SHORTEST_BLOCK, 1)
        blocks = min(math.ceil(LEAST_SAMPLES / len(pairs)), most)
        samples = [blocks * x.sum() for each in pairs for x in np.array_split(each, blocks)]
        half = stats.t.ppf(1 - LEVEL, len(samples) - 1) * stats.sem(samples)
        return float(np.mean(samples) - half), float(np.mean(samples) + half)

    @property
    def sign(self) -> int:
        """1 or -1 where ours are shown to be higher or lower; else 0."""
        low, high = self.interval
        sign = int(low > 0) - int(high < 0)
        return sign if sum(np.sign(self.gains) == sign) > sum(np.sign(self.gains) == -sign) else 0

    @property
    def _differences(self) -> list[Differences]:
        """After an episode's end, its rewards are 0. After a cut they are unknown."""
        found = []
        for pair in zip(self.ours, self.theirs, strict=True):
            length = min([max(x.length for x in pair), *(x.length for x in pair if x.cut)])
            ours, theirs = (np.pad(np.asarray(x.rewards), (0, length))[:length] for x in pair)
            found.append(ours - theirs)
        return found
