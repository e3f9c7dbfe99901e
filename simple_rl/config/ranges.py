"""Annotations that give a setting's range, and the check of a value against its annotation."""

import collections.abc
import math
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    open: bool = False  # Whether the ends themselves are left out.

    def __contains__(self, value: float) -> bool:
        return self.low < value < self.high if self.open else self.low <= value <= self.high

    def __str__(self) -> str:
        if math.isinf(self.high):
            return f"above {self.low}" if self.open else f"of at least {self.low}"
        return f"{'strictly ' if self.open else ''}between {self.low:,} and {self.high:,}"


Count = Annotated[int, Range(0, 10**9)]
Size = Annotated[int, Range(1, 10**9)]
Width = Annotated[int, Range(1, 16_384)]
Depth = Annotated[int, Range(1, 256)]
Share = Annotated[float, Range(0, 1)]
Positive = Annotated[float, Range(0, open=True)]
Weight = Annotated[float, Range(0)]


class Mismatch(Exception):
    pass


def conform(value: Any, kind: Any) -> Any:
    """The value as its kind holds it (1 as 1.0, 1e3 as 1000, a list as a tuple), or Mismatch."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
    if origin is Annotated:
        value = conform(value, arguments[0])
        fits = all(value in each for each in arguments[1:] if isinstance(each, Range))
    elif origin in (typing.Union, types.UnionType):
        for option in arguments:
            try:
                return conform(value, option)
            except Mismatch:
                continue
        fits = False
    elif origin is Literal:
        fits = value in arguments
    elif origin is tuple:
        fits = isinstance(value, list | tuple) and (
            ... in arguments or len(value) == len(arguments)
        )
        if fits:
            kinds = arguments[:1] * len(value) if ... in arguments else arguments
            return tuple(map(conform, value, kinds))
    elif origin is collections.abc.Callable:
        fits = callable(value)
    elif kind in (int, float):
        fits = number and kind(value) == value
        value = kind(value) if fits else value
    else:
        fits = (
            kind is Any or not isinstance(origin or kind, type) or isinstance(value, origin or kind)
        )
    if not fits:
        raise Mismatch
    return value


def describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return " ".join([describe(arguments[0]), *map(str, arguments[1:])])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(describe, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        count = "" if ... in arguments else f" of {len(arguments)}"
        return f"a list{count}, each {describe(arguments[0])}"
    words = {
        int: "a whole number",
        float: "a number",
        bool: "True or False",
        str: "text in quotes",
        dict: "a dict",
        type(None): "None",
        collections.abc.Callable: "a function, written @name",
    }
    name = (origin or kind).__name__
    return (
        words.get(origin or kind) or f"{'an' if name[0] in 'AEIO' else 'a'} {name}, written @Name()"
    )
