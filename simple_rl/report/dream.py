"""`dream`: recorded episodes beside the model, on the same actions."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.data.batches import Batch
from simple_rl.models.model import BAND, Forecast
from simple_rl.report import filmstrip, plots
from simple_rl.report.animation import FORMATS
from simple_rl.spaces.codec import Codec
from simple_rl.spaces.layouts import frame_of, vector_of
from simple_rl.storage import files
from simple_rl.trainer import devices

log = logging.getLogger(__name__)
MAX_DIMENSIONS = 24
SAMPLES = 20


@devices.set_up_jax()
def write_dream(run: Path, output: Path, episodes: int = 3, steps: int = 50, skip: int = 0) -> None:
    """Shows the newest episodes, from as near to step `skip` as leaves room for the dream."""
    world = TrainedModel(run)
    shows_images = filmstrip.shows_images(world.codecs.observation)
    format = files.check_output(
        output, (".png", *FORMATS) if shows_images else (".png", ".svg", ".pdf")
    )
    buffer, codec = world.data.buffer, world.codecs.observation
    rows, remaining = buffer.beginnings.all(), np.asarray(buffer.table.remaining)
    # An epoch's last episode may be a stump.
    rows = rows[remaining[rows] >= min(steps, np.median(remaining[rows]))][-episodes:]
    later = np.minimum(skip, np.maximum(remaining[rows] - steps, 0)).astype(np.int32)
    rows = np.asarray(buffer.table.shifted(rows, later))  # type: ignore[arg-type]
    samples = 1 if shows_images else SAMPLES
    real, forecast = world.replayed(rows, min(steps, remaining[rows].max()), samples)
    if not shows_images:
        files.write_atomically(output, _curves(real, forecast, codec, format))
        return
    below = _curves(real, forecast, codec, "png") if codec.layout.mixed else None
    filmstrip.write_film(output, real, frame_of(forecast.samples)[:, 0], codec, below)


def _curves(real: Batch, forecast: Forecast, codec: Codec, format: str) -> bytes:
    layout, labels = codec.layout, codec.labels()
    present = [n for n in range(len(labels)) if n not in dict(layout.ahead)]
    if len(present) > MAX_DIMENSIONS:
        log.info("showing %d of %d observation dimensions", MAX_DIMENSIONS, len(present))
    shown = sorted(present, key=lambda n: n in layout.given)[:MAX_DIMENSIONS]
    with plots.style():
        figure = _figure(real, forecast, {n: labels[n] for n in shown}, codec.offsets())
        return plots.rendered(figure, format)


def _figure(
    real: Batch, forecast: Forecast, labels: dict[int, str], offsets: NDArray[Any]
) -> Figure:
    columns, rows = len(real.mask), len(labels) + 2
    figure = Figure(figsize=(1.5 + 3.2 * columns, 0.8 + 1.25 * rows))
    grid = figure.subplots(rows, columns, sharex="col", squeeze=False)
    first = vector_of(real.history.observations)[:, -1:]
    parts = real.observations, forecast.mean
    seen, mean = (np.concatenate([first, vector_of(x)], axis=1) + offsets for x in parts)
    margin = BAND * np.pad(vector_of(forecast.deviation), [(0, 0), (1, 0), (0, 0)])
    for column, axes in enumerate(grid.T):
        steps = np.arange(int(real.mask[column].sum()) + 1)
        for axis, n in zip(axes, labels, strict=False):
            curves = (x[column, steps, n] for x in (seen, mean, margin))
            plots.free_run(axis, steps, *curves, label="real")
        rewards = (x[column, steps[:-1]] for x in (real.rewards, forecast.reward))
        plots.free_run(axes[-2], steps[1:], *rewards)
        axes[-1].plot(steps[1:], forecast.ended[column, steps[:-1]], color=plots.DREAMED)
        axes[-1].set(ylim=(-0.05, 1.05), xlabel="step")
    for axis, label in zip(grid[:, 0], [*labels.values(), "reward", "dreams ended"], strict=True):
        axis.set_ylabel(label, rotation=0, ha="right", va="center")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
