"""The action filter: bounds, rate limits and masks, between any policy and its env."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import NDArray

from simple_rl.spaces.fields import LARGEST, Field

FREE = 2.0  # As a normalised rate, the whole range. As a previous action, that there was none.
MASKED = -1e30  # The logit of a discrete action that must not be taken.

Action = Float[Any, "*batch action"]


@dataclass(frozen=True)
class ActionFilter:
    """Clips a flat action to `[max(low, previous - reach), min(high, previous + reach)]`.

    Networks use it in their normalised units, in dreams and in the env alike. What reaches an env
    or leaves a deployed policy passes it again in the env's own units, so that no rounding on the
    way takes it past a limit. It works on NumPy and JAX arrays alike.
    """

    low: NDArray[Any]
    high: NDArray[Any]
    rates: NDArray[Any]  # Infinite where there is no limit.
    reach: NDArray[Any]  # The rates, less a margin for rounding.
    whole: NDArray[np.bool_]
    scale: NDArray[Any]  # A normalised action times this, plus the offset, is in these units.
    offset: NDArray[Any]
    classes: tuple[int, ...] = ()
    mask: tuple[int, ...] = ()  # The dimensions of the observation that hold the action mask.

    @classmethod
    def normalized(
        cls, reals: int, classes: tuple[int, ...], rates: tuple[float, ...], mask: tuple[int, ...]
    ) -> Self:
        ones = np.ones(reals + len(classes), np.float32)
        low = np.array([-1] * reals + [0] * len(classes), np.float32)
        high = np.array([1] * reals + [count - 1 for count in classes], np.float32)
        reach = np.array([*rates, *[LARGEST] * (len(ones) - len(rates))], np.float32)
        return cls(low, high, reach, reach, ones == 0, ones, 0 * ones, classes, mask)

    @classmethod
    def in_env_units(cls, fields: list[Field], rates: tuple[float, ...], dtype: Any) -> Self:
        """`rates` are normalised, and `dtype` is that in which the filter will compute."""

        def flat(of: str) -> NDArray[np.float64]:
            parts = [np.broadcast_to(getattr(x, of), x.shape).ravel() for x in fields]
            return np.concatenate(parts, dtype=float)

        low, high, scale, offset, spacing = map(flat, ("low", "high", "scale", "offset", "spacing"))
        whole, limits = flat("whole") > 0, np.full(len(low), math.inf)
        for dimension, rate in enumerate(rates):
            limits[dimension] = f"{rate * scale[dimension]:.12g}" if rate < FREE else math.inf
        limits = np.where(whole, limits.round(), limits)
        reach = np.clip(
            limits - np.where(whole, np.floor(2 * spacing), 2 * spacing), 0, 2 * LARGEST
        )
        bounds = _at_least(low, dtype), -_at_least(-high, dtype)
        return cls(*bounds, limits, dtype(reach), whole, dtype(scale), dtype(offset))

    def __call__(self, action: Action, previous: Action | None = None) -> Action:
        """A `previous` action must be one that has passed this filter, or `FREE`."""
        if self.whole.any():
            action = action.__array_namespace__().where(self.whole, action.round(), action)
        return action.clip(*((self.low, self.high) if previous is None else self.window(previous)))

    def window(self, previous: Action) -> tuple[Action, Action]:
        """The lowest and the highest action that may follow."""
        reach = self.reach + np.float32(LARGEST) * (previous > self.high + self.scale / 2)
        low, high = previous - reach, previous + reach
        return low.clip(self.low, self.high), high.clip(self.low, self.high)

    def squash(self, choice: Action, previous: Action) -> Action:
        """Maps [-1, 1] linearly onto the window. Unlike a clip, it has a gradient everywhere."""
        low, high = self.window(previous)
        moved = (low + (choice + 1) / 2 * (high - low)).clip(low, high)
        return choice.__array_namespace__().where(self.rates < FREE, moved, choice)

    def unsquash(self, action: Action, previous: Action) -> Action:
        """The choice that `squash` turns into a recorded action, or else into the nearest to it."""
        low, high = self.window(previous)
        choice = (2 * (action - low) / (high - low).clip(1e-30) - 1).clip(-1, 1)
        return action.__array_namespace__().where(self.rates < FREE, choice, action)

    def allowed(self, observation: Float[Any, "*batch size"]) -> Bool[Any, "*batch classes"]:
        """By the mask. A discrete dimension that would have no action has all."""
        marked = observation[..., np.array(self.mask)] > 0.5
        dimension = np.repeat(np.arange(len(self.classes)), self.classes)
        return marked | (marked @ np.float32(dimension[:, None] == dimension) == 0)

    def masked(
        self, logits: Float[Any, "*batch classes"], observation: Float[Any, "*batch size"]
    ) -> Float[Any, "*batch classes"]:
        if not self.mask:
            return logits
        return logits.__array_namespace__().where(self.allowed(observation), logits, MASKED)

    def encode(self, action: Action) -> Action:
        return (action - self.offset) / np.where(self.scale > 0, self.scale, 1)

    def standing(self, action: Action) -> Action:
        """As `encode`, but never quite 0, which a policy would take for a blank."""
        return self.encode(action) + np.float32(1e-30) * ~self.whole

    def decode(self, normalized: Action) -> Action:
        return normalized * self.scale + self.offset

    @property
    def middle(self) -> Action:
        return self(self.offset)


def _at_least(values: NDArray[np.float64], dtype: Any) -> NDArray[Any]:
    """Rounded up to this type."""
    nearest = values.astype(dtype)
    return np.where(nearest < values, np.nextafter(nearest, dtype(np.inf)), nearest)
