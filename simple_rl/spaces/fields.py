"""The leaves of a space: each checks its own values, and scales them."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.spaces import structure
from simple_rl.spaces.images import Framing, Images
from simple_rl.spaces.structure import MASK

LARGEST = 1e30  # Leaves room to add and subtract in float32. A bound past this means "unbounded".


class Field:
    """One leaf of a space. A flat dimension is `(value - offset) / scale`."""

    def __init__(self, role: str, path: structure.Path, space: structure.Space) -> None:
        self.path, self.space = path, space
        self.name = "/".join(map(str, (role, *path)))
        self.shape: tuple[int, ...] = space.shape or ()
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(space.dtype)
        self.whole = self.dtype.kind != "f"
        self.discrete = not isinstance(space, gym_spaces.Box) or self.dtype.kind == "b"
        self.low, self.high = bounds(space)
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        self.offset, self.scale = np.zeros(self.shape), np.ones(self.shape)
        if self.discrete:
            self.offset = low
        elif role == "actions":
            if not (np.abs([low, high]) < (2**53 if self.whole else LARGEST)).all():
                raise UsageError(
                    f"the action space {space} is unbounded; declare the range that the policy "
                    "may use, in the env or in a gymnasium.ActionWrapper"
                )
            # Half a unit more gives the outermost whole numbers their fair share.
            self.offset, self.scale = (low + high) / 2, (high - low + self.whole) / 2

    @property
    def spacing(self) -> NDArray[Any]:
        """Of the floats around the largest value of each dimension."""
        largest = np.abs(self.offset) + self.scale
        return np.asarray(np.spacing(largest.astype("f2" if self.dtype == "f2" else "f4")))

    def check(self, value: Any, leading: tuple[int, ...] = ()) -> NDArray[Any]:
        """A copy in the space's own type. The ValueError says what does not fit."""
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{self.name} is not numeric: {value!r:.80}")
        if array.shape != (*leading, *self.shape):
            raise ValueError(
                f"{self.name} has shape {array.shape}, "
                f"but the space {self.space} needs {(*leading, *self.shape)}"
            )

        def refuse(wrong: NDArray[np.bool_], why: str) -> None:
            if wrong.any():
                row = f" in row {np.argwhere(wrong)[0, 0]}" if leading else ""
                raise ValueError(f"{self.name} holds {array[wrong][0]}{row}{why}")

        if array.dtype.kind == "f":
            refuse(
                ~(np.abs(array) < np.float64(LARGEST)),
                f"; values must be finite and below {LARGEST}",
            )
        copy = array.astype(self.dtype)
        if self.whole:
            refuse(copy != array, f", which is no {self.dtype}")
        if self.discrete or self.name.startswith("actions"):
            # Logs kept in another precision may miss a bound by a rounding error.
            slack = 0 if self.whole else 1e-6 * (self.scale + np.abs(self.offset))
            outside = (copy < self.low - slack) | (copy > self.high + slack)
            if outside.any():
                refuse(outside, f", outside {self.space}")
        return copy

    def encode(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """[steps, *shape] to [steps, size]."""
        flat = (values - self.offset) / np.where(self.scale > 0, self.scale, 1)
        return np.asarray(flat, np.float32).reshape(len(values), self.size)

    def decode(self, flat: NDArray[Any]) -> Any:
        """[size] to a member of the space."""
        value = flat.reshape(self.shape) * self.scale + self.offset
        value = np.clip(np.rint(value) if self.whole else value, self.low, self.high)
        return self.member(np.asarray(value).astype(self.dtype))

    def member(self, array: NDArray[Any]) -> Any:
        array = np.asarray(array)
        return array.item() if isinstance(self.space, gym_spaces.Discrete) else array

    def trace(self, flat: Any) -> Any:
        """As `decode`, for an array that JAX is tracing, and so in 32 bits."""
        value = flat.reshape(self.shape) * np.float32(self.scale) + np.float32(self.offset)
        return value.round().astype(np.int32) if self.whole else value


class MaskField(Field):
    """An action mask that comes beside the observation, and is kept as one more part of it."""

    def __init__(self, size: int) -> None:
        super().__init__("observations", (MASK,), gym_spaces.MultiBinary(size))

    def check(self, value: Any, leading: tuple[int, ...] = ()) -> NDArray[Any]:
        """With none, all is allowed."""
        if value is None:
            return np.ones((*leading, self.size), self.dtype)
        return super().check(value if leading else flat_mask(value), leading)


def flat_mask(value: Any) -> NDArray[Any]:
    """One for each discrete dimension, as Gymnasium has them, is joined into one."""
    parts = value if isinstance(value, list | tuple) and len(value) else [value]
    return np.concatenate([np.ravel(part) for part in parts])


class ImageField(Field):
    """Its values are kept as frames, and a frame is taken wherever an image is."""

    def __init__(self, path: structure.Path, space: gym_spaces.Box, images: Images) -> None:
        super().__init__("observations", path, space)
        self.framing = Framing(space, images)

    def check(self, value: Any, leading: tuple[int, ...] = ()) -> NDArray[Any]:
        array, shape = np.asarray(value), (*leading, *self.framing.shape[:3])
        if array.shape == shape and array.dtype == np.uint8:
            return array.copy()
        images = super().check(array, leading).reshape(-1, *self.shape)
        return np.array([self.framing.frame(image) for image in images], np.uint8).reshape(shape)

    def decode(self, flat: NDArray[Any]) -> Any:
        return self.framing.image(flat)

    def trace(self, flat: Any) -> Any:
        return flat


def bounds(space: structure.Space) -> tuple[NDArray[Any], NDArray[Any]]:
    match space:
        case gym_spaces.Box() if space.dtype != bool:
            return space.low, space.high
        case gym_spaces.Discrete():
            return np.array(int(space.start)), np.array(int(space.start) + int(space.n) - 1)
        case gym_spaces.MultiDiscrete():
            return space.start.astype(int), space.start.astype(int) + space.nvec.astype(int) - 1
    return np.zeros(space.shape or (), int), np.ones(space.shape or (), int)
