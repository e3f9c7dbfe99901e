"""The band about an ensemble's forecast: measured errors by horizon, and the members' spread."""

import warnings
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from simple_rl.data.batches import Buffer, Table
from simple_rl.models.model import BAND, WorldModel
from simple_rl.nets.layers import parameter
from simple_rl.spaces.layouts import Layout
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.tasks import Frozen

RUNS, OCTAVES = 48, 8  # The longest run has 255 steps.
SPREAD = 1.8  # The members share their data, so they differ less than they err.


class Band(Frozen):
    errors: Float[Array, "octaves size"]  # As a deviation, at 1, 2, 4... steps ahead.

    @classmethod
    def blank(cls, size: int) -> Self:
        return cls(parameter(np.zeros((OCTAVES, size))))

    @classmethod
    def of(cls, model: WorldModel, buffer: Buffer, layout: Layout, history: int) -> Self:
        """By the 90% quantile of free runs' errors, which is taken never to fall with the horizon.

        Held-out stretches are short. So runs from anywhere count too, wherever they err more.
        """
        quantiles = []
        for rows, held_out in (buffer.held_out.all(), True), (buffer.steps.all(), False):
            rows = rows[np.linspace(0, len(rows) - 1, RUNS).astype(int)]
            run = compiled("free_run_errors", _errors, layout, history)
            errors, within = map(np.asarray, run(model, buffer.table, rows))
            errors = np.where(within[..., None] | (not held_out), errors, np.nan)
            octaves = [errors[:, 2**n // 4 : 2 ** (n + 1) - 1] for n in range(OCTAVES)]
            with warnings.catch_warnings(action="ignore"):  # An octave may have no step.
                quantiles.append([np.nanquantile(x, 0.9, (0, 1)) for x in octaves])
        errors = np.maximum.accumulate(np.nan_to_num(quantiles).max(0)) / BAND
        return cls(parameter(errors))

    def deviation(
        self, runs: Float[Array, "batch members steps size"]
    ) -> Float[Array, "batch steps size"]:
        octave = np.log2(np.arange(runs.shape[2]) + 1).astype(int).clip(max=OCTAVES - 1)
        return jnp.maximum(self.errors[octave], SPREAD * jnp.sqrt(runs.var(1) + 1e-30))


def _errors(
    layout: Layout, history: int, model: WorldModel, table: Table, rows: Int[Array, " runs"]
) -> tuple[Array, Array]:
    """NaN past an episode's end; and whether each step is still on the first one's side."""
    real = table.batch(rows, history, 2**OCTAVES - 1, masked=True)
    mean = model.forecast(*real[:3], layout, devices.key_at(0), 1).mean
    exists = jnp.arange(mean.shape[1]) < table.remaining[rows, None]
    errors = jnp.where(exists[..., None], jnp.abs(mean - real.observations), jnp.nan)
    return errors, jnp.cumprod(real.mask, axis=1) > 0
