"""Tells a failed sensor from a real upset, in a deployed policy: in Python, C and ONNX alike."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from simple_rl.data.episodes import EpisodeBatch
from simple_rl.spaces.codec import Codec
from simple_rl.spaces.fields import LARGEST
from simple_rl.spaces.layouts import Layout

# A reading is absurd if it lies beyond the data's range by more than both of these: so many times
# the range's width, and so many times its largest magnitude.
SPANS, MAGNITUDES = 20, 3
NO_DATA = -9999.0  # What loggers and gateways send for a failed sensor.

Reals = Float[np.ndarray[Any, Any], " reals"]


class ObservationRefused(ValueError):
    """The policy will not act on this observation. Hold `action` until a good one comes."""

    def __init__(self, reason: str, action: Any = None) -> None:
        super().__init__(reason)
        self.action = action


class DataRange(NamedTuple):
    """The range that each continuous dimension of the observation had in training."""

    low: Reals
    high: Reals

    @classmethod
    def of(cls, codec: Codec, batches: Iterable[EpisodeBatch], from_log: bool) -> Self:
        """A log's failed readings do not count."""
        low, high = np.full((2, codec.layout.reals), [[np.inf], [-np.inf]])
        fields = [field for field in codec.flat_fields if not field.discrete]
        for arrays, *_ in batches if fields else ():
            reals = np.concatenate([x.encode(arrays[x.name]) for x in fields], axis=1)
            reals = np.where(from_log & (reals == NO_DATA), np.nan, reals)
            low, high = np.fmin(low, np.fmin.reduce(reals)), np.fmax(high, np.fmax.reduce(reals))
        return cls(low, high)

    @classmethod
    def union(cls, ranges: Iterable[Self]) -> Self:
        lows, highs = zip(*ranges, strict=True)
        return cls(np.min(lows, axis=0), np.max(highs, axis=0))


class RangeCheck:
    def __init__(
        self, layout: Layout, data: DataRange, from_log: bool, valid: Iterable[Sequence[Any]] = ()
    ) -> None:
        """`valid` has the dimension and the two ends of each sensor whose range is stated."""
        readings = layout.readings[: layout.reals]  # A setpoint may go where its reading has been.
        low = np.minimum(data.low, data.low[readings])
        high = np.maximum(data.high, data.high[readings])
        varied = low < high  # Otherwise the data gives no scale.
        low, high = np.where(low <= high, [low, high], 0)
        if not from_log:  # A better policy, or a worse one, goes where training did not.
            declared = np.nan_to_num([layout.low, layout.high], posinf=0, neginf=0)
            ends = np.vstack([low, high, *declared])
            low, high = ends.min(axis=0, initial=-1), ends.max(axis=0, initial=1)
        margin = np.maximum(SPANS * (high - low), MAGNITUDES * np.maximum(-low, high))
        margin = np.where(varied, margin, np.inf)
        self.low, self.high = np.clip([low - margin, high + margin], -LARGEST, LARGEST).astype("f")
        for dimension, least, most in valid:
            self.low[dimension], self.high[dimension] = least, most
        self._no_data_is_a_fault = low > NO_DATA

    def __call__(self, reals: Float[Any, " reals"]) -> Bool[Any, " reals"]:
        """Which readings are believable. For NumPy and JAX alike."""
        flagged = (reals == NO_DATA) & self._no_data_is_a_fault
        return (self.low <= reals) & (reals <= self.high) & ~flagged
