"""What stands between a deployed policy and its plant, in Python and in the exported forms alike:
a range check on the readings that go in, and a filter on the actions that come out.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import NDArray

from simple_rl.spaces.codec import Codec
from simple_rl.spaces.fields import LARGEST, Field
from simple_rl.spaces.layouts import FREE, Layout
from simple_rl.storage.archive import Arrays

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
    """The least and the greatest value of each real entry of the observation, in training."""

    low: Reals
    high: Reals

    @classmethod
    def of(cls, codec: Codec, records: Iterable[Arrays], from_log: bool) -> Self:
        """Of episodes' arrays. A log's failed readings do not count."""
        low, high = np.full((2, codec.layout.reals), [[np.inf], [-np.inf]])
        fields = [field for field in codec.flat_fields if not field.discrete]
        for arrays in records if fields else ():
            reals = np.concatenate([x.encode(arrays[x.name]) for x in fields], axis=1)
            reals = np.where(from_log & (reals == NO_DATA), np.nan, reals)
            low, high = np.fmin(low, np.fmin.reduce(reals)), np.fmax(high, np.fmax.reduce(reals))
        return cls(low, high)

    @classmethod
    def union(cls, ranges: Iterable[Self]) -> Self:
        lows, highs = zip(*ranges, strict=True)
        return cls(np.min(lows, axis=0), np.max(highs, axis=0))


class RangeCheck:
    """Tells a failed sensor from a real upset, which must still be acted on."""

    def __init__(self, layout: Layout, data: DataRange, from_log: bool) -> None:
        readings = layout.readings[: layout.reals]  # A setpoint may go where its reading has been.
        low, high = (
            np.minimum(data.low, data.low[readings]),
            np.maximum(data.high, data.high[readings]),
        )
        varied = low < high  # Otherwise the data gives no scale.
        low, high = np.where(low <= high, [low, high], 0)
        if not from_log:  # A better policy, or a worse one, goes where training did not.
            declared = np.nan_to_num([layout.low, layout.high], posinf=0, neginf=0)
            ends = np.vstack([low, high, *declared])
            low, high = ends.min(axis=0, initial=-1), ends.max(axis=0, initial=1)
        margin = np.maximum(SPANS * (high - low), MAGNITUDES * np.maximum(-low, high))
        margin = np.where(varied, margin, np.inf)
        self.low, self.high = np.clip([low - margin, high + margin], -LARGEST, LARGEST).astype("f")
        self._no_data_is_a_fault = low > NO_DATA

    def __call__(self, reals: Float[Any, " reals"]) -> Bool[Any, " reals"]:
        """Which readings are believable. For NumPy and JAX alike."""
        flagged = (reals == NO_DATA) & self._no_data_is_a_fault
        return (self.low <= reals) & (reals <= self.high) & ~flagged


class ActionFilter:
    """Keeps an action within its bounds and rates, whatever was proposed.

    Actions are flat, in the codec's order and the env's own units. For NumPy and JAX alike.
    """

    def __init__(self, codec: Codec, dtype: type[np.floating[Any]]) -> None:
        def flat(of: str) -> NDArray[np.float64]:
            parts = [np.broadcast_to(getattr(x, of), x.shape).ravel() for x in codec.fields]
            return np.concatenate(parts, dtype=float)

        low, high, scale, offset = map(flat, ("low", "high", "scale", "offset"))
        self._scale, self._offset = scale.astype(dtype), offset.astype(dtype)
        self._whole = flat("whole") > 0
        self._low, self._high = _at_least(low, dtype), -_at_least(-high, dtype)
        spacing = np.concatenate([_spacing(field) for field in codec.fields])
        self.rates = _rates(codec.layout, scale, spacing)  # Infinite where there is none.
        # A little less, so that no rounding takes a move past its rate.
        reach = self.rates - np.where(self._whole, np.floor(2 * spacing), 2 * spacing)
        self._reach = np.minimum(reach, 2 * LARGEST).astype(dtype)
        self.middle = self.bounded(self._offset)

    def encode(self, action: Float[Any, " action"]) -> Float[Any, " action"]:
        """To the network's units."""
        return (action - self._offset) / np.where(self._scale > 0, self._scale, 1)

    def decode(self, flat: Float[Any, " action"]) -> Float[Any, " action"]:
        return self.bounded(flat * self._scale + self._offset)

    def bounded(self, action: Float[Any, " action"]) -> Float[Any, " action"]:
        xp = action.__array_namespace__()
        return xp.where(self._whole, action.round(), action).clip(self._low, self._high)

    def rate_limited(
        self, action: Float[Any, " action"], previous: Float[Any, " action"]
    ) -> Float[Any, " action"]:
        """Both are within the bounds, and so the result is too."""
        return action.clip(previous - self._reach, previous + self._reach)


def _at_least(values: NDArray[np.float64], dtype: type[np.floating[Any]]) -> NDArray[Any]:
    """Rounded up to this type."""
    nearest = values.astype(dtype)
    return np.where(nearest < values, np.nextafter(nearest, dtype(np.inf)), nearest)


def _spacing(field: Field) -> NDArray[np.float64]:
    """Of the floats around each entry's largest value."""
    largest = np.ravel(np.abs(field.offset) + field.scale)
    return np.asarray(np.spacing(largest.astype("f2" if field.dtype == "f2" else "f4")), float)


def _rates(
    layout: Layout, scale: NDArray[np.float64], spacing: NDArray[np.float64]
) -> NDArray[np.float64]:
    """As the user gave them: this undoes the margin that `Limits.mark` takes off."""
    scaled = np.pad(layout.rates, (0, layout.size - len(layout.rates)), constant_values=FREE)
    rates = np.where(scaled < FREE, (scaled + 4e-7) * scale + 3 * spacing, np.inf)
    return np.array([float(f"{rate:.12g}") for rate in rates])
