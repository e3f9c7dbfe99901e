"""What normalisers are set by: summaries of the training steps."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Summary(NamedTuple):
    """Of each column of some data."""

    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    resting: Any = 0.0  # The share of the values that are exactly the median.
    graded: Any = True  # Whether it takes more values than a flag or a switch does.
    magnitude: Any = 1.0  # The mean absolute value.

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Summary":
        values = values.astype(np.float64)
        known: Any = ~np.isnan(values)
        if known.all():
            known = True
        else:  # A column with no reading at all counts as zeros.
            values, known = np.nan_to_num(values), known | ~known.any(0)
        low = values.min(0, initial=np.inf, where=known)
        high = values.max(0, initial=-np.inf, where=known)
        deviation = np.where(low < high, values.std(0, where=known), 0)
        sample = values[:: len(values) // 1000 + 1]
        resting = (sample == np.median(sample, 0)).mean(0) if len(sample) else 0.0
        graded = np.count_nonzero(np.diff(np.sort(sample, 0), axis=0), axis=0) > 2
        mean, magnitude = (x.mean(0, where=known) for x in (values, np.abs(values)))
        return cls(mean, deviation, low, high, resting, graded, magnitude)


class Statistics(NamedTuple):
    """Of the continuous dimensions. `changes` are those of observations in one step."""

    observations: Summary
    changes: Summary
    rewards: Summary
    actions: Summary
    # For images: a sample of the earliest frames, which therefore soon stops changing.
    frames: NDArray[Any] = np.zeros(0)
    # A sample of the steps: the continuous dimensions after each, and then its reward.
    outcomes: NDArray[Any] = np.zeros((0, 1))

    def spike_scaled(self) -> "Statistics":
        """With larger deviations for the dimensions that mostly rest, such as contact forces.

        Divided by its own small deviation, a rare spike would drown the other inputs. So the range,
        times twice the square of the resting share, is added. Those that also flicker from step to
        step say little of what comes next, so together they get the weight of one.
        """
        seen = self.observations
        flicker = np.minimum(self.changes.deviation / np.maximum(seen.deviation, 1e-30), 1)
        crowd = (seen.resting * flicker) ** 2 * seen.graded

        def widened(x: Summary) -> Summary:
            spikes = (2 + crowd * crowd.sum()) * (x.high - x.low) * x.resting**2
            return x._replace(deviation=x.deviation + spikes)

        return self._replace(observations=widened(seen), changes=widened(self.changes))
