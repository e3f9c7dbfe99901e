"""How observations and actions lie in the arrays that models and policies work on."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import NDArray

from simple_rl.spaces.action_filter import FREE, ActionFilter
from simple_rl.spaces.fields import LARGEST
from simple_rl.spaces.images import FrameShape

FRAME, VECTOR = "frame", "vector"


class Part(NamedTuple):
    """A leaf of the env's space: these dimensions of the flat array, or else a frame."""

    name: str
    dimensions: range = range(0)
    frame: FrameShape | None = None


class LimitArrays(NamedTuple):
    """The low and the high limit of each dimension: a number, or the value of another dimension."""

    numbers: Float[Any, "2 size"]
    sources: Int[Any, "2 size"]  # -1 where it is the number.

    def at(self, flat: Float[Any, "*batch size"]) -> tuple[Any, Any]:
        """For NumPy and JAX arrays alike."""
        where = flat.__array_namespace__().where
        low, high = (where(at < 0, x, flat[..., at.clip(0)]) for x, at in zip(*self, strict=True))
        return low, high


@dataclass(frozen=True)
class Layout:
    """A flat value holds its `reals`, the continuous dimensions, and then for each discrete
    dimension the index of one of its `classes`.

    Images have neither: they are a `frame` of bytes. Where they come with other parts, a value is a
    dict with the frame under `FRAME`, and the flat array under `VECTOR`.
    """

    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    classes: tuple[int, ...] = ()
    frame: FrameShape | None = None
    parts: tuple[Part, ...] = ()
    given: tuple[int, ...] = ()  # The dimensions that actions do not move.
    setpoints: tuple[int, ...] = ()  # Those of them that move nothing, such as prices too.
    limits: tuple[tuple[int, float, float], ...] = ()  # A dimension, and where it is to stay.
    # A dimension, which of its limits (0 or 1), and the dimension whose value that is.
    moving_limits: tuple[tuple[int, int, int], ...] = ()
    # A dimension, and what it is to follow: another dimension, or where that is None, a number.
    tracks: tuple[tuple[int, int | None, float], ...] = ()
    weights: tuple[float, ...] = ()  # Of the tracks' errors, if they are not all 1.
    # A dimension that holds a coming value, and the one that holds the value a step before that.
    ahead: tuple[tuple[int, int], ...] = ()
    # Of actions: the most that each continuous dimension may move in a step, if any is limited; and
    # the dimensions of the observation that say which classes are allowed.
    rates: tuple[float, ...] = ()
    mask: tuple[int, ...] = ()

    @property
    def mixed(self) -> bool:
        return bool(self.frame and self.size)

    @property
    def flat(self) -> "Layout":
        """Of the flat array alone."""
        return dataclasses.replace(self, frame=None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frame[:3] if self.frame else (self.size,)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.frame else np.float32)

    def make(self, array: Callable[[tuple[int, ...], np.dtype[Any]], Any]) -> Any:
        """A value's tree, with `array(shape, dtype)` at each leaf."""
        own = array(self.shape, self.dtype)
        return {FRAME: own, VECTOR: self.flat.make(array)} if self.mixed else own

    @property
    def bytes(self) -> int:
        return 4 * self.size + (math.prod(self.frame[:3]) if self.frame else 0)

    @property
    def reals(self) -> int:
        return len(self.low)

    @property
    def size(self) -> int:
        return self.reals + len(self.classes)

    @property
    def features(self) -> int:
        """The width once the classes are one-hot."""
        return self.reals + sum(self.classes)

    @property
    def is_given(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.size), self.given)

    @property
    def dynamic(self) -> NDArray[np.int64]:
        """The continuous dimensions that take part in the dynamics."""
        return np.setdiff1d(np.arange(self.reals), self.setpoints).astype(int)

    def with_dynamic(
        self, flat: Float[Any, "batch size"], values: Float[Any, "batch dynamic"]
    ) -> Float[Any, "batch size"]:
        places = np.arange(self.size)
        places[self.dynamic] = self.size + np.arange(len(self.dynamic))
        return flat.__array_namespace__().concat([flat, values], axis=-1)[:, places]

    @property
    def limit_arrays(self) -> LimitArrays:
        numbers = np.full((2, self.size), [[-LARGEST], [LARGEST]], np.float32)
        sources = np.full((2, self.size), -1, np.int32)
        for dimension, *ends in self.limits:
            numbers[:, dimension] = ends
        for dimension, side, source in self.moving_limits:
            sources[side, dimension] = source
        return LimitArrays(numbers, sources)

    @property
    def readings(self) -> NDArray[np.int64]:
        """For a setpoint, the dimension that follows it, and for any other dimension, itself."""
        followers = {
            target: dimension for dimension, target, _ in self.tracks if target in self.setpoints
        }
        return np.array(
            [followers.get(dimension, dimension) for dimension in range(self.size)], int
        )

    @property
    def blank(self) -> NDArray[np.float32]:
        """Stands for the action before an episode's first: zeros or `FREE`, and no class."""
        reals = [FREE * (rate < FREE) for rate in self.rates] or [0] * self.reals
        return np.array([*reals, *[-1] * len(self.classes)], np.float32)

    def not_blank(self, action: Float[Any, "*batch size"]) -> Float[Any, "*batch size"]:
        """A valve that stood at exactly 50% must not be taken for one whose position is unknown."""
        return action + np.float32(1e-30) * (np.arange(self.size) < self.reals)

    @property
    def filter(self) -> ActionFilter:
        return ActionFilter.normalized(self.reals, self.classes, self.rates, self.mask)

    def uniform(self, generator: np.random.Generator) -> NDArray[np.float32]:
        reals = generator.uniform(self.low, self.high)
        return np.append(reals, generator.integers(np.array(self.classes, int))).astype(np.float32)


class Layouts(NamedTuple):
    observation: Layout
    action: Layout

    @property
    def flat(self) -> "Layouts":
        return Layouts(self.observation.flat, self.action)


def frame_of(value: Any) -> Any:
    return value[FRAME] if isinstance(value, dict) else value


def vector_of(value: Any) -> Any:
    return value[VECTOR] if isinstance(value, dict) else value


def with_given(value: Any, given: tuple[int, ...], source: Float[Any, "batch size"]) -> Any:
    """A batch of observations, with these dimensions of its flat array taken from `source`."""
    at = np.array(given)
    flat = vector_of(value).at[:, at].set(source[:, at])
    return value | {VECTOR: flat} if isinstance(value, dict) else flat
