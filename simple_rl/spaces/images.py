"""Turns an env's images into frames: small arrays of bytes with the channels last."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray
from PIL import Image

from simple_rl.config.ranges import Range
from simple_rl.core.errors import UsageError
from simple_rl.spaces import structure

MAX_CHANNELS = 64
AXES = (2, 3, 4)  # With four, the first is that of stacked images.
GREY = np.array([[19595], [38470], [7471]], np.float32) / 2**16  # Pillow's, after ITU-R 601.
HALF_WORD = 2**11
Side = Annotated[int, Range(1, 512)]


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

    def frame(self, image: NDArray[Any]) -> NDArray[np.uint8]:
        if image.dtype != np.uint8 or (self._low, self._gain) != (0, 1):
            image = np.rint((image - self._low) * self._gain).clip(0, self.shape.levels - 1)
        image = np.moveaxis(image, -3, -1) if self._moved else image
        image = np.concatenate(image, axis=-1) if image.ndim == 4 else np.atleast_3d(image)
        image = image.astype(np.uint8)
        if self._greyed:
            image = np.asarray(Image.fromarray(image).convert("L"))[..., None]
        # Unlike a box filter, this keeps where within a pixel a small thing is.
        return _resized(image, self.shape[:2], Image.Resampling.BILINEAR)

    def traced(self, image: Any) -> Any:
        """`frame` in plain arithmetic, for an array of floats that JAX is tracing."""
        xp = image.__array_namespace__()
        image = ((image - self._low) * self._gain).round().clip(0, self.shape.levels - 1)
        image = xp.moveaxis(image, -3, -1) if self._moved else image
        image = (xp.moveaxis(image, 0, -2) if image.ndim == 4 else image).reshape(self._whole)
        if self._greyed:
            image = xp.floor(image @ GREY + 0.5)
        for axis in _passes(self._whole, self.shape):
            if self._whole[axis] != self.shape[axis]:
                # Pillow's weights have 22 bits. In two halves, float32 adds them up exactly.
                high, low = divmod(_bilinear(self._whole[axis], self.shape[axis]), HALF_WORD)
                rows = xp.moveaxis(image, axis, -1)
                total = rows @ high + xp.floor(rows @ low / HALF_WORD)
                image = xp.moveaxis(xp.floor(total / HALF_WORD + 0.5), -1, axis)
        return image.astype(np.uint8)

    def image(self, frame: NDArray[np.uint8]) -> NDArray[Any]:
        """A member of the space. What resizing and greying took does not come back."""
        enlarged = _resized(frame, self._whole[:2], Image.Resampling.NEAREST)
        image = np.broadcast_to(enlarged, self._whole) / self._gain + self._low
        if len(self._space.shape) == 4:
            image = np.stack(np.split(image, self._space.shape[0], axis=-1))
        image = (np.moveaxis(image, -1, -3) if self._moved else image).reshape(self._space.shape)
        image = image if np.dtype(self._space.dtype).kind == "f" else np.rint(image)
        return np.asarray(image.clip(self._space.low, self._space.high), self._space.dtype)


def _bilinear(before: int, after: int) -> NDArray[np.float32]:
    """[before, after]: the share of each pixel of a row in each new one, in Pillow's integers."""
    zoom = before / after
    distance = np.arange(before)[:, None] + 0.5 - (np.arange(after) + 0.5) * zoom
    shares = np.maximum(1 - np.abs(distance) / max(zoom, 1), 0)
    return np.asarray(np.floor(shares / shares.sum(0) * HALF_WORD**2 + 0.5), np.float32)


def _passes(before: tuple[int, ...], after: tuple[int, ...]) -> tuple[int, int]:
    """The axes in the order of their resizing, which rounds after each. It is Pillow 13's own."""
    return (0, 1) if before[0] - after[0] > max(2 * (before[1] - after[1]), 0) else (1, 0)


def _resized(
    image: NDArray[np.uint8], size: tuple[int, int], method: Image.Resampling
) -> NDArray[np.uint8]:
    if image.shape[:2] == size:
        return np.ascontiguousarray(image)
    halfway = (image.shape[1], size[0]) if _passes(image.shape, size)[1] else (size[1], len(image))
    planes = [
        Image.fromarray(plane).resize(halfway, method).resize(size[::-1], method)
        for plane in image.transpose(2, 0, 1)
    ]
    return np.stack([np.asarray(plane) for plane in planes], axis=-1)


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
