"""Runs a step many times in one compiled loop, coming back to the host about once a second."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpy.typing import NDArray

from simple_rl.trainer import devices, hosts
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.devices import Devices
from simple_rl.trainer.tasks import Scalars

log = logging.getLogger(__name__)

LONGEST_SLICE = 1024
SLICE_SECONDS = 1.0

Reports = dict[str, NDArray[np.float32]]  # What each step reported: [steps], by name.


class Clock(NamedTuple):
    """Where an iteration stands in the run."""

    key: PRNGKeyArray
    iteration: Int[Array, ""]
    rate_factor: Float[Array, ""]


# (state, data, clock) to (state, report).
Iteration = Callable[[Any, Any, Clock], tuple[Any, Scalars]]


class Ramp(NamedTuple):
    """A factor on the learning rate: `start` at step `first`, on a line to `end` at `last`."""

    first: Any = 0
    last: Any = 1
    start: Any = 1.0
    end: Any = 1.0

    def at(self, step: Int[Array, ""]) -> Float[Array, ""]:
        share = jnp.clip((step - self.first) / jnp.maximum(self.last - self.first, 1), 0, 1)
        return jnp.asarray(self.start + share * (self.end - self.start), jnp.float32)


class NotFinite(FloatingPointError):
    def __init__(self, name: str, step: int) -> None:
        super().__init__(f"{name} is not finite")
        self.step = step


class Slices:
    """A step's key comes from its number, so where the slices fall changes no result."""

    def __init__(self, step: Iteration, name: str, seed: int, layout: Devices) -> None:
        outputs = None, devices.everywhere()
        self._loop = compiled(name, _loop, step, layout, out_shardings=outputs)
        self._name, self._seed, self._layout = name, np.uint32(seed), layout
        self._count, self._tells_memory = 1, jax.device_count() > 1

    def compile(self, state: Any, data: Any) -> None:
        self._loop.lower(*self._arguments(state, devices.replicate(data), Ramp(), 0, 0)).compile()

    def run(
        self, state: Any, data: Any, first: int, last: int, ramp: Ramp | None = None
    ) -> Iterator[tuple[Any, int, Reports]]:
        """After each slice: the state, the number of the next step, and the slice's reports."""
        data = devices.replicate(data)
        while first < last:
            count, began = min(self._count, last - first), time.monotonic()
            arguments = self._arguments(state, data, ramp or Ramp(), first, count)
            self._tell_memory(arguments)
            state, reports = self._loop(*arguments)
            reports = {name: np.asarray(values)[:count] for name, values in reports.items()}
            fitting = int(count * SLICE_SECONDS / (time.monotonic() - began))
            self._count = hosts.agreed(max(1, min(fitting, 32 * self._count, LONGEST_SLICE)))
            _check_finite(reports, first)
            first += count
            yield state, first, reports

    def _arguments(self, state: Any, data: Any, ramp: Ramp, first: int, count: int) -> Any:
        ramp = Ramp(*np.array(ramp[:2], np.int32), *np.array(ramp[2:], np.float32))
        return self._layout.placed(state), data, self._seed, ramp, np.int32(first), np.int32(count)

    def _tell_memory(self, arguments: Any) -> None:
        """Once, and only where there are devices to share the load."""
        if self._tells_memory:
            self._tells_memory = False
            sizes = self._loop.lower(*arguments).compile().memory_analysis()
            needed = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
            megabytes = (needed + sizes.temp_size_in_bytes) / 1e6
            count = jax.device_count()
            log.info("%s needs %.1f MB on each of %d devices", self._name, megabytes, count)


def _loop(
    step: Iteration,
    layout: Devices,
    state: Any,
    data: Any,
    seed: Any,
    ramp: Ramp,
    first: Any,
    count: Any,
) -> Any:
    @jax.jit  # So that the shapes and the loop below share one trace.
    def numbered(state: Any, data: Any, number: Int[Array, ""]) -> tuple[Any, Scalars]:
        return step(state, data, Clock(devices.key_at(seed, number), number, ramp.at(number)))

    def body(index: Int[Array, ""], carry: Any) -> Any:
        state, report = numbered(carry[0], data, first + index)
        if jax.device_count() > 1:
            state = jax.lax.with_sharding_constraint(state, layout.shardings(state))
        return state, {name: carry[1][name].at[index].set(report[name]) for name in report}

    names = numbered.eval_shape(state, data, first)[1]
    reports = {name: jnp.zeros(LONGEST_SLICE, jnp.float32) for name in names}
    return jax.lax.fori_loop(jnp.int32(0), count, body, (state, reports))


def add_up(totals: dict[str, float], reports: Reports) -> dict[str, float]:
    """Step by step, so that rounding does not depend on the slices. It counts the "steps" too."""
    for name, values in reports.items():
        totals = totals | {name: float(np.cumsum([totals.get(name, 0.0), *values.tolist()])[-1])}
    return totals | {"steps": totals.get("steps", 0) + len(values)} if reports else totals


def _check_finite(reports: Reports, first: int) -> None:
    bad = [
        (int(np.argmin(finite)), "loss" not in name, name)
        for name, values in reports.items()
        if not (finite := np.isfinite(values)).all()
    ]
    if bad:
        index, _, name = min(bad)
        raise NotFinite(name, first + index)
