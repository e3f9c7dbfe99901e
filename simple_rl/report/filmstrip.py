"""Image observations, with each real episode above a dream of it."""

import io
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray
from PIL import Image

from simple_rl.data.batches import Batch
from simple_rl.report.animation import FORMATS, write_video
from simple_rl.spaces.codec import Codec, ImageCodec
from simple_rl.spaces.images import FrameShape, Framing, Images
from simple_rl.spaces.layouts import frame_of

SIDE = 160  # Small images are enlarged to about this many pixels.
STRIP_FRAMES = 11


def shows_images(codec: Codec) -> bool:
    """Also where a small image was modelled as a vector."""
    space = codec.space
    plain = (
        isinstance(space, Box) and len(space.shape) in (2, 3) and space.dtype in (np.uint8, bool)
    )
    return plain or codec.images is not None


def write_film(
    path: Path, real: Batch, dreamed: NDArray[Any], codec: Codec, below: bytes | None = None
) -> None:
    """A video with the episodes side by side, or one picture with time running to the right.

    `below` is a PNG to show beneath it.
    """
    both = np.stack([frame_of(real.observations), dreamed], axis=1)
    first = np.repeat(frame_of(real.history.observations)[:, None, -1:], 2, axis=1)
    frames = np.concatenate([first, both], axis=2)
    shown = np.pad(real.mask, [(0, 0), (1, 0)], constant_values=True)
    # [episodes, real and dreamed, steps, height, width, colours]
    tiles = np.array([[[_tile(x, codec) for x in row] for row in rows] for rows in frames])
    tiles *= shown[:, None, :, None, None, None]
    zoom = max(SIDE // max(tiles.shape[3:5]), 1)
    if path.suffix.lower() in FORMATS:
        grids = list(tiles.transpose(2, 1, 0, 3, 4, 5))
    else:
        chosen = tiles[:, :, :: -(-tiles.shape[2] // STRIP_FRAMES)]
        grids = [chosen.reshape(-1, *chosen.shape[2:])]
    pictures = (np.vstack([np.hstack(row) for row in grid]) for grid in grids)
    images = [Image.fromarray(x.repeat(zoom, 0).repeat(zoom, 1)) for x in pictures]
    write_video(
        path, [_above(x, Image.open(io.BytesIO(below))) for x in images] if below else images
    )


def _above(top: Image.Image, bottom: Image.Image) -> Image.Image:
    both = Image.new("RGB", (max(top.width, bottom.width), top.height + bottom.height), "white")
    both.paste(top)
    both.paste(bottom, (0, top.height))
    return both


def _tile(observation: NDArray[Any], codec: Codec) -> NDArray[np.uint8]:
    """Each camera's frame with a border, one above the other."""
    if isinstance(codec, ImageCodec):
        frames = codec.parted(observation.astype(np.uint8))
        framings = [x.framing for x in codec.cameras]
    else:
        assert isinstance(codec.space, Box)
        framings = [Framing(codec.space, Images(size=SIDE))]
        frames = [framings[0].frame(codec.decode(observation))]
    width = max(frame.shape[1] for frame in frames)
    return np.vstack(
        [
            np.pad(
                _colored(x, framing.shape),
                [(1, 1), (1, 1 + width - x.shape[1]), (0, 0)],
                constant_values=128,
            )
            for x, framing in zip(frames, framings, strict=True)
        ]
    )


def _colored(frame: NDArray[np.uint8], shape: FrameShape) -> NDArray[np.uint8]:
    """Channels that are not colours each get one."""
    shades = frame * (255 / (shape.levels - 1))
    if shape.channels not in (1, 3):
        colors = matplotlib.colormaps["tab10"](np.arange(shape.channels) % 10)[:, :3]
        shades = (shades[..., None] * colors).max(axis=2)
    return np.broadcast_to(shades, (*shape[:2], 3)).astype(np.uint8)
