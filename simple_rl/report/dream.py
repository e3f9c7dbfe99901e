"""`dream`: recorded episodes beside the model, on the same actions."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from simple_rl.analysis.trained_model import Replayed, TrainedModel
from simple_rl.report import filmstrip, plots
from simple_rl.report.animation import FORMATS
from simple_rl.spaces.codec import Codec
from simple_rl.spaces.layouts import frame_of, vector_of
from simple_rl.storage import files
from simple_rl.trainer import devices

log = logging.getLogger(__name__)
MAX_ENTRIES = 24
COPIES = 20


@devices.set_up_jax()
def write_dream(run: Path, output: Path, episodes: int = 3, steps: int = 50, skip: int = 0) -> None:
    """Shows the newest episodes, from as near to step `skip` as leaves room for the dream."""
    world = TrainedModel(run)
    shows_images = filmstrip.shows_images(world.codecs.observation)
    format = files.check_output(
        output, (".png", *FORMATS) if shows_images else (".png", ".svg", ".pdf")
    )
    beginnings, remaining = world.buffer.beginnings, np.asarray(world.buffer.table.remaining)
    rows = np.asarray(beginnings.rows[: int(beginnings.size)])
    # An epoch's last episode may be a stump.
    rows = rows[remaining[rows] >= min(steps, np.median(remaining[rows]))][-episodes:]
    rows = rows + np.minimum(skip, np.maximum(remaining[rows] - steps, 0)).astype(np.int32)
    replayed = world.replayed(
        rows, min(steps, remaining[rows].max()), 1 if shows_images else COPIES
    )
    codec = world.codecs.observation
    if not shows_images:
        files.write_atomically(output, _curves(replayed, codec, format))
        return
    below = _curves(replayed.part(vector_of), codec, "png") if codec.layout.mixed else None
    filmstrip.write_film(output, replayed.part(frame_of), codec, below)


def _curves(replayed: Replayed, codec: Codec, format: str) -> bytes:
    labels = codec.labels()
    if len(labels) > MAX_ENTRIES:
        log.info("showing the first %d of %d observation entries", MAX_ENTRIES, len(labels))
    with plots.style():
        return plots.rendered(_figure(replayed, labels[:MAX_ENTRIES], codec.offsets()), format)


def _figure(replayed: Replayed, labels: list[str], offsets: NDArray[Any]) -> Figure:
    columns, rows = len(replayed.start), len(labels) + 2
    figure = Figure(figsize=(1.5 + 3.2 * columns, 0.8 + 1.25 * rows))
    grid = figure.subplots(rows, columns, sharex="col", squeeze=False)
    for column, axes in enumerate(grid.T):
        start, real, rewards, mask, _, dreamed, dreamed_rewards, ends = (
            x[column] for x in replayed
        )
        length = mask.sum()
        real = np.concatenate([start[None], real[:length]]) + offsets
        first = np.broadcast_to(start, (len(dreamed), 1, len(start)))
        dreamed = np.concatenate([first, dreamed[:, :length]], axis=1) + offsets
        for entry in range(len(labels)):
            _compare(axes[entry], 0, real[:, entry], dreamed[..., entry])
        _compare(axes[-2], 1, rewards[:length], dreamed_rewards[:, :length])
        ended = np.maximum.accumulate(ends[:, :length], axis=1).mean(0)
        axes[-1].plot(np.arange(1, length + 1), ended, color=plots.DREAMED)
        axes[-1].set(ylim=(-0.05, 1.05), xlabel="step")
    for axis, label in zip(grid[:, 0], [*labels, "reward", "dreams ended"], strict=True):
        axis.set_ylabel(label, rotation=0, ha="right", va="center")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def _compare(axis: Axes, first: int, real: NDArray[Any], dreamed: NDArray[Any]) -> None:
    """`real` is [steps] and `dreamed` is [copies, steps]."""
    steps = first + np.arange(len(real))
    low, middle, high = np.percentile(dreamed, [5, 50, 95], axis=0)
    axis.plot(steps, real, color=plots.REAL, label="real")
    axis.plot(steps, middle, "--", color=plots.DREAMED, label="dreamed (median)")
    spread = "spread of the dreams (5% to 95%)"
    axis.fill_between(steps, low, high, color=plots.DREAMED, alpha=0.2, linewidth=0, label=spread)
