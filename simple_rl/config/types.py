"""Annotations that give a setting's range."""

from typing import Annotated

from annotated_types import Gt, Interval

Count = Annotated[int, Interval(ge=0, le=10**9)]
Size = Annotated[int, Interval(ge=1, le=10**9)]
Width = Annotated[int, Interval(ge=1, le=16_384)]
Depth = Annotated[int, Interval(ge=1, le=256)]
Share = Annotated[float, Interval(ge=0, le=1)]
Weight = Annotated[float, Interval(ge=0)]
Positive = Annotated[float, Gt(0)]
