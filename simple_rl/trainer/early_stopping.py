"""Early stopping: held-out error decides when training ends, and with which weights."""

from typing import Any, NamedTuple, Self

import numpy as np

SLACK = 1.1  # An error within this factor of the best is as good, and later weights are preferred.


class EarlyStopping(NamedTuple):
    every: int  # Steps between evaluations.
    patience: int  # So many in a row that are clearly worse than the best end the training.


class Best(NamedTuple):
    """Part of a checkpoint, so that a resumed run decides as an untouched one does."""

    weights: Any
    error: Any  # The lowest so far.
    misses: Any  # Evaluations in a row that were clearly worse.

    @classmethod
    def first(cls, weights: Any) -> Self:
        return cls(weights, np.finfo(np.float32).max / 2, np.int32(0))

    def after(self, weights: Any, error: float) -> Self:
        if error <= SLACK * self.error if self.error >= 0 else error <= self.error / SLACK:
            return type(self)(weights, np.float32(min(error, self.error)), np.int32(0))
        return self._replace(misses=np.int32(self.misses + 1))
