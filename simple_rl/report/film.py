"""Image observations, with each real episode above a dream of it."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray
from PIL import Image

from simple_rl.envs.codec import Codec
from simple_rl.envs.spaces import Space
from simple_rl.pipeline.inspecting import Replayed
from simple_rl.report.video import FORMATS, write_video

SIDE = 160  # Small images are enlarged to about this many pixels.
STRIP_FRAMES = 10


def is_image(space: Space) -> bool:
    return isinstance(space, Box) and len(space.shape) in (2, 3) and space.dtype in (np.uint8, bool)


def write_film(path: Path, replayed: Replayed, codec: Codec) -> None:
    """A video with the episodes side by side, or one picture with time running to the right."""
    both = np.stack([replayed.observations, replayed.dreamed_observations[:, 0]], axis=1)
    starts = np.broadcast_to(replayed.start[:, None, None], (*both.shape[:2], 1, both.shape[-1]))
    flat = np.concatenate([starts, both * replayed.real[:, None, :, None]], axis=2)
    # [episodes, real and dreamed, steps, height, width, colours]
    tiles = np.apply_along_axis(lambda each: _tile(each, codec), -1, flat)
    zoom = max(SIDE // max(tiles.shape[3:5]), 1)
    if path.suffix.lower() in FORMATS:
        grids = list(tiles.transpose(2, 1, 0, 3, 4, 5))
    else:
        chosen = tiles[:, :, :: -(-tiles.shape[2] // STRIP_FRAMES)]
        grids = [chosen.reshape(-1, *chosen.shape[2:])]
    pictures = (np.vstack([np.hstack(row) for row in grid]) for grid in grids)
    write_video(path, [Image.fromarray(x.repeat(zoom, 0).repeat(zoom, 1)) for x in pictures])


def _tile(flat: NDArray[Any], codec: Codec) -> NDArray[np.uint8]:
    """In colour and with a border. Channels that are not colours are drawn over each other."""
    image = np.atleast_3d(codec.decode(flat) * (255 / max(codec.fields[0].high.max(), 1)))
    if image.shape[2] not in (1, 3) and image.shape[0] in (1, 3):
        image = image.transpose(1, 2, 0)
    if image.shape[2] != 3:
        image = image.max(axis=2, keepdims=True).repeat(3, axis=2)
    return np.pad(image.astype(np.uint8), [(1, 1), (1, 1), (0, 0)], constant_values=128)
