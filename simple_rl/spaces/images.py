"""Turns an env's images into frames: small arrays of bytes with the channels last."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from annotated_types import Interval
from gymnasium.spaces import Box
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.spaces import structure

MAX_CHANNELS = 64
AXES = (2, 3, 4)  # With four, the first is that of stacked images.
GREY = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R 601.

Side = Annotated[int, Interval(ge=1, le=512)]


@dataclass(frozen=True)
class Images:
    # (height, width), or the most that the longer side may have.
    size: Side | tuple[Side, Side] = 48
    grey: bool = False
    channels_first: bool | None = None  # By default, as the shape suggests.


class FrameShape(NamedTuple):
    height: int
    width: int
    channels: int
    levels: int  # 2 where pixels are only on or off, or else 256.


def looks_like_image(space: structure.Space) -> bool:
    """Small grids of numbers, and any that bytes might not do justice to, count as vectors."""
    if not isinstance(space, Box) or len(space.shape) not in AXES:
        return False
    *sides, channels = _channels_last(space.shape, None)
    smallest = 16 if np.dtype(space.dtype).kind == "f" else 8
    in_range = (space.low == 0).all() and np.unique(space.high).tolist() in ([1], [255])
    plain = space.dtype == np.uint8 or in_range
    return bool(plain and min(sides) >= smallest and channels <= MAX_CHANNELS)


def is_picture(space: structure.Space) -> bool:
    """Whether it has an image's shape, whatever its values are: depths, say, or signed shades."""
    if not isinstance(space, Box) or len(space.shape) not in AXES:
        return False
    *sides, channels = _channels_last(space.shape, None)
    return min(sides) >= 16 and channels <= MAX_CHANNELS


def cameras(space: structure.Space) -> list[tuple[structure.Path, Box]]:
    """The parts that are read as images where some must be. Alone, any bounded grid will do."""
    leaves = list(structure.leaves(space))
    found = [
        (path, leaf)
        for path, leaf in leaves
        if isinstance(leaf, Box) and len(leaf.shape) in AXES and leaf.is_bounded()
        if len(leaves) == 1 or looks_like_image(leaf) or is_picture(leaf)
    ]
    if not found:
        raise UsageError(
            f"these settings need images, as a bounded Box of two to four axes, but the "
            f"observations are {space}; for vectors pass --config general"
        )
    return found


class Framing:
    """The way from the members of one space to frames, and roughly back."""

    def __init__(self, space: Box, settings: Images) -> None:
        self._space = space
        self._whole = height, width, channels = _channels_last(space.shape, settings.channels_first)
        self._moved = _is_channels_first(space.shape, settings.channels_first)
        self._greyed = settings.grey and channels == 3 and len(space.shape) == 3
        if channels > MAX_CHANNELS:
            raise UsageError(f"the images have {channels} channels; the limit is {MAX_CHANNELS}")
        if isinstance(settings.size, int):
            zoom = min(settings.size / max(height, width), 1)
            size = max(round(height * zoom), 1), max(round(width * zoom), 1)
        else:
            size = settings.size[0], settings.size[1]
        self._low, span = float(space.low.min()), float(space.high.max()) - float(space.low.min())
        untouched = size == (height, width) and not self._greyed
        binary = untouched and (self._low, span) == (0, 1) and np.dtype(space.dtype).kind != "f"
        self.shape = FrameShape(*size, 1 if self._greyed else channels, 2 if binary else 256)
        self._gain = (self.shape.levels - 1) / (span or 1)
        if space.dtype == np.uint8 and untouched:  # So that an image is its own frame.
            self._low, self._gain = 0.0, 1.0

    def __str__(self) -> str:
        order = "first" if self._moved else "last"
        layout = f", with channels {order}," if len(self._space.shape) > 2 else ""
        return f"images of {self._space.shape}{layout} become frames of {self.shape[:3]}"

    def frame(self, image: Any) -> Any:
        """In plain arithmetic, for NumPy and JAX alike, so that the exported forms agree."""
        xp = image.__array_namespace__()
        if image.dtype != np.uint8 or (self._low, self._gain) != (0, 1):
            image = ((image - self._low) * self._gain).round().clip(0, self.shape.levels - 1)
        image = xp.moveaxis(image, -3, -1) if self._moved else image
        image = (xp.moveaxis(image, 0, -2) if image.ndim == 4 else image).reshape(self._whole)
        if self._whole != self.shape[:3]:
            image = image.astype(np.float32)
            for axis in (0, 1):
                if self._whole[axis] != self.shape[axis]:
                    weights = _bilinear(self._whole[axis], self.shape[axis])
                    image = xp.moveaxis(xp.tensordot(weights, image, (1, axis)), 0, axis)
            # Just under a half, so that the order of a sum does not decide a tie.
            image = xp.floor((image @ GREY if self._greyed else image) + 0.4993)
        return image.astype(np.uint8)

    def image(self, frame: NDArray[np.uint8]) -> NDArray[Any]:
        """A member of the space. What resizing and greying took does not come back."""
        rows, columns = (
            (2 * np.arange(self._whole[axis]) + 1) * self.shape[axis] // (2 * self._whole[axis])
            for axis in (0, 1)
        )
        enlarged = frame[rows][:, columns]
        image = np.broadcast_to(enlarged, self._whole) / self._gain + self._low
        if len(self._space.shape) == 4:
            image = np.stack(np.split(image, self._space.shape[0], axis=-1))
        image = (np.moveaxis(image, -1, -3) if self._moved else image).reshape(self._space.shape)
        image = image if np.dtype(self._space.dtype).kind == "f" else np.rint(image)
        return np.asarray(image.clip(self._space.low, self._space.high), self._space.dtype)


@functools.cache
def _bilinear(before: int, after: int) -> NDArray[np.float32]:
    """[after, before]: an antialiased triangle filter, which keeps a small thing's position."""
    zoom = before / after
    distance = np.arange(before) + 0.5 - (np.arange(after)[:, None] + 0.5) * zoom
    shares = np.maximum(1 - np.abs(distance) / max(zoom, 1), 0)
    return np.asarray(shares / shares.sum(1, keepdims=True), np.float32)


def _is_channels_first(shape: tuple[int, ...], stated: bool | None) -> bool:
    """Unless stated: two equal neighbours are the sides, or else the shorter end is no side."""
    shape = shape[-3:]
    if len(shape) == 2 or stated is not None:
        return len(shape) == 3 and bool(stated)
    return shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])


def _channels_last(shape: tuple[int, ...], stated: bool | None) -> tuple[int, int, int]:
    if len(shape) == 4:
        height, width, channels = _channels_last(shape[1:], stated)
        return height, width, shape[0] * channels
    if _is_channels_first(shape, stated):
        return shape[1], shape[2], shape[0]
    return shape[0], shape[1], (*shape, 1)[2]
