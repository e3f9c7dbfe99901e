"""A model's step responses, as a control engineer would ask for them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray

from simple_rl.analysis.trained_model import TrainedModel, evenly

OPERATING_POINTS, RESPONSE_STEPS = 8, 400


class FOPDT(NamedTuple):
    """First order plus dead time, in rows: `gain * (1 - exp(-(t - dead_time) / time_constant))`."""

    gain: float
    dead_time: float
    time_constant: float

    @classmethod
    def fitted(cls, response: NDArray[Any]) -> "FOPDT":
        """By least squares. `response[0]` is one row after the step."""
        time = np.arange(1, len(response) + 1)
        delays = np.r_[np.arange(0, 20, 0.5), np.arange(20, len(response) / 2, 2)]
        constants = np.geomspace(0.2, 20 * len(response), 240)
        shapes = 1 - np.exp(-np.maximum(time - delays[:, None, None], 0) / constants[:, None])
        along, sizes = shapes @ response, (shapes**2).sum(-1)
        best = np.unravel_index(np.argmax(along**2 / sizes), sizes.shape)
        return cls(float((along / sizes)[best]), float(delays[best[0]]), float(constants[best[1]]))

    @property
    def settles(self) -> bool:
        return self.time_constant < RESPONSE_STEPS / 2


def step_responses(world: TrainedModel) -> Float[np.ndarray, "actions members steps size"]:
    """To a step of one unit of each continuous action, and zero for one that never moved.

    It is a step toward the middle of the data, from real states, less what holding still would do.
    """
    rows, ages = world.data.buffer.steps.all(), np.asarray(world.data.buffer.table.age)
    rows = rows[ages[rows] >= min(world.simulator.frames, ages[rows].max())]  # With a whole past.
    real = world.recorded(evenly(rows, OPERATING_POINTS), 1)
    usual, reals = world.data.replay.statistics().actions, world.codecs.action.layout.reals
    held = np.array(real.actions)
    held[..., :reals] = held[..., :reals].clip(
        usual.mean - usual.deviation, usual.mean + usual.deviation
    )
    sizes = np.where(held[..., :reals] > usual.mean, -0.5, 0.5) * usual.deviation
    given: Any = np.repeat(real.history.observations[:, -1:], RESPONSE_STEPS, axis=1)

    def run(action: NDArray[Any]) -> NDArray[Any]:
        actions: Any = np.repeat(action, RESPONSE_STEPS, axis=1).astype(np.float32)
        return np.asarray(world.forecast(real.history, actions, given).samples)

    still, responses = run(held), []
    for n, size in enumerate(sizes.T[:, 0]):
        moved = run(held + size[:, None, None] * np.eye(held.shape[-1])[n]) - still
        units = size * world.codecs.action.filter().scale[n]
        responses.append((moved / np.where(units == 0, np.inf, units)[:, None, None, None]).mean(0))
    return np.array(responses)
