"""Animated pictures."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from simple_rl.core.errors import UsageError
from simple_rl.envs import games
from simple_rl.storage import files

FORMATS = (".gif", ".webp")
MAX_FRAMES = 1000
FRAME_MILLISECONDS = 40


def write_video(path: Path, frames: Sequence[Image.Image]) -> None:
    content = io.BytesIO()
    options = {"append_images": frames[1:], "duration": FRAME_MILLISECONDS, "loop": 0}
    frames[0].save(content, path.suffix.removeprefix("."), save_all=len(frames) > 1, **options)
    files.write_atomically(path, content.getvalue())


@contextmanager
def filming(path: Path | None) -> Iterator[Callable[[Any], None] | None]:
    """Gives a function that takes RGB arrays, and writes the first `MAX_FRAMES` at the end."""
    if path is None:
        yield None
        return
    files.check_output(path, FORMATS)
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # So that a node needs no display.
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    games.choose_opengl(rendering=True)
    frames: list[Image.Image] = []

    def add(frame: Any) -> None:
        if frame is not None and len(frames) < MAX_FRAMES:
            frames.append(Image.fromarray(np.asarray(frame, np.uint8)).convert("RGB").quantize())

    yield add
    if not frames:
        raise UsageError("the env rendered nothing with render_mode='rgb_array'")
    write_video(path, frames)
