"""`Limits`: how fast actions may move, and where observations should stay."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import StrictFloat

from simple_rl.config.types import Positive
from simple_rl.core.errors import UsageError
from simple_rl.spaces.action_filter import FREE
from simple_rl.spaces.codec import Codec, Codecs
from simple_rl.spaces.fields import LARGEST

End = StrictFloat | str | None  # A name is that of the part of the observation which holds it.


@dataclass(frozen=True)
class Limits:
    """By key of a Dict or position in a flat Box, in the env's own units."""

    rate: dict[Any, Positive] = field(default_factory=dict)
    observations: dict[Any, tuple[End, End]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, bounds in self.observations.items():
            if _ends(bounds)[0] >= _ends(bounds)[1]:
                raise ValueError(f"the limits of {key!r} must be (low, high), not {bounds!r}")
            if str(key) in bounds:
                raise ValueError(f"{key!r} cannot be its own limit")

    @property
    def names(self) -> list[str]:
        return [end for ends in self.observations.values() for end in ends if isinstance(end, str)]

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
        moving = [
            (dimension, side, _source(seeing, end))
            for key, bounds in self.observations.items()
            for side, end in enumerate(bounds)
            if isinstance(end, str)
            for dimension in _reals(seeing, key, "observations")
        ]
        rates = [FREE] * acting.layout.reals * bool(self.rate)
        for key, rate in self.rate.items():
            for dimension in _reals(acting, key, "rate"):
                rates[dimension] = min(_scaled(acting, dimension, rate), rates[dimension])
        seeing.layout = dataclasses.replace(
            seeing.layout, limits=tuple(limits), moving_limits=tuple(moving)
        )
        acting.layout = dataclasses.replace(acting.layout, rates=tuple(rates))


def _ends(bounds: tuple[End, End]) -> tuple[float, float]:
    low, high = (None if isinstance(end, str) else end for end in bounds)
    return -LARGEST if low is None else float(low), LARGEST if high is None else float(high)


def _source(codec: Codec, name: str) -> int:
    first, *more = _reals(codec, name, "observations")
    if more:
        raise UsageError(f"Limits.observations: the limit {name!r} must be a single number")
    return first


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
