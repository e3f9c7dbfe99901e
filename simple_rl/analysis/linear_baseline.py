"""The linear model that a log's model is set beside: a stable ARX model, by least squares."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from simple_rl.analysis.trained_model import TrainedModel, evenly
from simple_rl.data.batches import Batch
from simple_rl.models import arx

STEPS, RUNS, RUN_STEPS = 8192, 64, 80  # That it is fitted on, and that choose its order.


def stable_linear(world: TrainedModel, real: Batch) -> Float[Any, "runs steps size"] | None:
    """Its free runs from these histories. None if no order is stable."""
    layout, rows = world.simulator.layout, world.data.buffer.training.all()
    seen, taken = (getattr(world.data.replay.statistics(), x) for x in ("observations", "actions"))
    given = np.isin(np.arange(layout.size), layout.dynamic) & layout.is_given

    def regressors(batch: Batch) -> arx.Regressors:
        history = batch.history.completed(np.float32(seen.mean))  # type: ignore[arg-type]
        readings = np.concatenate([history.observations, batch.observations], axis=1)
        actions = np.concatenate([history.actions, batch.actions], axis=1)
        readings, actions = (
            (x - usual.mean) / np.where(usual.deviation > 0, usual.deviation, 1)
            for x, usual in ((readings, seen), (actions, taken))
        )
        inputs = np.concatenate([actions, np.nan_to_num(readings[:, :-1, given])], axis=-1)
        past, following = np.split(readings[..., ~layout.is_given], [-batch.mask.shape[1]], axis=1)
        return arx.Regressors(past, inputs, np.where(batch.mask[..., None], following, np.nan))

    steps = regressors(world.recorded(evenly(rows, min(len(rows), STEPS)), 1))
    runs = regressors(world.recorded(evenly(rows, RUNS), RUN_STEPS))
    models = [arx.ARX.fitted(steps, lags) for lags in arx.orders(steps)]
    if not (stable := [model for model in models if model.is_stable]):
        return None
    best = min(stable, key=lambda model: np.log(arx.rms(model.errors(runs)) + 1e-9).sum())
    found, (past, inputs, _) = np.zeros(real.observations.shape), regressors(real)
    found[..., ~layout.is_given] = best.run(jnp.asarray(past), jnp.asarray(inputs))
    return found * seen.deviation + seen.mean
