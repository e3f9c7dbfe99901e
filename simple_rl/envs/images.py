"""Turns an env's images into frames: small arrays of bytes with the channels last."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray
from PIL import Image

from simple_rl.config.kinds import Range
from simple_rl.envs import spaces
from simple_rl.process.errors import UsageError

MAX_CHANNELS = 64
AXES = (2, 3, 4)  # With four, the first is that of stacked images.
GREY = np.array([[19595], [38470], [7471]], np.float32) / 2**16  # Pillow's, after ITU-R 601.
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


def looks_like_image(space: spaces.Space) -> bool:
    """Small grids of numbers, and any that bytes might not do justice to, count as vectors."""
    if not isinstance(space, Box) or len(space.shape) not in AXES:
        return False
    *sides, channels = _channels_last(space.shape, None)
    smallest = 16 if np.dtype(space.dtype).kind == "f" else 8
    in_range = (space.low == 0).all() and np.unique(space.high).tolist() in ([1], [255])
    plain = space.dtype == np.uint8 or in_range
    return bool(plain and min(sides) >= smallest and channels <= MAX_CHANNELS)


def only_image(space: spaces.Space) -> tuple[spaces.Path, Box]:
    """The observation's one part, and where it is."""
    (path, leaf), *others = spaces.leaves(space)
    if others:
        raise UsageError(
            f"an image must be the whole observation, but the space is {space}. Wrap the env in "
            "gymnasium.wrappers.TransformObservation to keep the image alone, with any numbers "
            "painted into further channels; or pass --config base to read it all as one vector"
        )
    if not isinstance(leaf, Box) or len(leaf.shape) not in AXES or not leaf.is_bounded():
        raise UsageError(
            f"these settings need images, as a bounded Box of two to four axes, but the "
            f"observations are {space}; for vectors pass --config base"
        )
    return path, leaf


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
        for axis in (1, 0):  # Pillow rounds after each.
            if self._whole[axis] != self.shape[axis]:
                weights = _bilinear(self._whole[axis], self.shape[axis])
                image = xp.moveaxis(
                    xp.floor(xp.moveaxis(image, axis, -1) @ weights + 0.5), -1, axis
                )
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
    """[before, after]: what Pillow makes of each single pixel of a row."""
    pixels = Image.fromarray(np.eye(before, dtype=np.float32))
    return np.asarray(pixels.resize((after, before), Image.Resampling.BILINEAR))


def _resized(
    image: NDArray[np.uint8], size: tuple[int, int], method: Image.Resampling
) -> NDArray[np.uint8]:
    if image.shape[:2] == size:
        return np.ascontiguousarray(image)
    planes = [
        Image.fromarray(plane).resize(size[::-1], method) for plane in image.transpose(2, 0, 1)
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
