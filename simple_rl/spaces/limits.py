"""`Limits`: how fast actions may move, and where observations should stay."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from simple_rl.config.types import Positive
from simple_rl.core.errors import UsageError
from simple_rl.spaces.action_filter import FREE
from simple_rl.spaces.codec import Codec, Codecs
from simple_rl.spaces.fields import LARGEST


@dataclass(frozen=True)
class Limits:
    """By key of a Dict or position in a flat Box, in the env's own units."""

    rate: dict[Any, Positive] = field(default_factory=dict)
    observations: dict[Any, tuple[float | None, float | None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, bounds in self.observations.items():
            if _ends(bounds)[0] >= _ends(bounds)[1]:
                raise ValueError(f"the limits of {key!r} must be (low, high), not {bounds!r}")

    def mark(self, codecs: Codecs) -> None:
        """Puts them into the layouts, from where policies and learners read them."""
        seeing, acting = codecs
        limits = [
            (dimension, *_ends(bounds))
            for key, bounds in self.observations.items()
            for dimension in _reals(seeing, key, "observations")
        ]
        if given := {dimension for dimension, *_ in limits} & {*seeing.layout.given}:
            name = seeing.labels()[min(given)]
            raise UsageError(f"Limits.observations: {name} is given, so no action can move it")
        rates = [FREE] * acting.layout.reals * bool(self.rate)
        for key, rate in self.rate.items():
            for dimension in _reals(acting, key, "rate"):
                rates[dimension] = min(_scaled(acting, dimension, rate), rates[dimension])
        seeing.layout = dataclasses.replace(seeing.layout, limits=tuple(limits))
        acting.layout = dataclasses.replace(acting.layout, rates=tuple(rates))


def _ends(bounds: tuple[float | None, float | None]) -> tuple[float, float]:
    low, high = bounds
    return -LARGEST if low is None else float(low), LARGEST if high is None else float(high)


def _reals(codec: Codec, key: Any, setting: str) -> tuple[int, ...]:
    try:
        dimensions = codec.dimensions([key])
    except UsageError as error:
        raise UsageError(f"Limits.{setting}: {error}") from error
    if max(dimensions) >= codec.layout.reals:
        raise UsageError(f"Limits.{setting}: {key!r} is discrete, and only a Box can be limited")
    return dimensions


def _scaled(codec: Codec, dimension: int, rate: float) -> float:
    part, index = [(x, at) for x in codec.fields for at in np.ndindex(x.shape)][dimension]
    allowed, scale = math.floor(rate) if part.whole else rate, float(part.scale[index])
    if allowed <= 4 * part.spacing[index]:
        raise UsageError(
            f"Limits.rate: {codec.labels()[dimension]} cannot move as little as {rate}"
        )
    return allowed / scale if scale else FREE
